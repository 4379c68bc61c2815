"""The expert op's back ends, and the choice among them on the real device."""

import importlib
import logging
from types import ModuleType

import torch
from torch import Tensor

from moe_train_kernels import experts_torch
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import Destination
from moe_train_kernels.machine import seconds
from moe_train_kernels.slots import sort_slots

logger = logging.getLogger(__name__)

BACKENDS = ("native", "triton", "grouped", "torch")

_TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # fp32's is for TF32
_chosen: dict[tuple[object, ...], str] = {}


def load_backend(name: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Raises `Unavailable`, with the reason, if it cannot run there."""
    if name not in BACKENDS:
        raise ValueError(f"the back end must be auto or one of {BACKENDS}, not {name!r}")
    try:
        module = importlib.import_module(f"moe_train_kernels.experts_{name}")
    except ImportError as error:
        raise Unavailable(f"{error}; pip install triton") from error
    module.check(device, dtype)
    return module


def choose_backend(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], tokens: int, top_k: int
) -> str:
    """The fastest back end that is correct here, for experts of `down_proj`'s shape [E, d, n].

    It is chosen once for each shape. Under deterministic algorithms, nothing is timed.
    """
    key = device, dtype, tuple(shape)
    if key not in _chosen:
        candidates = _candidates(device, dtype)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            correct = [name for name in candidates if _is_correct(name, device, dtype, shape)]
            if len(correct) > 1 and not torch.are_deterministic_algorithms_enabled():
                problem = _problem(device, dtype, shape, tokens, top_k)
                correct.sort(key=lambda name: _seconds(load_backend(name, device, dtype), problem))
        _chosen[key] = [*correct, "torch"][0]
    return _chosen[key]


def _candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    if device.type == "cuda" and dtype in _TOLERANCES:
        return ["triton", "grouped"]
    return ["native"] if device.type == "cpu" and dtype == torch.float32 else []


def _is_correct(
    name: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]
) -> bool:
    # At the real widths, with an idle expert and empty slots. Fewer experts keep it small.
    problem = _problem(device, dtype, (min(shape[0], 3), *shape[1:]), 150, 2, awkward=True)
    exact = [x.float() if x.is_floating_point() else x for x in problem]
    try:
        results = _run(load_backend(name, device, dtype), problem)
        for ours, theirs in zip(results, _run(experts_torch, exact), strict=True):
            error = ((ours - theirs).norm() / theirs.norm().clamp_min(1e-20)).item()
            if not error < _TOLERANCES[dtype]:
                raise Unavailable(f"it is {error:.1e} away from the reference")
    except Exception as error:  # noqa: BLE001  (compilers and drivers raise their own kinds)
        reason = str(error).strip().partition("\n")[0]
        logger.warning(
            "the %s expert kernel is left out, and a slower one may run: %s", name, reason
        )
        return False
    return True


def _problem(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    tokens: int,
    top_k: int,
    awkward: bool = False,
) -> list[Tensor]:
    experts, width, inner = shape
    generator = torch.Generator(device).manual_seed(0)  # the caller's random state stays as it is

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=dtype)

    indices = torch.randint(experts + awkward, (tokens, top_k), generator=generator, device=device)
    return [
        noise(tokens, width),
        noise(tokens, top_k).float(),
        noise(experts, 2 * inner, width).div_(width**0.5),
        noise(experts, width, inner).div_(inner**0.5),
        *sort_slots(indices.where(indices != 1, 0) if awkward else indices, experts),
    ]


def _run(backend: ModuleType, problem: list[Tensor]) -> list[Tensor]:
    output, projected = backend.forward(*problem)
    into = Destination.like(*problem[2:4])
    return [output, *backend.backward(problem[0].flip(0), *problem, projected, into), *into[:2]]


def _seconds(backend: ModuleType, problem: list[Tensor]) -> float:
    """The best of four runs, of which the first tunes."""
    return min(seconds(lambda: _run(backend, problem), problem[0].device) for _ in range(4))
