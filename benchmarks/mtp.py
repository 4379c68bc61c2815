"""How many of an MTP head's drafts transformers accepts, after pre-training and after fine-tunes.

python -m benchmarks.mtp

A small Qwen3.5-MoE is pre-trained on Python's library, and fine-tuned on its language reference.
"""

import contextlib
import io
import tempfile
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_train
from moe_train.data.readers.builtin import language_reference, library_code
from tests.support.mtp import accepted_share

QUIET = "log={mlflow: false, report: false, sample_tokens: 0}", "dynamics.enabled=false"
PRETRAINING = (
    "model={architecture: qwen3_5_moe, mtp: 1, hidden_size: 128, layers: 4, heads: 2}",
    "model={head_size: 64, moe: {experts: 8, top_k: 2, expert_size: 64}}",
    "data={train: 'builtin:code', vocab_size: 2048}",
)
FINE_TUNES = {
    "full, model.mtp=0": ("optim.lr=1e-3", "model.mtp=0"),
    "full": ("optim.lr=1e-3",),
    "LoRA, model.mtp=0": ("optim.lr=3e-3", "train.lora.rank=8", "model.mtp=0"),
    "LoRA": ("optim.lr=3e-3", "train.lora.rank=8"),
}
PROMPTS = 24


def measure(label: str, name: str, preset: str | None, overrides: list[str], texts: list[str]):
    """Train and export a model, and print its loss and the share of its drafts that is accepted."""
    with contextlib.redirect_stdout(io.StringIO()):
        run = moe_train.train(preset, *overrides, *QUIET, f"run.dir=runs/{name}")
    folder = moe_train.export(run.dir, name).dir
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer(text[:400]).input_ids[:32] for text in texts]
    torch.manual_seed(0)
    greedy, sampled = (accepted_share(model, prompts, 48, draws) for draws in (False, True))
    loss = run.metrics["val/loss"]
    print(f"{label:20} val/loss {loss:.3f}  greedy {greedy:.0%}  sampled {sampled:.0%}", flush=True)


def main() -> None:
    code, prose = (
        list(islice((text for text in texts if len(text) > 400), PROMPTS))
        for texts in (library_code(), language_reference())
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        measure("one step", "first", "tiny", [*PRETRAINING, "train.steps=1"], code)
        measure("pre-trained", "base", "tiny", [*PRETRAINING, "train.steps=500"], code)
        tuning = f"model.pretrained={Path('base').absolute()}", "data.train=builtin:reference"
        sizes = "data.seq_len=128", "train={steps: 120, batch_size: 16}"
        for number, (label, method) in enumerate(FINE_TUNES.items()):
            measure(label, f"tuned-{number}", None, [*tuning, *sizes, *method], prose)


if __name__ == "__main__":
    main()
