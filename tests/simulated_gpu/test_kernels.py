"""The limits of a GPU's kernels, and the choice among them."""

import time
from contextlib import contextmanager
from itertools import accumulate
from unittest.mock import Mock, patch

import pytest
import torch

from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.loading import materialization as loading
from moe_train.loading import views
from moe_train.models.held_weights import set_encoding
from moe_train_kernels import selection, swiglu_experts
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.encoder import NAMED_FORMATS, quantize
from moe_train_kernels.formats import Encoding
from tests.kernels.test_adapters import adapted
from tests.kernels.test_experts import adapters, inputs
from tests.support.cuda.ledger import recording
from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.cuda.tensors import GPU
from tests.support.families import saved
from tests.support.layouts import sampled, train_here, train_on
from tests.support.runs import series


def tf32_switches(*overrides):
    train_here("single", None, *overrides)
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("setting", "expected"),
    sampled(
        cases := [
            ("train.precision=fp32", False),
            ("train.precision=bf16", False),
            ("train.tf32=true", True),
        ],
        cases[:1],
    ),
)
def test_fp32_is_not_rounded_to_tf32_unless_that_is_asked_for(setting, expected, small):
    switches = on_gpu(tf32_switches, *small, GROUPED, "train.steps=1", setting)
    assert switches == (expected, expected)


def experts_with_shifted_stacks(backend, device, shift):
    """The output and the gradients, with stacks that start `shift` elements into a flat buffer."""
    torch.manual_seed(0)
    flat = torch.cat([torch.zeros(shift), torch.randn(3 * 4 * 16 * 8) / 4]).bfloat16().to(device)
    gate_up, down = flat.requires_grad_()[shift:].split([4 * 16 * 16, 4 * 16 * 8])
    hidden, weights = torch.randn(9, 16).bfloat16(), torch.rand(9, 2)
    routed = (x.to(device) for x in (hidden, torch.rand(9, 4).topk(2).indices, weights))
    output = swiglu_experts(*routed, gate_up.view(4, 16, 16), down.view(4, 16, 8), backend=backend)
    output.sum().backward()
    return output.detach().cpu().float(), flat.grad[shift:].cpu().float()


def test_the_grouped_kernel_takes_stacks_at_any_address():
    found = on_gpu(experts_with_shifted_stacks, "grouped", GPU, 3)
    for ours, expected in zip(found, experts_with_shifted_stacks("torch", "cpu", 0), strict=True):
        assert (ours - expected).norm() < 2**-7 * expected.norm()


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["zero1", "zero2"])
def test_zero_without_weight_decay_trains_on_the_grouped_kernel(layout, small):
    """All weights then share a buffer, in which the routers' three rows misalign the stacks."""
    sizes = "model={hidden_size: 32, head_size: 10, moe: {experts: 3, top_k: 3}}"
    overrides = *small, sizes, "optim.weight_decay=0"
    exact = series(train_on("single", 1, None, *overrides), "train/loss")
    run, _ = on_gpus(2, recorded_run, layout, None, *overrides, GROUPED)
    assert series(run.dir, "train/loss") == pytest.approx(exact, rel=2**-8)


@torch.no_grad()
def launches_for_a_few_tokens():
    hidden, indices, weights, *stacks = inputs(5, 32, 16, 3, 2, GPU)
    arguments = hidden.bfloat16(), indices, weights, *stacks, *adapters(*stacks, 8, 8)
    adapted(*arguments)  # which runs the self-check
    with recording() as ledger:
        adapted(*arguments, lora_scales=(2, 2))
    return [event.operation for event in ledger.launches.elements()], list(ledger.waits)


def test_adapted_experts_take_four_launches_and_no_wait_for_a_few_tokens():
    launches = ["sort_few", "gate_up_of_few", "down_of_few", "sum_by_token"]
    assert on_gpu(launches_for_a_few_tokens) == (launches, [])


