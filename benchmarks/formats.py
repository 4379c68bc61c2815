"""Time one MoE layer on a CPU in each format of frozen weights, and against kt-kernel.

python benchmarks/formats.py [--shapes granite,qwen3] [--formats mxfp4,fp8] [--rounds 5]

A pass is forward and backward with rank-8 LoRA on all three matrices, read from pieces that lie
apart, as in mapped files. kt-kernel (KTransformers' CPU experts) is timed if it can be imported:

pip install --no-deps --target FOLDER kt-kernel gguf
PYTHONPATH=FOLDER python benchmarks/formats.py

It gets the same weights and as many threads. Where it cannot train on a format, both run forward
only. One more of its threads spins while the others work, so it does best with a core to spare:
set OMP_NUM_THREADS to one less than the cores.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

import torch

from moe_train_kernels import swiglu_experts
from moe_train_kernels.bench import Shape
from moe_train_kernels.encoder import encode
from moe_train_kernels.formats import INT8, MXFP4, NF4, NVFP4, Encoded, Format
from moe_train_kernels.machine import keep_freed_memory, multiplies_bf16
from moe_train_kernels.matrices import Scattered

SHAPES = {
    "granite": Shape(tokens=1024, width=1024, inner=512, experts=32, top_k=8),
    "qwen3": Shape(tokens=512, width=2048, inner=768, experts=128, top_k=8),
}
FORMATS = {
    "bf16": None,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "int4": Format("int4", "bf16", 32, rounding="bf16"),
    "fp8": Format("e4m3", "fp32", 128, rounding="bf16"),  # in blocks of 128 rows
    "mxfp8": Format("e4m3", "e8m0", 32),
    "nf4": NF4,
    "int8": INT8,
}
RANK = 8
LIMIT = 1e4  # kt-kernel trains MXFP4 only with a clamp, which this one never reaches
MOST_SECONDS = 5  # for each contestant, after which a race begins no further round
SETTLING_SECONDS = 0.1  # for which either library's idle threads spin

KT_TRAINING = {
    "bf16": "AMXBF16_SFT",
    "mxfp4": "MXFP4_SFT",
    "int4": "RAWINT4_SFT",
    "fp8": "AMXFP8_SFT",
    "int8": "AMXINT8_SFT",
}
KT_INFERENCE = {
    "bf16": "BF16",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4",
    "int4": "RAWINT4",
    "fp8": "FP8",
    "mxfp8": "MXFP8",
}
KT_KERNELS = {  # in the order in which kt-kernel prefers them
    "BF16": ["AMXBF16_MOE", "AVX2BF16_MOE"],
    "NVFP4": ["AVX2MXFP4_MOE"],
    "MXFP4": ["AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"],
    "RAWINT4": ["AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE"],
    "FP8": ["AMXFP8_MOE", "AVX2FP8_MOE"],
    "MXFP8": ["AMXMXFP8_KGroup_MOE", "AVX2MXFP8_MOE"],
}


class Layer:
    """Random inputs and weights. The experts are equal, but each has memory of its own."""

    def __init__(self, shape, format_name):
        torch.manual_seed(0)
        self.shape = shape
        self.format_name = format_name
        self.dtype = torch.bfloat16 if multiplies_bf16() else torch.float32
        tokens, width, inner, experts, top_k = shape
        self.hidden, self.upstream = torch.randn(2, tokens, width).bfloat16()
        self.weights, self.indices = torch.rand(tokens, experts).topk(top_k)
        sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        self.matrices = {
            name: self._copies(0.02 * torch.randn(size)) for name, size in sizes.items()
        }
        gate, up, down = self.matrices.values()
        self.stacks = Scattered(list(zip(gate, up, strict=True))), Scattered(list(zip(down)))
        factors = (RANK, width), (2 * inner, RANK), (RANK, inner), (width, RANK)
        self.factors = [0.02 * torch.randn(experts, *size) for size in factors]

    def _copies(self, matrix):
        format = FORMATS[self.format_name]
        if format is None:
            return [matrix.bfloat16() for _ in range(self.shape.experts)]
        encoded = encode(matrix, format, rows_per_scale=128 if self.format_name == "fp8" else 1)
        return [
            Encoded(*(part.clone() if torch.is_tensor(part) else part for part in encoded))
            for _ in range(self.shape.experts)
        ]

    def train(self):
        learning = [x.detach().requires_grad_() for x in (self.hidden, self.weights, *self.factors)]
        hidden, weights, a1, b1, a2, b2 = learning
        output = self._experts(hidden, weights, gate_up_lora=(a1, b1), down_lora=(a2, b2))
        torch.autograd.grad(output, learning, self.upstream.to(self.dtype))
        return output.detach()

    def infer(self):
        return self._experts(self.hidden, self.weights)

    def _experts(self, hidden, weights, **adapters):
        routed = hidden.to(self.dtype), self.indices, weights
        return swiglu_experts(*routed, *self.stacks, backend="native", **adapters)


def kt_training(layer, method):
    """Return a function that runs kt-kernel's forward and backward."""
    from kt_kernel import KTMoEWrapper

    wrapper = KTMoEWrapper(
        layer_idx=0,
        num_experts=layer.shape.experts,
        num_experts_per_tok=layer.shape.top_k,
        hidden_size=layer.shape.width,
        moe_intermediate_size=layer.shape.inner,
        gpu_experts_mask=None,
        cpuinfer_threads=torch.get_num_threads(),
        threadpool_count=1,
        weight_path="",
        chunked_prefill_size=layer.shape.tokens,
        method=method,
        mode="sft",
        lora_rank=RANK,
        lora_alpha=RANK,
        group_size=32,
        zero_point=False,
        swiglu_limit=LIMIT if layer.format_name == "mxfp4" else 0.0,
    )
    a1, b1, a2, b2 = layer.factors
    gate_b, up_b = b1.chunk(2, 1)
    factors = [x.bfloat16().contiguous() for x in (a1, gate_b, a1, up_b, a2, b2)]
    wrapper.init_lora_weights(*factors, *map(torch.zeros_like, factors))
    kt_load_for_training(wrapper, layer)

    def train():
        output = wrapper.forward(layer.hidden, layer.indices, layer.weights)
        wrapper.backward(layer.upstream)
        return output

    return train


