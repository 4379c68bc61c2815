import pytest
import torch
from transformers import TopPLogitsWarper

from moe_train.models.generation import Sampling, draw_by_keys
from moe_train.seeds import derive_seed

CPU = torch.device("cpu")
KEYS = torch.tensor([derive_seed(number) for number in range(4000)])


@pytest.mark.parametrize("top_p", [1, 0.8, 1e-6])
def test_frequencies_fit_the_nucleus_that_transformers_keeps(top_p):
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(1, CPU, temperature=0.7, top_p=top_p)
    observed = draw_by_keys(logits.expand(len(KEYS), -1), KEYS, sampling).bincount(minlength=700)
    expected = len(KEYS) * TopPLogitsWarper(top_p)(None, logits / 0.7).softmax(1)[0]
    assert not observed[expected == 0].any()
    common = expected > 5
    chi_square = ((observed - expected) ** 2 / expected)[common].sum()
    assert chi_square < common.sum() + 4 * (2 * common.sum()).sqrt()


def test_rounding_the_logits_otherwise_hardly_ever_changes_a_draw():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 20_000, generator=generator)
    nudged = logits + 1e-3 * torch.linspace(-1, 1, 20_000)  # it moves the cumulative sums by much
    sampling = Sampling(1, CPU, temperature=1, top_p=1)
    first, second = (draw_by_keys(each, KEYS[:200], sampling) for each in (logits, nudged))
    assert (first != second).sum() <= 1
