"""Liger's and SonicMoE's back ends. Each real one is tested only where it is installed."""

import sys
import time
from types import SimpleNamespace

import pytest
import torch

from moe_train_kernels import experts_native, experts_torch, other_kernels, selection
from moe_train_kernels import swiglu_experts as op
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.other_kernels import Filled
from moe_train_kernels.variants import Variant
from tests.kernels.test_experts import (
    GPU,
    TOLERANCES,
    assert_matches_float64,
    inputs,
    with_gradients,
)

CPU = torch.device("cpu")
DTYPE = torch.bfloat16 if GPU == "cuda" else torch.float16  # the interpreter's bf16 is wrong


@pytest.fixture(params=other_kernels.PROJECTS)
def real(request, monkeypatch):
    """The name of a back end. Without a GPU, Liger's runs in Triton's interpreter."""
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")
    pytest.importorskip(other_kernels.PROJECTS[request.param].module)
    if GPU == "cpu":
        monkeypatch.setattr(other_kernels, "why_not", lambda name, *_: name != request.param)
    if reason := other_kernels.why_not(request.param, torch.device(GPU), DTYPE):
        pytest.skip(reason)
    return request.param


@pytest.mark.parametrize("slots", [2, 3])
def test_the_output_and_every_gradient_match_a_float64_loop(real, slots):
    arguments = inputs(40, 64, 32, 4, slots, GPU, DTYPE)
    arguments[1] = arguments[1].where(arguments[1] != 1, 0)  # an idle expert
    results = with_gradients(op, *arguments, backend=real)
    assert_matches_float64(results, arguments, TOLERANCES[DTYPE])


def test_the_op_that_is_timed_beside_ours_computes_the_same(real):
    arguments = inputs(40, 64, 32, 4, 2, GPU, DTYPE)
    arguments[1] %= 4
    own_op = selection.load_backend(real, torch.device(GPU), DTYPE).own_op
    assert_matches_float64(with_gradients(own_op, *arguments), arguments, TOLERANCES[DTYPE])


def test_it_passes_the_self_check(real):
    assert selection.check_backends(torch.device(GPU), DTYPE, (3, 64, 32))[real] is None


@pytest.fixture
def stand_in(monkeypatch):
    """An installed back end that, as the real ones, takes no empty slot and has its own H."""

    def filled(p):
        f = Filled.of(p)
        return f, p._replace(hidden=f.hidden, weights=f.weights, bounds=f.bounds.long())

    def forward(p):
        output, projected = experts_torch.forward(filled(p)[1])
        return output, projected.flip(1)

    def backward(p, grad, projected, into):
        f, whole = filled(p)
        return f.gradients(p, *experts_torch.backward(whole, grad, projected.flip(1), into)[:2])

    module = SimpleNamespace(check=lambda *_: None, forward=forward, backward=backward)
    monkeypatch.setitem(sys.modules, "moe_train_kernels.experts_liger", module)
    monkeypatch.setattr(other_kernels, "why_not", lambda name, *_: name != "liger")
    monkeypatch.setattr(selection, "_chosen", {})
    return module


def ranked(**options):
    return selection.rank_backends(CPU, torch.float32, (4, 16, 8), 20, 2, **options)


@pytest.mark.parametrize("is_faster", [False, True])
def test_auto_takes_it_only_if_it_is_faster(stand_in, monkeypatch, is_faster):
    slower = experts_native if is_faster else stand_in
    forward = slower.forward
    monkeypatch.setattr(slower, "forward", lambda p: time.sleep(0.1) or forward(p))
    assert ranked().index("liger") == (0 if is_faster else 1)


def test_with_a_wrong_gradient_it_is_left_out_with_a_warning(stand_in, caplog):
    backward = stand_in.backward
    stand_in.backward = lambda p, grad, *rest: backward(p, 1.1 * grad, *rest)
    assert "liger" not in ranked()
    assert "liger expert kernel is left out" in caplog.text


@pytest.mark.parametrize("options", [{"rank": 2}, {"variant": Variant("gelu")}], ids=str)
def test_it_is_not_tried_on_what_it_lacks(stand_in, options, caplog):
    assert ranked(**options) == ["native", "torch"]
    assert not caplog.text


def test_a_token_without_experts_may_hold_anything(stand_in):
    arguments = inputs()
    arguments[1][0] = 99
    soiled = [arguments[0].detach().clone(), *arguments[1:]]
    soiled[0][0] = torch.nan
    soiled[0].requires_grad_()
    assert_matches_float64(with_gradients(op, *soiled, backend="liger"), arguments, 2e-6)


def test_asked_for_by_name_it_refuses_another_activation(stand_in):
    with pytest.raises(Unavailable, match="only plain SwiGLU"):
        op(*inputs(), backend="liger", variant=Variant("gelu"))
