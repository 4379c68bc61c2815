"""How a kernel shows that it runs here, and says why if it does not."""

import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # fp32's is for TF32


class Unavailable(RuntimeError):
    """The message gives the reason."""


def self_check(
    kernel: Callable[[], Iterable[Tensor]],
    reference: Callable[[], Iterable[Tensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Why the kernel cannot be used: it fails, or its results are not the reference's."""
    try:
        with torch.autocast(device.type, enabled=False):
            for ours, theirs in zip(kernel(), reference(), strict=True):
                error = ((ours - theirs).norm() / theirs.norm().clamp_min(1e-20)).item()
                if not error < TOLERANCES[dtype]:
                    return f"it is {error:.1e} away from the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # noqa: BLE001  (compilers and drivers raise their own kinds)
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def check_on_first_use(
    name: str,
    kernel: Callable[[], Iterable[Tensor]],
    reference: Callable[[], Iterable[Tensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Run `self_check` apart from the caller's autograd modes and hooks, and warn of a fault."""
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), plain_saving:
        fault = self_check(kernel, reference, device, dtype)
    if fault:
        logger.warning("the %s is left out, and a slower one runs: %s", name, fault)
    return fault


def noise(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Always the same, and the caller's random state stays as it is."""
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(size, generator=generator, device=device, dtype=dtype) for size in shapes]
