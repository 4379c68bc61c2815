"""Logs the training metrics."""

from collections.abc import Callable
from typing import Any

import torch

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.diagnostics.metrics import expert_loads, step_metrics
from moe_train.diagnostics.percentiles import Percentiles
from moe_train.engines.distributed.host import peak_memory
from moe_train.engines.distributed.ranks import Ranks
from moe_train.records import DTYPES, StepResult
from moe_train.tracking.console import Console
from moe_train.tracking.loads import append_loads
from moe_train.training.callbacks.callback import Callback, Run
from moe_train_kernels.machine import peak_flops


class Progress(Callback):
    def __init__(
        self,
        console: Console,
        device: torch.device,
        peak: Callable[[], float],
        has_perplexity: bool,
    ) -> None:
        """`peak` gives this step's, in tokens per second."""
        self._device = device
        self._console, self._peak, self._has_perplexity = console, peak, has_perplexity
        self._tokens, self._seconds, self._skipped = 0, 0.0, 0
        self._at_last_log = 0, 0.0
        self._norms = Percentiles()

    def on_step(self, run: Run, result: StepResult) -> None:
        self._tokens += result.tokens
        self._seconds += run.seconds
        if result.applied:
            self._norms.add(result.grad_norms["total"])
        else:
            self._skipped += 1
        self._console.advance(run.step)
        if run.is_logged():
            tokens_then, seconds_then = self._at_last_log
            self._at_last_log = self._tokens, self._seconds
            speed = (self._tokens - tokens_then) / (self._seconds - seconds_then)
            metrics = step_metrics(result) | {
                "train/tokens": self._tokens,
                "train/tokens_per_sec": speed,
                "train/mfu": speed / self._peak(),
                "train/skipped_steps": self._skipped,
            }
            if not self._has_perplexity:
                del metrics["train/perplexity"]
            if self._device.type == "cuda":
                metrics["train/peak_memory_gb"] = peak_memory(self._device) / 1e9
            run.log(metrics)
            self._console.step(run.step, metrics)
            if (stats := result.routing) and run.rank == 0:
                groups = {name: group.counts.shape[1] for name, group in stats.groups.items()}
                loads = expert_loads(stats).numpy()
                append_loads(RunFolder(run.dir).loads, run.step, list(stats.layers), groups, loads)

    def state(self) -> dict[str, Any]:
        return {
            "tokens": self._tokens,
            "seconds": self._seconds,
            "skipped": self._skipped,
            "grad_norms": self._norms.buckets(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._tokens, self._seconds = self._at_last_log = state["tokens"], state["seconds"]
        self._skipped, self._norms = state["skipped"], Percentiles(state["grad_norms"])

    def summary(self, run: Run) -> dict[str, str]:
        latest = run.metrics
        percentiles = {"median": 50, "p90": 90, "p99": 99, "max": 100}
        norms = (f"{label} {self._norms.at(percent):.3g}" for label, percent in percentiles.items())
        rows = {
            "trained": f"{self._tokens:,} tokens in {self._seconds:,.0f} s "
            f"({self._tokens / self._seconds:,.0f} tok/s), {self._skipped} step(s) skipped",
            "gradient norm": "  ".join(norms),
        }
        if "train/loss" in latest:  # not if the run stopped early, before its first log
            rows["train loss"] = f"{latest['train/loss']:.4f}"
        if "moe/entropy" in latest:
            rows["routing"] = (
                f"entropy {latest['moe/entropy']:.2f}, busiest expert "
                f"{latest['moe/max_load']:.2f}x its even share, "
                f"{latest['moe/dead_experts']} expert(s) idle in the last step"
            )
        return rows


def peak_flops_of(config: Config, ranks: Ranks) -> float:
    """Of all ranks together."""
    given, dtype = config.log.peak_tflops, DTYPES[config.train.precision]
    peaks = ranks.on_each(lambda: given * 1e12 if given else _peak(ranks.device, dtype))
    return sum(peaks)


def _peak(device: torch.device, dtype: torch.dtype) -> float:
    """A CPU without 16-bit instructions is at its fastest when it widens its operands to fp32."""
    dtypes = {dtype, torch.float32} if device.type == "cpu" else {dtype}
    return max(peak_flops(device, own) for own in dtypes)