def kt_load_for_training(wrapper, layer):
    from kt_kernel.sft.weights import BlockFP8ExpertWeights, RAWINT4ExpertWeights

    order = torch.arange(layer.shape.experts)
    if layer.format_name in ("bf16", "int8"):  # it rounds to int8 itself
        stacks = [
            Scattered(list(zip(copies))).decode(torch.bfloat16)
            for copies in layer.matrices.values()
        ]
        return wrapper.load_weights_from_tensors(*stacks, order)
    codes = {name: [x.codes for x in copies] for name, copies in layer.matrices.items()}
    scales = {
        f"{name}_scale": [x.steps() for x in copies] for name, copies in layer.matrices.items()
    }
    if layer.format_name == "mxfp4":
        narrow = {name: [x.bfloat16() for x in copies] for name, copies in scales.items()}
        return wrapper.load_mxfp4_weights(codes | narrow, order)
    if layer.format_name == "fp8":
        parts = {
            f"{name}_proj": [x.view(torch.float8_e4m3fn) for x in copies]
            for name, copies in codes.items()
        }
        return wrapper.load_block_fp8_weights(
            BlockFP8ExpertWeights(**parts, **scales, block_size=(128, 128)), order
        )
    parts = {f"{name}_proj": torch.stack(copies) for name, copies in codes.items()}
    parts |= {name: torch.stack(copies).bfloat16() for name, copies in scales.items()}
    return wrapper.load_rawint4_weights(RAWINT4ExpertWeights(**parts, group_size=32), order)


def kt_inference(layer, method):
    """Return a function that runs kt-kernel's forward.

    It calls the C++ classes, since the Python around them needs a GPU to pin its memory.
    """
    from kt_kernel import kt_kernel_ext as kt

    tokens, width, inner, experts, top_k = layer.shape
    pool = kt.CPUInfer(torch.get_num_threads())
    on_gpu = torch.zeros(experts, dtype=torch.bool)
    config = kt.moe.MOEConfig(experts, top_k, width, inner, on_gpu.data_ptr())
    config.pool = pool.backend_
    config.max_len = tokens
    format = FORMATS[layer.format_name]
    config.quant_config.bits = 8 // format.per_byte if format else 16
    config.quant_config.group_size = format.group if format else 0
    config.quant_config.zero_point = False
    parts = {name: [kt_parts(x, method) for x in copies] for name, copies in layer.matrices.items()}
    for name, copies in parts.items():
        setattr(config, f"{name}_projs", [[codes.data_ptr() for codes, _ in copies]])
        setattr(config, f"{name}_scales", [[scales.data_ptr() for _, scales in copies]])
    kernel = next(name for name in KT_KERNELS[method] if hasattr(kt.moe, name))
    moe = getattr(kt.moe, kernel)(config)
    order = torch.arange(experts)
    pool.submit(moe.load_weights_task(order.data_ptr()))
    pool.sync()
    count = torch.tensor([tokens], dtype=torch.int32)
    output = torch.empty_like(layer.hidden)

    def infer():
        addresses = (x.data_ptr() for x in (layer.indices, layer.weights, layer.hidden, output))
        pool.submit(moe.forward_task(count.data_ptr(), top_k, *addresses, False))
        pool.sync()
        return output

    infer.memory = on_gpu, parts, order  # at which the kernel points
    return infer


