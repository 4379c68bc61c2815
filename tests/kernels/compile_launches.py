"""Runs the ops with each launch compiled in place of being run, and prints what it would use.

    python compile_launches.py CAPABILITY SHARED_BYTES DTYPE aligned|odd VARIANT [ENCODING]

The arguments are the ops' own, so the compiler specialises on them as it would on a GPU.
With the numbers of an encoding, it compiles the launches that decode its format.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction

from moe_train_kernels import (
    cross_entropy,
    experts_triton,
    few_tokens_triton,
    linear,
    linear_triton,
    norms,
)
from moe_train_kernels.affine import Affine
from moe_train_kernels.destinations import Destination
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Quantized
from moe_train_kernels.slots import sort_slots
from moe_train_kernels.stacks import Problem
from moe_train_kernels.triton_tilings import FEW_TOKENS_RANK
from moe_train_kernels.variants import Variant

capability, shared_bytes, dtype_name, widths, fields, *numbers = sys.argv[1:]
variant = Variant(**json.loads(fields))
encoding = Encoding.of(json.loads(numbers[0])) if numbers else None
dtype = getattr(torch, dtype_name.replace("tf32", "float32"))
real_run, seen = JITFunction.run, set()


def compile_only(kernel, *args, grid, warmup, **options):
    if encoding and not options.get("F"):
        return
    if "PRECISION" in options and dtype_name == "tf32":
        options["PRECISION"] = "tf32"
    built = real_run(kernel, *args, grid=grid, warmup=True, **options)
    if built.hash in seen:
        return
    seen.add(built.hash)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    facts = {
        "kernel": kernel.__name__,
        "options": options,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": built.metadata.shared,
        "tensor_cores": "mma" in built.asm["ptx"],
    }
    print(json.dumps(facts, default=repr))


def compile_all(tuner, *args, **options):
    for config in tuner.configs:
        compile_only(tuner.fn, *args, **options, **config.all_kwargs())


driver = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
)
triton.runtime.driver.set_active(driver)
JITFunction.run, Autotuner.run = compile_only, compile_all
experts_triton._shared_bytes = lambda _: int(shared_bytes)
experts_triton._LEAST_TIMED_SLOTS = 0


def held(matrix):
    """Return a matrix of that shape in the format, flipped if the encoding is."""
    own = Encoding(encoding.format, matrix.shape[-1 - encoding.is_flipped], encoding.is_flipped)
    return Quantized(torch.empty(own.held_shape(matrix.shape), dtype=own.format.dtype), own)


tokens, top_k, experts = 32, 8, 128
width, inner, classes = (256, 128, 8192) if widths == "aligned" else (250, 75, 50_257)
if encoding:  # gpt-oss's width, which no tile divides; or whole bytes of codes
    width, inner = (2880, 768) if widths == "aligned" else (250, 76)
outputs = (1 + variant.gated) * inner
shapes = (tokens, width), (experts, outputs, width), (experts, width, inner)
hidden, gate_up, down = (torch.empty(shape, dtype=dtype) for shape in shapes)
if variant.transposed:
    gate_up, down = (torch.empty(x.mT.shape, dtype=dtype) for x in (gate_up, down))
if encoding:
    gate_up, down = held(gate_up), held(down)
bias = torch.empty(experts, outputs * variant.biased)
slots = sort_slots(torch.zeros(tokens, top_k, dtype=torch.int64), experts)
for rank in (0, 8):
    sides = (rank, width), (outputs, rank), (rank, inner), (width, rank)
    factors = (torch.empty(experts, *own) for own in sides)
    tensors = hidden, torch.empty(tokens, top_k), *factors, bias, gate_up, down, *slots
    problem = Problem.of(tensors, variant)
    _, projected = experts_triton.forward(problem)
    if encoding:
        experts_triton.backward(problem, hidden, projected, None)
        continue
    for gradients in {dtype, torch.float32}:  # under autocast, the weights' are wider
        into = Destination.like(gate_up.to(gradients), down.to(gradients))
        experts_triton.backward(problem, hidden, projected, into)
if encoding:
    dense = held(torch.empty(width, width))
    block_rows = max(1, linear._DECODED_AT_ONCE["cuda"] // dense.encoding.width)
    list(linear_triton._decoded_blocks(dense, dtype, block_rows))
    for rows_are_depth in (False, True):
        linear_triton.product(hidden[:1], dense, rows_are_depth, block_rows)


def affine(matrix, rank, is_transposed, is_biased):
    """Return the matrix with an adapter and a bias in fp32, as a loaded model has them."""
    plain, stack = Affine(matrix, is_transposed=is_transposed), matrix.shape[:-2]
    lora = torch.empty(*stack, rank, plain.inputs), torch.empty(*stack, plain.outputs, rank)
    return plain._replace(lora=lora, bias=torch.empty(*stack, plain.outputs) if is_biased else None)


routed = hidden, slots[0].view(tokens, top_k), torch.empty(tokens, top_k)
for rank in (0, 8, FEW_TOKENS_RANK):
    # Under autocast, trained weights are wider. One rank is enough for that.
    stored = torch.float32 if rank == 8 else dtype
    stacks = (x if encoding else x.to(stored) for x in (gate_up, down))
    affines = (affine(x, rank, variant.transposed, variant.biased) for x in stacks)
    few_tokens_triton.experts(*routed, *affines, variant)
    if encoding or variant == Variant():
        matrix = dense if encoding else torch.empty(width, width, dtype=stored)
        few_tokens_triton.linear(hidden, affine(matrix, rank, False, rank > 0))
for differentiate in (False, True):
    logits, targets = torch.empty(tokens, classes, dtype=dtype), slots[0][:tokens]
    cross_entropy._score_in_triton(logits, targets, torch.empty(tokens), differentiate)
if variant == Variant():
    rotation = torch.empty(2, 1, 5, 64)
    for size, angles in ((width, None), (7168, None), (64, tuple(rotation))):
        x = torch.empty(2, 5, 3, size, dtype=dtype, requires_grad=True)
        norms._in_triton(x, torch.empty(size, requires_grad=True), 1e-6, angles).backward(x)
