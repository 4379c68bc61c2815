"""The expert op in Triton: tunes and launches `triton_kernels.py`. Shapes are `experts.py`'s."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from moe_train_kernels import triton_kernels as kernels
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import WRITE, Destination
from moe_train_kernels.matrices import Quantized, decoded
from moe_train_kernels.precision import dot_precision
from moe_train_kernels.slots import slot_positions
from moe_train_kernels.stacks import Problem, Stack
from moe_train_kernels.tile_formats import TileFormat, tile_format
from moe_train_kernels.triton_tilings import (
    RANK_TILE,
    SCALE_TILE,
    Tiling,
    decoding_tilings,
    most_registers,
    row_tile,
    tilings_for,
)
from moe_train_kernels.variants import SWIGLU

_LEAST_TIMED_SLOTS = 1024  # with fewer, any tiling is done before the next launch
_LEAST_SHARED_BYTES = 48 * 1024


def check(device: torch.device, dtype: torch.dtype) -> None:
    if triton.knobs.runtime.interpret:
        if device.type == "cpu" and dtype not in (torch.float32, torch.float16):
            raise Unavailable("Triton's interpreter multiplies only fp32 and fp16 correctly")
    elif device.type != "cuda" or dtype == torch.float64:
        raise Unavailable("it is for fp32, bf16 and fp16 on a GPU")


class _Term(NamedTuple):
    """What an adapter adds to a product: the last arguments of its kernel."""

    thin: Tensor  # [S, rank]
    factors: Tensor
    rank: int


class _Operand(NamedTuple):
    """The right side of a product: a matrix [a, b] for each expert."""

    tensor: Tensor  # a view of that shape, or else held rows
    shape: tuple[int, ...]
    format: TileFormat | None = None

    @classmethod
    def of(cls, stack: Stack, dtype: torch.dtype, is_backward: bool, ups: int = 0) -> "_Operand":
        """Return W' of a stack, or in backward W. Its up projections begin at output `ups`."""
        experts, outputs, inputs = stack.shape
        shape = (experts, outputs, inputs) if is_backward else (experts, inputs, outputs)
        if not isinstance(stack.weight, Quantized):
            weight = stack.upright(decoded(stack.weight, dtype).contiguous())
            return cls(weight if is_backward else weight.mT, shape)
        rows_are_depth = is_backward != stack.is_stored_transposed
        format = tile_format(stack.weight, rows_are_depth, offset=ups if rows_are_depth else 0)
        return cls(stack.weight.rows.view(torch.uint8), shape, format)


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    hidden, weights, gate_up, down, order, bounds, bias, variant, _ = p = _with_whole_tiles(p)
    (experts, width, inner), outputs = down.shape, gate_up.shape[1]
    projected, activation = (hidden.new_empty(len(order), size) for size in (outputs, inner))
    inputs = hidden[order // weights.shape[1]] if gate_up.rank else hidden
    term = _term(p, inputs, gate_up.a.mT, gate_up.b)
    ups = inner if variant.gated and not variant.interleaved else 0
    first = _Operand.of(gate_up, hidden.dtype, is_backward=False, ups=ups)
    tensors = hidden, weights, first.tensor, bias, order, bounds
    arguments = *tensors, projected, activation, experts, weights.shape[1], width, inner, *term
    constants = {"V": variant, "F": first.format}
    _launch_by_slot(kernels.gate_up_forward, order, down.shape, *arguments, **constants)
    term = _term(p, activation, down.a.mT, down.b.mT)
    second = _Operand.of(down, hidden.dtype, is_backward=False)
    return _product_by_token(p, activation, second, term), projected


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    ranks = p.gate_up.rank, p.down.rank
    hidden, weights, gate_up, down, order, bounds, _, variant, _ = p = _with_whole_tiles(p)
    experts, width, inner = down.shape
    tokens = order // weights.shape[1] if into or any(ranks) else None
    inputs = hidden[tokens] if into or gate_up.rank else hidden
    grad_outputs = grad[tokens] if into or down.rank else grad

    grad_projected, activation = torch.empty_like(projected), hidden.new_empty(len(order), inner)
    parts = hidden.new_zeros(*weights.shape, triton.cdiv(inner, SCALE_TILE), dtype=torch.float32)
    down_term = _term(p, grad_outputs, down.b, down.a)
    second = _Operand.of(down, hidden.dtype, is_backward=True)
    tensors = grad, weights, second.tensor, projected, order, bounds
    outputs, sizes = (grad_projected, activation, parts), (experts, weights.shape[1], width, inner)
    arguments = *tensors, *outputs, *sizes, *down_term
    constants = {"V": variant, "F": second.format}
    _launch_by_slot(kernels.down_backward, order, down.shape, *arguments, **constants)
    if into:
        _weight_product(grad_projected, inputs, bounds, into.modes, gate_up.upright(into.gate_up))
        _weight_product(activation, grad_outputs, bounds, into.modes, down.upright(into.down).mT)
    term = _term(p, grad_projected, gate_up.b, gate_up.a)
    return [
        _product_by_token(
            p, grad_projected, _Operand.of(gate_up, hidden.dtype, is_backward=True), term
        ),
        parts.sum(2),
        *_factor_gradients(p, gate_up, ranks[0], inputs, grad_projected, term.thin),
        *_factor_gradients(p, down, ranks[1], activation, grad_outputs, down_term.thin),
        _bias_gradient(p, grad_projected),
    ]


def _with_whole_tiles(p: Problem) -> Problem:
    """The adapters' ranks rounded up, with zeros."""

    def padded(stack: Stack) -> Stack:
        if not (extra := -stack.rank % RANK_TILE):
            return stack
        return stack._replace(a=pad(stack.a, (0, 0, 0, extra)), b=pad(stack.b, (0, extra)))

    return p._replace(gate_up=padded(p.gate_up), down=padded(p.down))


def _term(p: Problem, rows: Tensor, first: Tensor, second: Tensor) -> _Term:
    """For sorted `rows` [S, a] and the factor `first` [E, a, rank]."""
    if not (rank := first.shape[2]):
        return _Term(rows, rows, 0)  # neither is read
    thin = _rows_product(p, rows, _Operand(first, first.shape), _Term(rows, rows, 0))
    return _Term(thin, second.contiguous(), rank)


def _factor_gradients(
    p: Problem, stack: Stack, rank: int, inputs: Tensor, grad: Tensor, thin: Tensor
) -> tuple[Tensor, Tensor]:
    """`thin` is `grad` times B, and `rank` is the one before rounding."""
    a, b = (torch.empty_like(factor, dtype=torch.float32) for factor in stack.factors)
    if rank:
        modes = torch.full_like(p.bounds, WRITE)
        _weight_product(thin, inputs, p.bounds, modes, a)
        _weight_product(_term(p, inputs, stack.a.mT, stack.b).thin, grad, p.bounds, modes, b.mT)
    return a[:, :rank], b[..., :rank]


def _bias_gradient(p: Problem, grad: Tensor) -> Tensor:
    """Each expert's sum of its rows, as a matmul with ones."""
    sums = grad.new_empty(len(p.bias), RANK_TILE, p.bias.shape[1], dtype=torch.float32)
    if p.variant.biased:
        ones, modes = grad.new_ones(len(grad), RANK_TILE), torch.full_like(p.bounds, WRITE)
        _weight_product(ones, grad, p.bounds, modes, sums)
    return sums[:, 0]


def _rows_product(p: Problem, rows: Tensor, matrices: _Operand, term: _Term) -> Tensor:
    """[S, a] and [E, a, b] -> [S, b], with the empty slots unwritten."""
    output = rows.new_empty(len(rows), matrices.shape[2])
    tensor, shape, format = matrices
    arguments = rows, tensor, p.bounds, output, *shape, *tensor.stride()[1:], *term
    _launch_by_slot(kernels.rows_product, p.order, shape, *arguments, F=format)
    return output


def _product_by_token(p: Problem, rows: Tensor, matrices: _Operand, term: _Term) -> Tensor:
    """[S, a] and [E, a, d] -> [T, d]."""
    by_slot = _rows_product(p, rows, matrices, term)
    return sum_by_token(
        by_slot, slot_positions(p.order).view(p.weights.shape), p.bounds, rows.dtype
    )


def sum_by_token(by_slot: Tensor, positions: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    """Return [T, d]: the sums of the sorted slots' rows [S, d], which are at `positions` [T, K]."""
    tokens, top_k = positions.shape
    width = by_slot.shape[1]
    output = by_slot.new_empty(tokens, width, dtype=dtype)
    m, n = row_tile(width)
    arguments = by_slot, positions, bounds, output, len(bounds) - 1, tokens, top_k, width
    grid = triton.cdiv(tokens, m), triton.cdiv(width, n)
    kernels.sum_by_token[grid](*arguments, BM=m, BN=n, num_warps=8)
    return output


def _weight_product(
    left: Tensor, right: Tensor, bounds: Tensor, modes: Tensor, output: Tensor
) -> None:
    experts, inner, width = output.shape

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(inner, meta["BM"]) * triton.cdiv(width, meta["BN"]), experts

    arguments = left, right, bounds, modes, output, inner, width, *output.stride()[1:]
    _launch(kernels.weight_product, grid, len(left), output.shape, *arguments)


def _launch_by_slot(
    kernel: Any, order: Tensor, shape: tuple[int, ...], *arguments: Any, **constants: Any
) -> None:
    """`shape` is [E, a, b], for a product from a columns to b."""
    experts, _, columns = shape

    def grid(meta: dict[str, int]) -> tuple[int]:  # each expert may end in a part-filled tile
        return ((len(order) // meta["BM"] + experts) * triton.cdiv(columns, meta["BN"]),)

    _launch(
        kernel,
        grid,
        len(order),
        shape,
        *arguments,
        BLOCK_E=triton.next_power_of_2(experts),
        **constants,
    )


def _launch(
    kernel: Any, grid: Any, slots: int, shape: tuple[int, ...], *arguments: Any, **constants: Any
) -> None:
    first, (experts, *widths) = arguments[0], shape
    aligned = not any(width % 16 for width in widths)
    adapted, shared = "RANK" in kernel.arg_names and arguments[-1] > 0, _shared_bytes(first.device)
    variant = constants.get("V", SWIGLU)
    format = constants.get("F")
    if format:
        tilings = decoding_tilings(kernel.__name__, first.itemsize, aligned, shared)
    else:
        tilings = tilings_for(kernel.__name__, first.itemsize, aligned, shared, adapted, variant)
    may_time = not (triton.knobs.runtime.interpret or torch.are_deterministic_algorithms_enabled())
    is_thin = min(widths) <= RANK_TILE  # an adapter's matmul, which only waits for memory
    if is_thin or slots < _LEAST_TIMED_SLOTS or not may_time:
        tilings = tilings[:1]
    # In powers of four, since the slots change at every step under expert parallelism.
    load = (slots // experts).bit_length() // 2
    tuner = _tuner(kernel, tuple(tilings), shape, load, variant, format)
    tuner[grid](*arguments, PRECISION=dot_precision(first), **constants)


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _LEAST_SHARED_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.cache
def _tuner(kernel: Any, tilings: tuple[Tiling, ...], *problem: object) -> Any:
    """One for each size of problem, so that a small one's tiling is not kept for a large one."""
    configs = [
        triton.Config({"BM": m, "BN": n, "BK": k}, warps, stages, maxnreg=most_registers(warps))
        for m, n, k, warps, stages in tilings
    ]
    # Tuning runs a kernel many times, and this one may add to its output.
    restored = ["outputs"] if kernel is kernels.weight_product else None
    strides = [name for name in kernel.arg_names if name.endswith("_step")]
    return triton.autotune(
        configs,
        strides,
        prune_configs_by={"early_config_prune": functools.partial(_compile_together, kernel)},
        restore_value=restored,
        do_bench=_time_briefly,
    )(kernel)


def _compile_together(
    kernel: Any, configs: list[Any], arguments: dict[str, Any], **options: Any
) -> list[Any]:
    """Compile the candidates on all cores, where the tuner would take them one by one.

    The error of one that fails is raised when the tuner comes to run it.
    """
    options |= {"warmup": True}
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for config in configs:
            kernel.run(*arguments.values(), **options, **config.all_kwargs())
    return configs


def _time_briefly(launch: Any, quantiles: tuple[float, ...]) -> Any:
    return triton.testing.do_bench(launch, warmup=2, rep=10, quantiles=quantiles)  # milliseconds
