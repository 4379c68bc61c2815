"""What `bench commands` times: each command, its Python function, and its peer.

In the templates, `{n}` is the input's size, and any other field is an attribute of `Inputs`.
"""

from typing import NamedTuple

from moe_train.tools.bench.peer_scripts import PROMPT, TRAIN_BATCH, TRAIN_LENGTH


class Case(NamedTuple):
    command: str  # the arguments of `moe-train`
    python: str  # a statement, after `import moe_train`
    peer: str | None = None  # the arguments of peer_scripts.py
    size: int = 1  # of the small input
    unit: str | None = None  # of that size. Without one, the command has no input to grow
    is_tiny_only: bool = False


def _with_settings(name: str, function: str, settings: str, **fields: object) -> Case:
    """Return the case of a command whose arguments are all `key=value`."""
    arguments = ", ".join(map(repr, settings.split()))
    case = Case(f"{name} {settings}", f"moe_train.{function}(None, {arguments})")
    return case._replace(**fields)  # type: ignore[arg-type]


_BATCHES = (
    "data.train={train_text} data.val={val_text} train.steps={n} "
    f"data.seq_len={TRAIN_LENGTH} train.batch_size={TRAIN_BATCH}"
)
FINE_TUNING = "model.pretrained={model} train.lora.rank=8 " + _BATCHES
_LENGTH = "--min-new-tokens {n} --max-new-tokens {n}"
_LENGTH_IN_PYTHON = "min_new_tokens={n}, max_new_tokens={n}"

CASES = {
    "pretrain": _with_settings(
        "train",
        "train",
        "model.architecture={model} data.tokenizer={model} " + _BATCHES,
        peer="pretrain {model} {train_text} {val_text} {n}",
        size=30,
        unit="steps",
        is_tiny_only=True,
    ),
    "finetune": _with_settings(
        "train",
        "train",
        FINE_TUNING,
        peer="finetune {model} {train_text} {val_text} {n}",
        unit="steps",
    ),
    "plan": Case("plan {model}", "moe_train.plan('{model}')"),
    "data": _with_settings(
        "data",
        "describe_data",
        "model.pretrained={model} data.train={text}",
        size=100_000,
        unit="tokens",
    ),
    "verify": Case(
        "verify tiny --steps {n} --layouts ddp",
        "moe_train.verify('tiny', steps={n}, layouts=['ddp'])",
        unit="steps",
        is_tiny_only=True,
    ),
    "sweep": Case(
        "sweep tiny data.train={train_text} train.steps=2 --vary optim.lr=1e-3 --seeds {n}",
        "moe_train.sweep('tiny', 'data.train={train_text}', 'train.steps=2', "
        "vary={{'optim.lr': '1e-3'}}, seeds={n})",
        size=2,
        unit="runs",
        is_tiny_only=True,
    ),
    "eval": Case(
        "eval {model} --data {text}",
        "moe_train.evaluate('{model}', '{text}')",
        "evaluate {model} {text}",
        size=1_000,
        unit="tokens",
    ),
    "generate": Case(
        f"generate {{model}} --prompt '{PROMPT}' {_LENGTH}",
        f"moe_train.generate('{{model}}', '{PROMPT}', {_LENGTH_IN_PYTHON})",
        "generate {model} {n}",
        size=64,
        unit="tokens",
    ),
    "chat": Case(
        f"chat {{model}} {_LENGTH}",
        f"with moe_train.chat('{{model}}', {_LENGTH_IN_PYTHON}) as chat: chat.ask('{PROMPT}')",
        "generate {model} {n} chat",
        size=64,
        unit="tokens",
    ),
    "predict": Case(
        "predict {events_run} --data {events} --out out.csv",
        "moe_train.predict('{events_run}', '{events}', 'out.csv')",
        size=10_000,
        unit="events",
        is_tiny_only=True,
    ),
    "export": Case(
        "export {run} out", "moe_train.export('{run}', 'out')", "merge {model} {adapter}"
    ),
    "adapter": Case(
        "export {run} out --format adapter", "moe_train.export('{run}', 'out', format='adapter')"
    ),
    "average": Case(
        "average {run} {run} --out out", "moe_train.average('{run}', '{run}', out='out')"
    ),
    "inspect": Case(
        "inspect {model} --data {text} --tokens {n}",
        "moe_train.inspect('{model}', '{text}', tokens={n})",
        size=1_000,
        unit="tokens",
    ),
    "prune": Case(
        "prune {model} out --data {text} --tokens {n}",
        "moe_train.prune('{model}', 'out', '{text}', tokens={n})",
        size=2_000,
        unit="tokens",
    ),
    "analyze": Case("analyze {saved_run}", "moe_train.analyze('{saved_run}')", unit="checkpoints"),
    "report": Case(
        "report {saved_run} --out out.html",
        "moe_train.report('{saved_run}', out='out.html')",
        unit="checkpoints",
    ),
    "runs": Case("runs {runs}", "moe_train.runs('{runs}')", size=3, unit="runs", is_tiny_only=True),
    "doctor": Case("doctor", "list(moe_train.doctor())", is_tiny_only=True),
}