def kt_parts(matrix, method):
    """Return the codes and the scales, as kt-kernel's loader for that method would."""
    if method == "BF16":
        return matrix, torch.empty(0)
    return matrix.codes, matrix.steps().bfloat16() if "FP4" in method else matrix.scales


class Result(NamedTuple):
    seconds: float  # the median
    ratio: float  # the median, over the rounds, of its time over the first contestant's


def race(contestants, rounds):
    """Time the functions in alternating rounds, and in fewer of them if one is very slow."""
    times = {name: [] for name in contestants}
    deadline = time.perf_counter() + MOST_SECONDS * len(contestants)
    for round_ in range(rounds):
        if time.perf_counter() > deadline:
            break
        for name in list(contestants)[:: 1 if round_ % 2 else -1]:
            time.sleep(SETTLING_SECONDS)
            started = time.perf_counter()
            contestants[name]()
            times[name].append(time.perf_counter() - started)
    first = torch.tensor(next(iter(times.values())))
    return {
        name: Result(
            statistics.median(seconds), statistics.median((torch.tensor(seconds) / first).tolist())
        )
        for name, seconds in times.items()
    }


def against_bf16(shape, format_names, rounds):
    keep_freed_memory()
    layers = {name: Layer(shape, name).train for name in dict.fromkeys(["bf16", *format_names])}
    for warm_up in layers.values():
        warm_up()
    return race(layers, rounds)


def against_kt(shape, format_name, method, rounds):
    keep_freed_memory()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # kt-kernel prints as it loads
    layer = Layer(shape, format_name)
    trains = method.endswith("_SFT")
    ours = layer.train if trains else layer.infer
    theirs = (kt_training if trains else kt_inference)(layer, method)
    expected = ours().float()
    difference = (theirs().float() - expected).norm() / expected.norm()
    ours, theirs = race({"ours": ours, "theirs": theirs}, rounds).values()
    return (
        f"{theirs.seconds * 1e3:6.0f} ms, {theirs.ratio:.2f} of our {ours.seconds * 1e3:.0f} ms "
        f"{'for both passes' if trains else 'forward'}; outputs differ by {difference:.1%}"
    )


def apart(work, *arguments):
    """Run it in a process of its own, since kt-kernel keeps one shape and one pool of threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "moe_train_kernels"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def compare_with_kt(shape, format_name, rounds):
    """Print how kt-kernel trains on that format or, if it cannot, how it runs forward."""
    if method := KT_TRAINING.get(format_name):
        try:
            print(f"  kt-kernel {method:12}{apart(against_kt, shape, format_name, method, rounds)}")
            return
        except RuntimeError as error:
            print(f"  kt-kernel {method:12} does not run: {str(error).splitlines()[0]}")
    if method := KT_INFERENCE.get(format_name):
        print(f"  kt-kernel {method:12}{apart(against_kt, shape, format_name, method, rounds)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option, names in ("--shapes", SHAPES), ("--formats", FORMATS):
        parser.add_argument(option, type=lambda text: text.split(","), default=list(names))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (set(arguments.shapes) <= SHAPES.keys() and set(arguments.formats) <= FORMATS.keys()):
        parser.error(f"the shapes are {', '.join(SHAPES)}, and the formats {', '.join(FORMATS)}")
    has_kt = find_spec("kt_kernel") is not None
    print(f"{torch.get_num_threads()} threads; kt-kernel is {'' if has_kt else 'not '}installed")
    for shape_name in arguments.shapes:
        shape = SHAPES[shape_name]
        results = apart(against_bf16, shape, arguments.formats, arguments.rounds)
        for format_name in arguments.formats:
            seconds, ratio = results[format_name]
            print(f"{shape_name:8}{format_name:16}{seconds * 1e3:6.0f} ms, {ratio:.2f} of bf16's")
            if has_kt:
                compare_with_kt(shape, format_name, arguments.rounds)


if __name__ == "__main__":
    main()
