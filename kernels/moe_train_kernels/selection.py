"""The expert op's back ends, and the choice among them on the real device."""

import importlib
import logging
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_train_kernels import experts_grouped, experts_native, experts_torch, other_kernels
from moe_train_kernels.availability import TOLERANCES, Unavailable, noise, self_check
from moe_train_kernels.destinations import Destination
from moe_train_kernels.encoder import quantize
from moe_train_kernels.formats import Encoding
from moe_train_kernels.machine import seconds
from moe_train_kernels.matrices import Matrix, Quantized
from moe_train_kernels.slots import sort_slots
from moe_train_kernels.stacks import Problem
from moe_train_kernels.variants import SWIGLU, Variant

logger = logging.getLogger(__name__)

BACKENDS = ("native", "triton", "grouped", *other_kernels.PROJECTS, "torch")

Encodings = tuple[Encoding | None, Encoding | None]  # of the two matrices

_PLAIN: Encodings = None, None
_DISTINCT_ROWS = 61  # of an encoded matrix that is checked. Encoding all of them would take seconds

_chosen: dict[tuple[object, ...], list[str]] = {}


def load_backend(name: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Raises `Unavailable`, with the reason, if it cannot run there."""
    if name not in BACKENDS:
        raise ValueError(f"the back end must be auto or one of {BACKENDS}, not {name!r}")
    try:
        module = importlib.import_module(f"moe_train_kernels.experts_{name}")
    except ImportError as error:
        project = other_kernels.PROJECTS.get(name)
        package = project.package if project else "triton"
        raise Unavailable(f"{error}; pip install {package}") from error
    module.check(device, dtype)
    return module


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    tokens: int,
    top_k: int,
    rank: int = 0,
    variant: Variant = SWIGLU,
    encodings: Encodings = _PLAIN,
) -> str:
    """The fastest back end that is correct here, for experts of `down_proj`'s shape [E, d, n]."""
    return rank_backends(device, dtype, shape, tokens, top_k, rank, variant, encodings)[0]


def rank_backends(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    tokens: int,
    top_k: int,
    rank: int = 0,
    variant: Variant = SWIGLU,
    encodings: Encodings = _PLAIN,
) -> list[str]:
    """The back ends that are correct here, the fastest first. `torch` is always among them.

    They are kept for each shape, LoRA rank, variant and encoding. Deterministic algorithms time
    nothing.
    """
    key = device, dtype, tuple(shape), rank, variant, encodings
    if key in _chosen:
        return _chosen[key]
    faults = check_backends(device, dtype, shape, rank, variant, encodings)
    for name, fault in faults.items():
        if fault:
            logger.warning(
                "the %s expert kernel is left out, and a slower one may run: %s", name, fault
            )
    correct = [name for name, fault in faults.items() if not fault]
    if is_before_ampere(device):  # where Triton has no tensor cores, and spills registers
        rivals = ["torch", *correct]
    elif any(encodings) or experts_grouped.waits_for_host(device, dtype):
        # A timing of `grouped` alone would hide its waits, and the memory that it decodes into.
        rivals = correct[:1] + [name for name in correct[1:] if name in other_kernels.PROJECTS]
    else:
        rivals = list(correct)
    if len(rivals) > 1 and not torch.are_deterministic_algorithms_enabled():
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            tensors = _tensors(device, dtype, shape, tokens, top_k, rank, variant)
            problem = Problem.of(tensors, variant)
            rivals.sort(key=lambda name: _seconds(load_backend(name, device, dtype), problem))
    _chosen[key] = list(dict.fromkeys([*rivals, *correct, "torch"]))
    return _chosen[key]


@torch.no_grad()
def check_backends(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    rank: int = 0,
    variant: Variant = SWIGLU,
    encodings: Encodings = _PLAIN,
) -> dict[str, str | None]:
    """Each fast back end that is meant for the device, and why it cannot be used, if it cannot."""

    def check(name: str) -> str | None:
        # At the real widths, with an idle expert and empty slots. Fewer experts keep it small.
        sizes = min(shape[0], 3), *shape[1:]
        tensors = _tensors(device, dtype, sizes, 150, 2, rank, variant, encodings, awkward=True)
        exact = [
            x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in tensors
        ]
        problem, reference = Problem.of(tensors, variant), Problem.of(exact, variant)
        if name in other_kernels.PROJECTS:  # whose H is like no other
            return self_check(
                lambda: _run(load_backend(name, device, dtype), problem)[1:],
                lambda: _run(experts_torch, reference)[1:],
                device,
                dtype,
            )
        # Both go back from one H: at a clamp or a ReLU, a rounding would turn a gradient on or off.
        (given,) = noise(device, dtype, (len(problem.order), problem.gate_up.shape[1]))
        return self_check(
            lambda: _run(load_backend(name, device, dtype), problem, given),
            lambda: _run(experts_torch, reference, given.float()),
            device,
            dtype,
        )

    names = _candidates(device, dtype, shape[0])
    is_plain = variant == SWIGLU and not rank and not any(encodings)
    if is_plain and not torch.are_deterministic_algorithms_enabled():  # Liger adds with atomics
        names = names + other_kernels.installed(device, dtype)
    return {name: check(name) for name in names}


def is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _candidates(device: torch.device, dtype: torch.dtype, experts: int) -> list[str]:
    if device.type == "cuda" and dtype in TOLERANCES:
        if is_before_ampere(device) or experts_grouped.has_too_many_groups(device, dtype, experts):
            return ["triton"]
        return ["triton", "grouped"]
    return ["native"] if device.type == "cpu" and dtype in experts_native.DTYPES else []


def _tensors(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    tokens: int,
    top_k: int,
    rank: int,
    variant: Variant,
    encodings: Encodings = _PLAIN,
    awkward: bool = False,
) -> list[Any]:
    experts, width, inner = shape
    outputs = (1 + variant.gated) * inner
    shapes: list[tuple[int, ...]] = [(rank, width), (outputs, rank), (rank, inner), (width, rank)]
    shapes.append((outputs * variant.biased,))
    stacks = ((experts, *own) for own in shapes)
    hidden, weights, *small = noise(device, dtype, (tokens, width), (tokens, top_k), *stacks)
    sides = (x[::-1] if variant.transposed else x for x in ((outputs, width), (width, inner)))
    matrices = (
        _matrix(device, dtype, (experts, *side), encoding)
        for side, encoding in zip(sides, encodings, strict=True)
    )
    generator = torch.Generator(device).manual_seed(0)
    indices = torch.randint(experts + awkward, (tokens, top_k), generator=generator, device=device)
    return [
        hidden,
        weights.float(),
        *(stack.div_(stack.shape[-1] ** 0.5) for stack in small),
        *matrices,
        *sort_slots(indices.where(indices != 1, 0) if awkward else indices, experts),
    ]


def _matrix(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], encoding: Encoding | None
) -> Matrix:
    if encoding is None:
        return noise(device, dtype, shape)[0].div_(shape[-1] ** 0.5)
    (rows,) = noise(device, torch.float32, (_DISTINCT_ROWS, encoding.width))
    held = quantize(rows / encoding.width**0.5, encoding.format).rows
    experts, height, _ = encoding.held_shape(shape)
    numbers = torch.arange(experts * height, device=device).view(experts, height)
    return Quantized(held[numbers % _DISTINCT_ROWS], encoding)


def _run(backend: ModuleType, problem: Problem, given: Tensor | None = None) -> list[Tensor]:
    """H, the output and the gradients. Backward reads `given` in place of H."""
    output, projected = backend.forward(problem)
    gate_up = problem.gate_up.weight
    down = problem.down.weight
    into = None
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):  # any other form is frozen
        into = Destination.like(gate_up, down)
    grad = problem.hidden.flip(0)
    grads = backend.backward(problem, grad, projected if given is None else given, into)
    return [projected[: int(problem.bounds[-1])], output, *grads, *(into[:2] if into else ())]


def _seconds(backend: ModuleType, problem: Problem) -> float:
    """The best of four runs, of which the first tunes."""
    return min(seconds(lambda: _run(backend, problem), problem.hidden.device) for _ in range(4))
