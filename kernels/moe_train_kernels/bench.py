"""Times one layer's forward and backward against transformers' experts, Liger's and SonicMoE's.

    python -m moe_train_kernels.bench [--shapes fine,finer] [--rounds 9]

It needs only torch and transformers, and times the other two on a GPU where they are installed.
`moe-train bench layer` adds DeepSpeed's layer.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_train_kernels import other_kernels
from moe_train_kernels.integration import register
from moe_train_kernels.machine import keep_freed_memory, peak_flops, seconds
from moe_train_kernels.selection import check_backends, choose_backend, load_backend


class Shape(NamedTuple):
    tokens: int
    width: int
    inner: int
    experts: int
    top_k: int


SHAPES = {
    "coarse": Shape(2048, 256, 512, 8, 2),
    "fine": Shape(2048, 256, 128, 32, 4),
    "finer": Shape(4096, 512, 128, 64, 8),
    "gpu": Shape(32768, 2048, 768, 128, 8),
}


class Timing(NamedTuple):
    case: str
    contestant: str
    seconds: float  # the median
    spread: float  # the interquartile range, over the median
    ratio: float  # the median, over the rounds, of its time over ours
    memory: int  # bytes: saved for backward by a layer, or a whole process's peak
    share_of_peak: float

    def __str__(self) -> str:
        return (
            f"{self.case:<28}{self.contestant:<34}{self.seconds * 1e3:>8.1f}{self.spread:>8.0%}"
            f"{self.ratio:>8.2f}{self.memory / 2**20:>8.0f}{self.share_of_peak:>8.0%}"
        )


HEADER = (
    f"{'case':<28}{'contestant':<34}{'ms':>8}{'spread':>8}{'x ours':>8}{'MiB':>8}{'of peak':>8}"
)

# Builds a whole MoE layer, with a router of its own, that maps [T, d] to [T, d].
Peer = Callable[[Shape], nn.Module]


def summarise(
    case: str, times: Mapping[str, list[float]], memory: Mapping[str, int], at_peak: float
) -> Iterator[Timing]:
    """The first contestant is ours. `at_peak` is the time that the FLOPs alone would take."""
    ours = next(iter(times.values()))
    for name, own in times.items():
        low, middle, high = statistics.quantiles(own, method="inclusive")
        ratio = statistics.median(t / mine for t, mine in zip(own, ours, strict=True))
        yield Timing(
            case, name, middle, (high - low) / middle, ratio, memory[name], at_peak / middle
        )


def bench_device() -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device()), torch.bfloat16
    return torch.device("cpu"), torch.float32


def bench_layers(
    names: Sequence[str] | None, rounds: int, peers: Mapping[str, Peer]
) -> Iterator[Timing]:
    """On a CPU it then turns the allocator setting on, for the rest of the process, and repeats."""
    on_cpu = bench_device()[0].type == "cpu"
    names = names or (["coarse", "fine", "finer"] if on_cpu else ["gpu"])
    for name in names:
        yield from _bench_layer(name, SHAPES[name], False, rounds, peers)
        yield from _bench_layer(f"{name}, crowded", SHAPES[name], True, rounds, {})
    if on_cpu and keep_freed_memory():
        for name in names:
            yield from _bench_layer(f"{name}, allocator", SHAPES[name], False, rounds, {})
            yield from _bench_layer(f"{name}, crowded, allocator", SHAPES[name], True, rounds, {})


def _bench_layer(
    case: str, shape: Shape, crowded: bool, rounds: int, peers: Mapping[str, Peer]
) -> Iterator[Timing]:
    device, dtype = bench_device()
    torch.manual_seed(0)
    hidden, upstream = torch.randn(2, shape.tokens, shape.width, device=device, dtype=dtype)
    weights = torch.rand(shape.tokens, shape.top_k, device=device, dtype=dtype)
    routed = hidden.requires_grad_(), _indices(shape, crowded).to(device), weights.requires_grad_()
    sizes = shape.experts, shape.width, shape.inner
    backend = choose_backend(device, dtype, sizes, shape.tokens, shape.top_k)
    names = {f"moe-train ({backend})": "moe_train", "grouped_mm": "grouped_mm", "eager": "eager"}
    layers: dict[str, tuple[nn.Module, tuple[Tensor, ...]]]
    layers = {name: (_stock_experts(shape, kind), routed) for name, kind in names.items()}
    for name, fault in check_backends(device, dtype, sizes).items():
        if name in other_kernels.PROJECTS and not fault:
            op = load_backend(name, device, dtype).own_op
            layers[other_kernels.PROJECTS[name].package] = _OtherExperts(shape, op), routed
    layers |= {name: (build(shape), routed[:1]) for name, build in peers.items()}

    def run(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        wanted = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
        torch.autograd.grad(layer(*inputs), wanted, upstream)

    memory = {
        name: saved_bytes(layer.to(device, dtype), partial(layer, *(x.clone() for x in inputs)))
        for name, (layer, inputs) in layers.items()
    }
    times: dict[str, list[float]] = {name: [] for name in layers}
    for round_ in range(rounds + 1):
        for name in list(layers)[:: 1 if round_ % 2 else -1]:
            times[name].append(seconds(partial(run, *layers[name]), device))
    flops = 18 * shape.tokens * shape.top_k * shape.width * shape.inner
    warm = {name: own[1:] for name, own in times.items()}
    yield from summarise(case, warm, memory, flops / peak_flops(device, dtype))


def _indices(shape: Shape, crowded: bool) -> Tensor:
    """If crowded, expert 0 takes a quarter of the slots; at K = 8 each token names it twice."""
    scores = torch.rand(shape.tokens, shape.experts)
    if not crowded:
        return scores.topk(shape.top_k).indices
    indices = scores[:, 1:].topk(shape.top_k).indices + 1
    indices.view(-1)[::4] = 0
    return indices


def _stock_experts(shape: Shape, implementation: str) -> nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    register()
    config = Qwen3MoeConfig(
        hidden_size=shape.width,
        moe_intermediate_size=shape.inner,
        num_experts=shape.experts,
        experts_implementation=implementation,
    )
    experts: nn.Module = Qwen3MoeExperts(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.02)
    return experts


class _OtherExperts(nn.Module):
    """The same weights under another project's op, with nothing of ours around it."""

    def __init__(self, shape: Shape, op: Callable[..., Tensor]) -> None:
        super().__init__()
        self.experts = _stock_experts(shape, "eager")
        self.op = op

    def forward(self, *routed: Tensor) -> Tensor:
        return self.op(*routed, self.experts.gate_up_proj, self.experts.down_proj)


def saved_bytes(layer: nn.Module, forward: Callable[[], object]) -> int:
    """What the layer keeps for backward, its input included and its weights not."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    return sum(t.untyped_storage().nbytes() for at, t in saved.items() if at not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the expert op against transformers' own.")
    parser.add_argument("--shapes", type=lambda text: text.split(","), help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.rounds < 2 or not set(arguments.shapes or ()) <= SHAPES.keys():
        parser.error(f"--rounds must be at least 2, and --shapes among {', '.join(SHAPES)}")
    print(HEADER)
    for timing in bench_layers(arguments.shapes, arguments.rounds, {}):
        print(timing, flush=True)


if __name__ == "__main__":
    main()
