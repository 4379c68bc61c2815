import pytest
import torch

from moe_train_kernels.slots import sort_slots


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])  # in C++, and not
def test_each_experts_slots_keep_their_order_and_empty_ones_come_last(dtype):
    indices = torch.tensor([[2, 0], [3, 2], [0, 9]], dtype=dtype)
    order, bounds = sort_slots(indices, 3)
    assert order.tolist() == [1, 4, 0, 3, 2, 5]
    assert bounds.tolist() == [0, 2, 2, 4]
