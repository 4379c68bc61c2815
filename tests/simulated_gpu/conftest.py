import pytest


@pytest.fixture(scope="session")
def small(quick):
    """With heads that FlashAttention takes, and two micro-batches on each of two ranks."""
    sizes = "model={hidden_size: 32, moe: {expert_size: 16}}"
    return *quick, sizes, "train={batch_size: 8, micro_batch_size: 2}"
