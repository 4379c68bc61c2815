"""The gated delta rule, its convolution and its norm, against fla-core's and transformers' own."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import conv1d, silu
from transformers.models.qwen4_moe import modeling_qwen4_moe as qwen

from moe_train_kernels import native
from moe_train_kernels.delta_rule import Heads, continue_delta_rule, gated_delta_rule
from moe_train_kernels.gated_norm import gated_rms_norm
from moe_train_kernels.short_convolution import short_convolution

# The heads, and the lengths of the documents in each sequence.
CASES = [
    (Heads(1, 1, 1, 1), [[1]]),
    (Heads(2, 4, 16, 16), [[65], [65]]),
    (Heads(1, 3, 22, 9), [[1, 2, 60, 1, 67], [64, 64, 3]]),
    (Heads(2, 2, 40, 70), [[17, 16, 4]]),
    (Heads(1, 2, 128, 128), [[50, 33]]),
    (Heads(1, 2, 8, 8), [[700]]),
]


@pytest.fixture(params=["native", "torch"])
def kernel(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "torch":
        monkeypatch.setattr(native, "serves", lambda *_, **__: False)
    else:
        native.library()


def bounds_of(lengths):
    return torch.tensor([0, *(n for row in lengths for n in row)]).cumsum(0).int()


def each_document_alone(compute, bounds, *tensors):
    joined = [tensor.flatten(0, 1)[None] for tensor in tensors]
    parts = [compute(*(x[:, a:b] for x in joined)) for a, b in pairwise(bounds.tolist())]
    return torch.cat(parts, 1)[0].unflatten(0, tensors[0].shape[:2])


def assert_same_with_gradients(actual, expected, inputs, tolerance=1e-5):
    upstream = torch.randn_like(expected).bfloat16().float()  # exact in either dtype
    results = [(y, *torch.autograd.grad(y, inputs, upstream)) for y in (actual, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-7


def inputs_for(heads, rows, length, rate=0.3):
    gates = rows, length, heads.value_heads
    mixed = torch.randn(rows, length, sum(heads.widths))
    return [x.requires_grad_() for x in (mixed, -rate * torch.rand(gates), 2 * torch.rand(gates))]


def by_fla(heads, mixed, log_decays, betas, **options):
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive").naive_recurrent_gated_delta_rule
    *directions, values = heads.split(mixed)
    group = heads.value_heads // heads.key_heads
    queries, keys = (qwen.l2norm(x).repeat_interleave(group, 2) for x in directions)
    return naive(queries, keys, values, betas, log_decays, **options)


def by_transformers(heads, mixed, log_decays, betas):
    inputs = *heads.split(mixed), log_decays, betas
    return qwen.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("oracle", [by_fla, by_transformers])
@pytest.mark.parametrize(("heads", "lengths"), CASES)
def test_the_rule_gives_each_document_what_it_gets_alone(heads, lengths, oracle, kernel):
    inputs = inputs_for(heads, len(lengths), sum(lengths[0]))
    bounds = bounds_of(lengths)
    expected = each_document_alone(lambda *x: oracle(heads, *x)[0], bounds, *inputs)
    is_packed = len(bounds) > len(lengths) + 1
    actual = gated_delta_rule(*inputs, heads, bounds if is_packed else None)
    assert_same_with_gradients(actual, expected, inputs)


@pytest.mark.parametrize("rate", [0, 0.01, 5, 40])
def test_the_gradient_of_a_heads_rate_keeps_its_digits_however_fast_it_forgets(rate, kernel):
    """It sums those of all log decays, so their errors must not add up along a document."""
    heads = Heads(1, 4, 8, 8)
    mixed, log_decays, betas = inputs_for(heads, 1, 400, rate)
    rates = torch.ones(4, requires_grad=True)
    inputs = mixed, rates * log_decays, betas
    expected = by_fla(heads, mixed, rates * log_decays, betas)[0]
    assert_same_with_gradients(gated_delta_rule(*inputs, heads), expected, [rates, log_decays])


def test_in_bf16_only_what_it_reads_and_writes_is_rounded(kernel):
    heads, lengths = CASES[2]
    mixed, *gates = inputs_for(heads, 2, 131)
    bounds = bounds_of(lengths)
    actual = gated_delta_rule(mixed.bfloat16(), *gates, heads, bounds)
    rounded = mixed.bfloat16().float()
    expected = each_document_alone(lambda *x: by_fla(heads, *x)[0], bounds, rounded, *gates)
    assert actual.dtype == torch.bfloat16
    assert_same_with_gradients(actual.float(), expected, [mixed, *gates], 2**-8)


@pytest.mark.parametrize("heads", [heads for heads, _ in CASES[1:5]])
@torch.no_grad()
def test_a_prompt_and_then_single_tokens_give_what_one_pass_does(heads, kernel):
    inputs = inputs_for(heads, 3, 75)
    states, outputs = None, []
    for part in zip(*(x.split([70, 1, 1, 3], 1) for x in inputs), strict=True):
        given, copy = states, None if states is None else states.clone()
        output, states = continue_delta_rule(*part, heads, given)
        outputs.append(output)
        assert given is None or given.equal(copy)
    expected = by_fla(heads, *inputs, output_final_state=True)
    torch.testing.assert_close((torch.cat(outputs, 1), states), expected, rtol=1e-5, atol=1e-5)


def test_gradients_pass_through_a_state(kernel):
    heads = Heads(1, 2, 8, 8)
    inputs = inputs_for(heads, 2, 9)
    _, states = continue_delta_rule(*(x[:, :5] for x in inputs), heads, None)
    actual, _ = continue_delta_rule(*(x[:, 5:] for x in inputs), heads, states)
    assert_same_with_gradients(actual, by_fla(heads, *inputs)[0][:, 5:], inputs)


@pytest.mark.parametrize(("channels", "taps"), [(5, 1), (32, 4), (75, 7)])
@pytest.mark.parametrize("lengths", [[[1]], [[150], [150]], [[1, 2, 124, 2, 3], [125, 7]]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_the_convolution_is_torchs_within_each_document(
    channels, taps, lengths, dtype, tolerance, kernel
):
    x = torch.randn(len(lengths), sum(lengths[0]), channels).to(dtype).float().requires_grad_()
    weight = torch.randn(channels, taps, requires_grad=True)

    def convolve(part):
        padded = conv1d(part.mT, weight[:, None], padding=taps - 1, groups=channels)
        return silu(padded[..., : part.shape[1]]).mT

    bounds = bounds_of(lengths)
    is_packed = len(bounds) > len(lengths) + 1
    actual = short_convolution(x.to(dtype), weight, bounds if is_packed else None)
    assert actual.dtype == dtype
    expected = each_document_alone(convolve, bounds, x)
    assert_same_with_gradients(actual.float(), expected, [x, weight], tolerance)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("shape", [(1, 2), (3, 50, 22), (70, 128)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_the_gated_norm_is_transformers_own(shape, activation, dtype, tolerance, kernel):
    x, gate = (torch.randn(shape).to(dtype).float().requires_grad_() for _ in range(2))
    stock = qwen.Qwen4MoeTextRMSNormGated(shape[-1], 0.01, activation)
    torch.nn.init.normal_(stock.weight)
    actual = gated_rms_norm(x.to(dtype), gate.to(dtype), stock.weight, 0.01, activation)
    assert actual.dtype == dtype
    assert_same_with_gradients(actual.float(), stock(x, gate), [x, gate, stock.weight], tolerance)


def test_the_number_of_threads_changes_no_bit():
    heads, lengths = CASES[2]
    mixed, *gates = inputs_for(heads, 2, 131)
    weights = [torch.randn(size, requires_grad=True) for size in ((mixed.shape[2], 4), (9,))]
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        convolved = short_convolution(mixed, weights[0], bounds_of(lengths))
        output = gated_delta_rule(convolved, *gates, heads, bounds_of(lengths))
        output = gated_rms_norm(output, output, weights[1], 1e-6)
        results.append([output, *torch.autograd.grad(output.sum(), [mixed, *gates, *weights])])
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bounds", [[0, 3], [1, 6], [0, 7], [0, 5, 2, 6]])
def test_bounds_that_do_not_cover_the_tokens_are_refused(bounds):
    heads = Heads(1, 1, 2, 2)
    inputs = inputs_for(heads, 1, 6)
    bounds = torch.tensor(bounds, dtype=torch.int32)
    with pytest.raises(IndexError, match="out of range"):
        gated_delta_rule(*inputs, heads, bounds)
    with pytest.raises(IndexError, match="out of range"):
        short_convolution(inputs[0], torch.ones(6, 4), bounds)


def test_arguments_that_do_not_fit_are_refused():
    heads = Heads(1, 1, 2, 2)
    inputs = inputs_for(heads, 1, 6)
    with pytest.raises(ValueError, match="do not fit"):
        gated_delta_rule(*inputs, heads._replace(key_size=3))
    with pytest.raises(ValueError, match="as many value heads"):
        gated_delta_rule(*inputs, Heads(2, 3, 1, 1))
    with pytest.raises(ValueError, match="in int32"):
        gated_delta_rule(*inputs, heads, torch.tensor([0, 6]))
    with pytest.raises(ValueError, match=r"states must be \[1, 1, 2, 2\]"):
        continue_delta_rule(*inputs, heads, torch.ones(2, 1, 2, 2))
    with pytest.raises(ValueError, match="the weight is"):
        short_convolution(inputs[0], torch.ones(5, 4))
    with pytest.raises(ValueError, match="do not fit"):
        gated_rms_norm(inputs[0], inputs[1], torch.ones(6), 1e-6)
