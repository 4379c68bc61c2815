"""The dense op and the expert op on a few tokens without gradients, as in decoding."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_train_kernels import Variant, few_tokens, native, swiglu_experts
from moe_train_kernels.encoder import encode, quantize
from moe_train_kernels.few_tokens import MOST_TOKENS
from moe_train_kernels.formats import MXFP4, NVFP4, Encoded
from moe_train_kernels.linear import frozen_linear
from moe_train_kernels.matrices import Scattered, decoded
from moe_train_kernels.norms import rms_norm
from tests.kernels.test_adapters import adapted, merged, threads  # noqa: F401
from tests.kernels.test_experts import GPU, TOLERANCES, adapters, inputs
from tests.kernels.test_formats import FORMATS, every_format
from tests.kernels.test_frozen_matrices import DENSE_FORMS, Lender, flipped
from tests.kernels.test_native_matrices import dense, every_dtype, fenced
from tests.kernels.test_variants import FAMILIES, Case


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def exact(*tensors):
    return [x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]


def assert_near(ours, theirs, dtype):
    assert (ours.dtype, ours.shape) == (dtype, theirs.shape)
    assert (ours.cpu() - theirs).norm() <= TOLERANCES[dtype] * max(theirs.norm(), 1)


@every_dtype
@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("seed", range(8))
def test_experts_with_adapters_match_a_float64_loop(seed, threads, dtype):  # noqa: F811
    rng = random.Random(seed)
    tokens = [1, MOST_TOKENS][seed] if seed < 2 else rng.randint(2, 30)
    width, inner = (1090, 37) if seed == 2 else (rng.randint(1, 110), rng.randint(1, 110))
    arguments = inputs(tokens, width, inner, rng.randint(1, 7), rng.randint(1, 4), dtype=dtype)
    arguments += adapters(*arguments[3:], *rng.sample([0, 3, 8, 17, 33], 2))
    if seed == 3:
        arguments[1] += 99  # every slot is empty
    if seed % 2:
        arguments = [x.mT.contiguous().mT for x in arguments]
    if seed == 4:
        arguments[1:3] = arguments[1].int(), arguments[2].double()
    *others, b1, a2, b2 = exact(*arguments)
    expected = merged(*others, 2 * b1, a2, 0.5 * b2)
    assert_near(adapted(*arguments, lora_scales=(2, 0.5)), expected, dtype)


@every_dtype
@pytest.mark.parametrize("family", FAMILIES)
def test_every_variant_matches_transformers(family, dtype):
    case = Case(family, 9, 70, 45, dtype=dtype, rank=2)
    assert_near(case.ours(*case.arguments), case.theirs(*exact(*case.arguments)), dtype)


@every_format
@pytest.mark.parametrize("width", [310, 1056], ids=["cut short", "two slabs"])
def test_weights_are_decoded_to_the_bit_for_one_token_and_for_several(format, width):
    torch.manual_seed(0)
    matrix = torch.randn(58, width) * torch.logspace(-6, 1, 58)[:, None]
    pieces = dense(*(encode(part, format, 6) for part in matrix.split(31)))
    columns = torch.arange(0, width, 31)
    picks = torch.eye(width)[columns]
    for weight in quantize(matrix, format), flipped(matrix, format), pieces:
        expected = weight.decode(torch.float32)[:, columns].T
        assert torch.equal(frozen_linear(picks, weight), expected)
        assert torch.equal(torch.stack([frozen_linear(x, weight) for x in picks]), expected)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 13, MOST_TOKENS + 1])
@pytest.mark.parametrize("form", [*DENSE_FORMS, "fp32", "fp16", "view"])
def test_the_dense_op_adds_its_bias_and_adapter(form, tokens, dtype):
    torch.manual_seed(0)
    plain = {"fp32": torch.clone, "fp16": torch.Tensor.half, "view": lambda m: m.T.contiguous().T}
    weight = (DENSE_FORMS | plain)[form](torch.randn(78, 96) / 10)
    rows = torch.randn(tokens, 1, 96, dtype=dtype)
    bias, a, b = torch.randn(78), torch.randn(5, 96) / 10, torch.randn(78, 5).bfloat16()
    matrix = decoded(weight, torch.float64) + 0.5 * b.double() @ a.double()
    expected = rows.double() @ matrix.T + bias
    assert_near(frozen_linear(rows, weight, bias, (a, b), lora_scale=0.5), expected, dtype)


@every_dtype
@pytest.mark.parametrize("form", ["bf16", "transposed", *FORMATS])
def test_a_tokens_bits_depend_on_neither_the_other_tokens_nor_the_threads(form, dtype):
    hidden, indices, weights, *matrices = inputs(23, 1056, 96, 3, 2, dtype=dtype)
    factors = adapters(*matrices, 8, 3)
    variant = Variant(transposed=form == "transposed")
    if form in FORMATS:
        matrices = [quantize(matrix, FORMATS[form]) for matrix in matrices]
    else:
        matrices = [(m.mT if variant.transposed else m).bfloat16().contiguous() for m in matrices]

    def output(tokens):
        routed = hidden[tokens], indices[tokens], weights[tokens]
        return adapted(*routed, *matrices, *factors, variant=variant)

    together = output(slice(None))
    torch.set_num_threads(1)  # conftest.py restores them
    for size in 1, 6:
        apart = [output(tokens) for tokens in torch.arange(23).split(size)]
        assert torch.equal(torch.cat(apart), together)


@pytest.fixture
def _in_triton(monkeypatch):
    """Without a GPU, the kernels are interpreted on the CPU's tensors."""
    from moe_train_kernels import few_tokens_triton

    if GPU == "cpu":
        monkeypatch.setattr(few_tokens, "back_end", lambda *_: few_tokens_triton)
    monkeypatch.setattr("moe_train_kernels.experts.sort_slots", None)  # which only training needs


