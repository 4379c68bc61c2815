"""Logs the training metrics, and announces each stage."""

from collections.abc import Mapping
from typing import Any

import torch

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.diagnostics.metrics import expert_loads, step_metrics
from moe_train.diagnostics.percentiles import Percentiles
from moe_train.engines.distributed.host import peak_memory
from moe_train.engines.distributed.ranks import Ranks
from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import Likelihood
from moe_train.records import DTYPES, RoutingStats, StepResult
from moe_train.tracking.console import Console
from moe_train.tracking.loads import append_loads
from moe_train.training.callbacks.callback import Callback, Run
from moe_train_kernels.machine import multiplies_bf16, peak_flops

_NORM_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}


class Progress(Callback):
    def __init__(
        self,
        config: Config,
        console: Console,
        ranks: Ranks,
        objective: Objective,
        flops_per_token: Mapping[int, int],
    ) -> None:
        """`flops_per_token` has an entry for each stage's sequence length."""
        self._console = console
        self._objective = objective
        self._has_perplexity = isinstance(objective, Likelihood)
        self._flops_per_token = flops_per_token
        self._peak_flops = sum(ranks.on_each(lambda: _peak_flops(config, ranks.device)))
        self._tokens = 0
        self._seconds = 0.0
        self._tokens_at_last_log = 0
        self._seconds_at_last_log = 0.0
        self._skipped_steps = 0
        self._grad_norms = Percentiles()

    def before_step(self, run: Run) -> None:
        for stage in run.config.stages:
            if stage.step == run.step:
                run.print("stage", str(stage))

    def on_step(self, run: Run, result: StepResult) -> None:
        self._tokens += result.tokens
        self._seconds += run.seconds
        if result.applied:
            self._grad_norms.add(result.grad_norms["total"])
        else:
            self._skipped_steps += 1
        self._console.advance(run.step)
        if not run.is_logged():
            return
        metrics = self._metrics(run, result)
        self._note_log()
        run.log(metrics)
        self._console.step(run.step, metrics)
        if result.routing and run.rank == 0:
            _record_loads(run, result.routing)

    def state(self) -> dict[str, Any]:
        return {
            "tokens": self._tokens,
            "seconds": self._seconds,
            "skipped": self._skipped_steps,
            "grad_norms": self._grad_norms.buckets(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._tokens = state["tokens"]
        self._seconds = state["seconds"]
        self._skipped_steps = state["skipped"]
        self._grad_norms = Percentiles(state["grad_norms"])
        self._note_log()

    def summary(self, run: Run) -> dict[str, str]:
        metrics = run.metrics
        throughput = self._tokens / self._seconds
        rows = {
            "trained": (
                f"{self._tokens:,} tokens in {self._seconds:,.0f} s "
                f"({throughput:,.0f} tok/s), {self._skipped_steps} step(s) skipped"
            ),
            "gradient norm": "  ".join(
                f"{label} {self._grad_norms.at(percent):.3g}"
                for label, percent in _NORM_PERCENTILES.items()
            ),
        }
        if "train/reward" in metrics:
            rows["last samples' reward"] = f"{metrics['train/reward']:.4f}"
        elif "train/loss" in metrics:  # a run may stop before its first log
            rows["train loss"] = f"{metrics['train/loss']:.4f}"
        if "moe/entropy" in metrics:
            rows["routing"] = (
                f"entropy {metrics['moe/entropy']:.2f}, busiest expert "
                f"{metrics['moe/max_load']:.2f}x its even share, "
                f"{metrics['moe/dead_experts']} expert(s) idle in the last step"
            )
        return rows

    def _metrics(self, run: Run, result: StepResult) -> dict[str, float]:
        """Return the step's metrics, with the throughput since the last log."""
        tokens = self._tokens - self._tokens_at_last_log
        throughput = tokens / (self._seconds - self._seconds_at_last_log)
        flops_per_token = self._flops_per_token[self._objective.config.data.seq_len]
        metrics = step_metrics(result) | {
            "train/tokens": self._tokens,
            "train/tokens_per_sec": throughput,
            "train/mfu": throughput * flops_per_token / self._peak_flops,
            "train/skipped_steps": self._skipped_steps,
        }
        if not self._has_perplexity:
            del metrics["train/perplexity"]
        if run.config.objective.samples_batches:  # most of whose tokens are shared, or sampled too
            del metrics["train/mfu"]
        if run.device.type == "cuda":
            metrics["train/peak_memory_gb"] = peak_memory(run.device) / 1e9
        return metrics

    def _note_log(self) -> None:
        self._tokens_at_last_log = self._tokens
        self._seconds_at_last_log = self._seconds


def _record_loads(run: Run, stats: RoutingStats) -> None:
    group_sizes = {name: group.counts.shape[1] for name, group in stats.groups.items()}
    loads = expert_loads(stats).numpy()
    append_loads(RunFolder(run.dir).loads, run.step, list(stats.layers), group_sizes, loads)


def _peak_flops(config: Config, device: torch.device) -> float:
    """Return the most FLOPs a second that one rank can do in the run's precision."""
    if config.log.peak_tflops:
        return config.log.peak_tflops * 1e12
    dtypes = {DTYPES[config.train.precision]}
    has_instructions = config.train.precision == "bf16" and multiplies_bf16()
    if device.type == "cpu" and not has_instructions:  # it is then fastest on widened operands
        dtypes.add(torch.float32)
    return max(peak_flops(device, dtype) for dtype in dtypes)
