"""What a run prints: a progress bar on a terminal, and plain lines elsewhere."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich import progress
from rich.console import Console as RichConsole
from rich.console import Group
from rich.live import Live
from rich.text import Text

from moe_train.config.routing import PASSES
from moe_train.progress import drawing_on
from moe_train.tracking.notices import printable

# The name, label and format of each metric on a `[step]` line.
_SHOWN_METRICS = (
    ("train/reward", "reward", ".3f"),
    ("train/loss", "loss", ".4f"),
    ("rl/length", "length", ",.1f"),
    ("rl/entropy", "token entropy", ".3f"),
    ("rl/no_signal", "no signal", ".0%"),
    ("rl/clipped", "ratios clipped", ".1%"),
    ("rl/kl", "kl", ".2g"),
    ("rl/mismatch_kl", "mismatch", ".1e"),
    ("rl/route_mismatch", "other routes", ".1%"),
    ("train/perplexity", "ppl", ".5g"),
    ("train/accuracy", "accuracy", ".1%"),
    ("train/copy_accuracy", "copying", ".1%"),
    ("train/lm_loss", "next-token loss", ".4f"),
    ("train/reward_margin", "margin", ".3f"),
    ("train/reward_accuracy", "accuracy", ".1%"),
    ("train/tokens_per_sec", "tok/s", ",.0f"),
    ("train/mfu", "mfu", ".0%"),
    ("train/lr", "lr", ".2e"),
    ("moe/entropy", "entropy", ".2f"),
    ("moe/max_load", "busiest", ".2f"),
    ("moe/experts_per_token", "k", ".2f"),
    ("paths/cost", "cost", ".2f"),
    *((f"paths/share_{name}", name, ".0%") for name in PASSES),
    ("paths/complexity", "complexity", ".2f"),
    ("paths/confidence", "confidence", ".2f"),
    ("topology/mean_gate", "gate", ".3f"),
    ("topology/temperature", "tau", ".2f"),
    ("grad/total", "grad", ".3g"),
    ("grad_clipped/total", "clipped", ".3g"),
    ("grad/router", "router", ".2g"),
    ("grad/experts", "experts", ".2g"),
)


def step_figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        f"{label} {metrics[name]:{spec}}" for name, label, spec in _SHOWN_METRICS if name in metrics
    )


class Console:
    """A run's standard output. On all ranks but the first it is quiet."""

    def __init__(self, quiet: bool = False) -> None:
        self._rich = RichConsole(quiet=quiet, soft_wrap=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._rich,
        )
        self._metrics_line = Text(no_wrap=False, overflow="fold")
        self._steps = 0

    def line(self, tag: str, text: str) -> None:
        style = "yellow" if "WARNING" in text else ""
        self._rich.print(Text.assemble((f"[{tag}] ", "cyan"), (printable(text), style)))

    def table(self, title: str, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows))
        self.text(title, "\n".join(f"  {name:<{width}}  {value}" for name, value in rows.items()))

    def text(self, title: str, body: str) -> None:
        self._rich.print(Text.assemble("\n", (title, "bold"), "\n", printable(body), "\n"))

    @contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        self._steps = steps
        self._task = self._bar.add_task("", completed=done, total=steps)
        if self._rich.is_interactive and not self._rich.quiet:
            shown = Group(self._bar, self._metrics_line)
            with drawing_on(self._rich), Live(shown, console=self._rich, refresh_per_second=2):
                yield
        else:
            yield

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        figures = step_figures(metrics)
        if self._rich.is_interactive:
            self._metrics_line.plain = figures
        else:
            self.line("step", f"{step}/{self._steps}  {figures}")
