import random

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from moe_train_kernels import linear_cross_entropy
from moe_train_kernels.cross_entropy import linear_loss
from moe_train_kernels.matrices import decoded
from tests.kernels.test_frozen_matrices import DENSE_FORMS, Lender


def inputs(tokens, width, classes, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    hidden = torch.randn(tokens, width, dtype=dtype, requires_grad=True)
    weight = torch.randn(classes, width, dtype=dtype, requires_grad=True)
    return hidden, weight, torch.randint(classes, (tokens,)).where(torch.rand(tokens) < 0.7, -100)


def plain(hidden, weight, targets):
    return cross_entropy(hidden @ weight.T, targets, reduction="sum")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # fused, and not
@pytest.mark.parametrize("seed", range(20))
def test_loss_and_gradients_match_torch(seed, dtype):
    rng = random.Random(seed)
    classes = rng.choice([1, 7, 8, 33, 2500])
    hidden, weight, targets = inputs(seed, rng.randint(1, 7), classes, seed, dtype)
    ours = linear_cross_entropy(hidden, weight, targets, chunk_size=rng.randint(1, 25))
    expected = plain(hidden, weight, targets)
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(0.3 * ours, (hidden, weight))),
        (expected, *torch.autograd.grad(0.3 * expected, (hidden, weight))),
    )


class Largest(TorchDispatchMode):
    """Notes the most elements that an operation returns in fp32."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_is_as_large_as_all_the_logits():
    arguments = inputs(4096, 4, 8192, dtype=torch.float32)
    with Largest() as largest:
        linear_cross_entropy(*arguments).backward()
    assert 8192 * 4 < largest.elements < 4096 * 8192 // 7


def test_a_frozen_weight_and_no_grad_give_the_same_loss():
    hidden, weight, targets = inputs(9, 4, 7)
    expected = plain(hidden, weight, targets)
    with torch.no_grad():
        torch.testing.assert_close(linear_cross_entropy(hidden, weight, targets), expected)
    frozen = linear_cross_entropy(hidden, weight.detach(), targets)
    torch.testing.assert_close(
        torch.autograd.grad(frozen, hidden), torch.autograd.grad(expected, hidden)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_products_give_an_fp32_loss(dtype):
    hidden, weight, targets = inputs(50, 8, 30, dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        loss = linear_cross_entropy(hidden, weight, targets)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(plain(hidden, weight, targets).item(), rel=5e-3)


def test_gradients_of_bf16_products_are_within_their_rounding():
    hidden, weight, targets = inputs(150, 24, 333, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = linear_cross_entropy(hidden / 8, weight, targets, chunk_size=67)
    exact = plain(hidden.double() / 8, weight.double(), targets)
    gradients = [torch.autograd.grad(total, (hidden, weight)) for total in (loss, exact)]
    for ours, expected in zip(*gradients, strict=True):
        assert (ours - expected).norm() <= 2**-7 * expected.norm()


def test_a_target_outside_the_vocabulary_is_an_error():
    hidden, weight, _ = inputs(2, 4, 7)
    with pytest.raises(IndexError, match="outside the 7 classes"):
        linear_cross_entropy(hidden, weight, torch.tensor([0, 7]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # in C++, and not
@pytest.mark.parametrize("form", [*DENSE_FORMS, "lent"])
def test_a_frozen_weight_in_any_form_gives_what_its_wide_copy_would(form, dtype):
    hidden, weight, targets = inputs(9, 32, 450, dtype=dtype)
    frozen = DENSE_FORMS.get(form, Lender)(weight.detach() / 8)
    wide = frozen.weight if form == "lent" else decoded(frozen, dtype)
    ours = linear_cross_entropy(hidden, frozen, targets, chunk_size=4)
    expected = plain(hidden, wide, targets)
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, hidden)),
        (expected, *torch.autograd.grad(expected, hidden)),
    )


def test_a_narrow_weight_is_never_widened_whole():
    hidden, weight, targets = inputs(4, 256, 8192, dtype=torch.float32)
    narrow = weight.detach().bfloat16()
    with Largest() as largest:
        linear_cross_entropy(hidden, narrow, targets).backward()
    assert 4 * 8192 <= largest.elements <= weight.numel() // 2


def test_any_loss_by_token_has_autograds_gradients(monkeypatch):
    monkeypatch.setattr("moe_train_kernels.cross_entropy._chunk_size", lambda *_: 4)
    hidden, weight, _ = inputs(9, 8, 33)
    scales = torch.rand(9)

    def loss_of(logits, chunk):
        return scales[chunk] * logits.logsumexp(1).square()

    ours, terms = linear_loss(hidden, weight, loss_of)
    expected = loss_of(hidden @ weight.T, slice(None))
    torch.testing.assert_close(
        (terms, *torch.autograd.grad(0.3 * ours, (hidden, weight))),
        (expected, *torch.autograd.grad(0.3 * expected.sum(), (hidden, weight))),
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.bfloat16, 2**-7)], ids=["fp32", "bf16"]
)
@pytest.mark.parametrize("trained", [(0, 1), (0,), (1,)], ids=["both", "hidden", "weight"])
@pytest.mark.parametrize(
    ("tokens", "width", "classes", "spread"),
    [(0, 32, 5, 1), (3, 33, 2, 1), (450, 70, 1001, 3), (40, 512, 200, 1), (90, 64, 500, 16)],
)
def test_a_narrow_layer_matches_float64(tokens, width, classes, spread, trained, dtype, tolerance):
    """With the widest spread, some logits are so far above the target's that fp32 overflows."""
    hidden, weight, targets = inputs(tokens, width, classes)
    hidden = hidden.detach() * spread * (1 + torch.rand(tokens, 1)) / width**0.5
    padded = torch.cat([weight.detach(), torch.full((3, width), 9.0)])
    exact = [tensor.to(dtype).double() for tensor in (hidden, padded)]
    leaves = [exact[place].requires_grad_() for place in trained]
    ours = linear_cross_entropy(*(x.to(dtype) for x in exact), targets, num_classes=classes)
    expected = plain(exact[0], exact[1][:classes], targets)
    assert ours.item() == pytest.approx(expected.item(), rel=3e-6)
    gradients = [torch.autograd.grad(loss, leaves) for loss in (ours, expected)]
    for actual, wanted in zip(*gradients, strict=True):
        assert (actual - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 1], ids=["hidden", "weight"])
def test_a_narrow_layer_hides_no_divergence(place, value):
    *operands, _ = inputs(20, 32, 300, dtype=torch.float32)
    with torch.no_grad():
        operands[place][-1, 3] = value
        assert not linear_cross_entropy(*operands, torch.arange(20)).isfinite()