def candidates_for(experts):
    """And what the grouped kernel says, if it is asked for all the same."""
    with patch.object(selection, "self_check", lambda *_: None):
        candidates = list(selection.check_backends(GPU, torch.bfloat16, (experts, 8, 8)))
    ones = torch.ones(experts, 16, 8, dtype=torch.bfloat16, device=GPU)
    routed = ones[0], torch.zeros(16, 1, dtype=torch.int64, device=GPU), ones[0, :, :1]
    try:
        swiglu_experts(*routed, ones, ones[:, :8], backend="grouped")
    except Unavailable as error:
        return candidates, str(error)
    return candidates, None


def test_the_grouped_kernel_is_left_out_from_1024_experts_on(small):
    assert on_gpu(candidates_for, 1023) == (["triton", "grouped"], None)
    candidates, refusal = on_gpu(candidates_for, 1024)
    assert candidates == ["triton"]
    assert "at most 1,023 experts" in refusal
    with pytest.raises(AssertionError, match=r"UserError: train\.expert_kernel=grouped cannot"):
        on_gpu(recorded_run, "single", None, *small, GROUPED, "model.moe.experts=1024")


def choice_before_ampere(slow):
    from tests.support.cuda.runtime import properties

    def run(backend, *_):
        time.sleep(0.02 * backend.__name__.endswith(slow))
        return []

    properties.major, selection._run = 7, run
    return selection.choose_backend(GPU, torch.float16, (3, 16, 16), 8, 2)


@pytest.mark.parametrize(("slow", "chosen"), [("triton", "torch"), ("torch", "triton")])
def test_before_ampere_triton_is_timed_against_torch(slow, chosen):
    assert on_gpu(choice_before_ampere, slow) == chosen


def quantised_on_the_device(matrix, format):
    """The bytes, and the names of the kernels that the device ran for them."""
    layer = torch.nn.Linear(1, 1)
    set_encoding(layer, "weight", Encoding(format, matrix.shape[-1]))
    source = Mock(tensor=lambda _: matrix, decoded=lambda _: matrix, encoding=lambda _: None)
    with recording() as ledger:
        rows = views.AsHeld(source, layer, GPU).tensor("weight").read(slice(None))
    return rows.cpu(), {event.operation for event in ledger.launches}


@pytest.mark.parametrize("form", NAMED_FORMATS)
def test_the_device_quantises_and_gives_the_cpus_bytes(form):
    torch.manual_seed(0)
    matrix = (torch.randn(3, 8, 128) * torch.logspace(-9, 6, 8)[:, None]).bfloat16()  # beyond fp16
    expected = quantize(matrix, NAMED_FORMATS[form]).rows
    found, kernels = on_gpu(quantised_on_the_device, matrix, NAMED_FORMATS[form])
    assert torch.equal(found, expected)
    assert "amax" in kernels


def beats_while_loading(*overrides):
    """What happened, in order: `q` for a quantised matrix and `b` for a beat of the watchdog."""
    events, encode = [], views.quantize
    views.quantize = lambda *arguments: events.append("q") or encode(*arguments)
    Watchdog.beat = lambda _: events.append("b")
    amounts = []

    @contextmanager
    def recording(_, total):
        yield lambda amount: amounts.append(amount / total)

    with patch.object(loading, "byte_progress", recording):
        train_here("single", None, *overrides)
    return "".join(events), [round(100 * share) for share in accumulate(amounts)]


def test_quantising_beats_the_watchdog_and_shows_its_progress(tuning):
    overrides = *tuning, f"model.pretrained={saved('mixtral')}", GROUPED, "train.steps=1"
    events, percents = on_gpu(
        beats_while_loading, *overrides, "model.quantize=int8", "train.lora.rank=2"
    )
    assert events.count("q") == 2 * 6  # in each layer, four of attention's matrices and two stacks
    assert "qq" not in events
    assert percents == sorted(percents)
    assert percents[0] < 50 < percents[-1] == 100