@pytest.mark.usefixtures("_in_triton")
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        pytest.param(family, dtype, marks=[] if family == "gpt_oss" else pytest.mark.matrix)
        for family in FAMILIES
        for dtype in (torch.float32, torch.float16)
    ],
    ids=str,
)
def test_every_variant_in_triton_matches_transformers(family, dtype):
    case = Case(family, 9, 40, 37, GPU, dtype, rank=2)
    assert_near(case.ours(*case.arguments), case.theirs(*exact(*case.arguments)), dtype)


@pytest.mark.usefixtures("_in_triton")
@pytest.mark.parametrize(("tokens", "rank"), [(1, 0), (50, 17)])
def test_triton_decodes_one_stack_and_casts_the_other(tokens, rank):
    hidden, indices, weights, gate_up, down = inputs(tokens, 48, 16, 2, 3, GPU)
    factors = adapters(gate_up, down, rank, 3)
    narrow = flipped(gate_up, MXFP4)
    routed = hidden.half(), indices.int(), weights
    output = adapted(*routed, narrow, down, *factors, lora_scales=(1, 2))
    *others, b2 = exact(*routed, narrow.decode(torch.float32), down, *factors)
    assert_near(output, merged(*others, 2 * b2), torch.float16)


@pytest.mark.usefixtures("_in_triton")
@pytest.mark.parametrize("form", ["bf16", "held", "flipped", "view"])
def test_tritons_dense_op_adds_its_bias_and_adapter(form):
    torch.manual_seed(0)
    shapes = (78, 96), (13, 96), (78,), (5, 96), (78, 5)
    matrix, rows, bias, a, b = (torch.randn(shape, device=GPU) / 4 for shape in shapes)
    weight = matrix.T.contiguous().T if form == "view" else DENSE_FORMS[form](matrix)
    output = frozen_linear(rows, weight, bias, (a, b), lora_scale=0.5)
    matrix, rows, bias, a, b = exact(decoded(weight, torch.float32), rows, bias, a, b)
    assert_near(output, rows @ (matrix + 0.5 * b @ a).T + bias, torch.float32)


@pytest.mark.parametrize("format", [None, MXFP4], ids=["plain", "mxfp4"])
def test_tritons_kernels_pass_their_self_check(format):
    assert few_tokens.check_triton(torch.device(GPU), torch.float16, format) is None


def test_a_lent_stack_is_borrowed_for_its_busy_experts():
    hidden, indices, weights, *matrices = inputs(12, 32, 16, 3, 2)
    routed = hidden, indices.where(indices != 1, 0), weights
    lenders = [Lender(matrix) for matrix in matrices]
    assert torch.equal(swiglu_experts(*routed, *lenders), swiglu_experts(*routed, *matrices))
    assert lenders[0].loans == lenders[1].loans == [([True, False, True], 24)]


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize(
    ("format", "width"), [(None, 550), (FORMATS["fp8"], 544), (NVFP4, 544), (MXFP4, 550)]
)
def test_no_byte_of_an_idle_expert_or_beyond_a_tensor_is_read(format, width, is_flipped, tokens):
    hidden, _, weights, *matrices = inputs(tokens, width, 38, 3, 2)
    indices = torch.tensor([[2, 0]] * tokens)
    factors = adapters(*matrices, 3, 3)

    def output(place):
        def piece(matrix, is_busy):
            matrix = (matrix.T if is_flipped else matrix).contiguous()
            if format is None:
                return place(matrix.bfloat16(), is_busy)
            parts = encode(matrix, format)
            return Encoded(*(place(x, is_busy) if torch.is_tensor(x) else x for x in parts))

        stacks = [
            Scattered([(piece(matrix, e != 1),) for e, matrix in enumerate(stack)], is_flipped)
            for stack in matrices
        ]
        routed = (place(x, True) for x in (hidden, indices, weights))
        return adapted(*routed, *stacks, *(place(factor, True) for factor in factors))

    assert torch.equal(output(fenced), output(lambda tensor, _: tensor))


def test_a_negative_index_is_refused():
    hidden, indices, *rest = inputs()
    with pytest.raises(IndexError, match="negative"):
        swiglu_experts(hidden, indices - 1, *rest)


class Computations(TorchDispatchMode):
    """Notes torch's operations, apart from views and allocations."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, _types, arguments=(), options=None):
        if not op.is_view and "empty" not in op.name():
            self.seen.append(op)
        return op(*arguments, **(options or {}))


def test_each_op_is_one_call_that_can_be_replayed_on_new_values():
    hidden, indices, weights, gate_up, down = inputs(5, 64, 32)
    factors = adapters(gate_up, down, 2, 2)
    stacks = gate_up.bfloat16(), quantize(down, MXFP4)
    norm, matrix, a, b = (torch.randn(shape) for shape in (64, (9, 64), (2, 64), (9, 2)))

    def step():
        normed = rms_norm(hidden, norm, 1e-6)
        mixed = adapted(normed, indices, weights, *stacks, *factors, lora_scales=(2, 2))
        return frozen_linear(mixed, matrix, lora=(a, b), lora_scale=2)

    step()  # which describes the format
    calls = []
    with native.observed(calls.append), Computations() as computations:
        output = step()
    assert (len(calls), computations.seen) == (3, [])
    for tensor in hidden, indices, weights, *factors, b:
        tensor.copy_(tensor.flip(0))
    for call in calls:
        call()
    assert torch.equal(output, step())
