"""Lists this machine's devices, and runs the kernels' self-checks on them."""

import os
import shutil
from collections.abc import Iterator

import torch
from rich.filesize import decimal
from transformers.utils import is_flash_attn_2_available

from moe_train.engines.distributed.capacity import usable_memory
from moe_train.engines.distributed.ranks import local_device
from moe_train.models.attention import FLASH, INSTALL_FLASH, KERNELS
from moe_train.records import DTYPES
from moe_train.tools.doctor.finding import Finding
from moe_train.training.precision import best_precision
from moe_train_kernels import few_tokens, native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.cross_entropy import check_triton
from moe_train_kernels.norms import check_triton_norm
from moe_train_kernels.selection import check_backends
from moe_train_kernels.varlen import check_attention, why_unsuited

_EXPERTS_SHAPE = 3, 256, 128
_HEAD_SIZE = 64
_COMPILER = "install g++ with OpenMP, or name another compiler in CXX"
_TRITON = "install the Triton that torch asks for, with gcc and Python's headers, which it needs"
_FIXES = {
    "native": _COMPILER,
    "triton": _TRITON,
    "grouped": "upgrade torch, or let the Triton kernel serve",
    "liger": "install liger-kernel 0.8, or let our own kernels serve",
    "sonic": "install sonic-moe 0.1.2, or let our own kernels serve",
    "varlen": "upgrade torch, or install flash-attn",
    FLASH: f"reinstall flash-attn for this torch: {INSTALL_FLASH}",
}


def devices() -> Iterator[Finding]:
    memory = usable_memory()
    size = f", {decimal(int(memory))} of memory and swap" if memory < float("inf") else ""
    yield Finding("devices", "cpu", f"{torch.get_num_threads()} thread(s){size}")
    if torch.cuda.is_available():
        yield from map(_gpu, range(torch.cuda.device_count()))
    else:
        yield Finding("devices", "cuda", *_why_no_gpu())


def _gpu(index: int) -> Finding:
    gpu = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    detail = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {decimal(free)} free of {decimal(total)}"
    if_in_use = "see what uses it with nvidia-smi, or choose others in CUDA_VISIBLE_DEVICES"
    return Finding("devices", f"cuda:{index}", detail, if_in_use if free < total / 2 else None)


def _why_no_gpu() -> tuple[str, str | None]:
    """Return the reason and, if it is a problem, the fix."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "none, since CUDA_VISIBLE_DEVICES hides any", None
    if not shutil.which("nvidia-smi"):
        return "none, and no NVIDIA driver", None
    if not torch.version.cuda:
        return "an NVIDIA driver, but a torch without CUDA", "install torch's CUDA build"
    fix = f"run nvidia-smi: the driver must list a GPU, and support CUDA {torch.version.cuda}"
    return "an NVIDIA driver, but torch finds no GPU", fix


def kernels() -> Iterator[Finding]:
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    precision = best_precision(device)
    dtype = DTYPES[precision]

    def verdict(op: str, name: str, fault: str | None) -> Finding:
        detail = fault or f"passes its self-check in {precision}"
        return Finding("kernels", f"{op} ({name})", detail, _FIXES[name] if fault else None)

    try:
        native.library()
        yield Finding("compiler", native.compiler()[0], native.compiler_version())
    except Unavailable as error:
        yield Finding("compiler", native.compiler()[0], str(error), _COMPILER)
        if device.type == "cpu":  # where every kernel needs it
            return
    for name, fault in check_backends(device, dtype, _EXPERTS_SHAPE).items():
        yield verdict("experts", name, fault)
    if device.type == "cuda":
        yield verdict("cross-entropy", "triton", check_triton(device, dtype))
        yield verdict("norm", "triton", check_triton_norm(device))
        yield verdict("decoding", "triton", few_tokens.check_triton(device, dtype, None))
    if reason := why_unsuited(device, dtype, _HEAD_SIZE):
        yield Finding("kernels", "attention (varlen)", f"is not used, since {reason}")
        return
    for name, kernel in KERNELS.items():
        if name != FLASH or is_flash_attn_2_available():
            yield verdict("attention", name, check_attention(kernel, device, dtype, _HEAD_SIZE))
