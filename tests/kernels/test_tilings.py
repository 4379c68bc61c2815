"""The tuner may pick any of these by its timing, while the self-check runs only the first."""

import pytest
import torch

from moe_train_kernels import selection, triton_tilings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MOST_TILINGS = 8


@pytest.mark.parametrize("place", range(1, MOST_TILINGS))
def test_each_tiling_gives_the_references_results(place, monkeypatch):
    def only_one(*problem):
        tilings = triton_tilings.tilings_for(*problem)
        assert len(tilings) <= MOST_TILINGS
        return [tilings[place % len(tilings)]]

    monkeypatch.setattr("moe_train_kernels.experts_triton.tilings_for", only_one)
    faults = selection.check_backends(torch.device("cuda", 0), torch.bfloat16, (3, 320, 144))
    assert faults["triton"] is None
