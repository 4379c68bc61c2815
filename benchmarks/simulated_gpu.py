"""Kernel launches, host waits and memory on the tests' simulated GPU, which gives no timing.

python benchmarks/simulated_gpu.py [launches|memory|tuning]
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import moe_train
from moe_train.models.builder import backbone_config
from moe_train.tools.bench.contestants import transformers_model
from tests.support.cuda.ledger import recording
from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, measured_and_planned, recorded_run
from tests.support.scaled_models import scaled, short_data

QUIET = (
    "train.steps=4",
    "log={every: 1, diag_steps: 0, sample_tokens: 0, mlflow: false, report: false, peak_tflops: 1}",
    "dynamics.enabled=false",
)
LITTLE_VALIDATION = "data.val_fraction=0.001"
DEEP = (
    LITTLE_VALIDATION,
    "model={hidden_size: 32, layers: 16, heads: 2, moe: {experts: 64, top_k: 8, expert_size: 16}}",
    "data={vocab_size: 300, seq_len: 32}",
    "train.batch_size=2",
)
WIDE = (
    LITTLE_VALIDATION,
    "model={hidden_size: 256, layers: 4, heads: 4, moe: {experts: 16, top_k: 4, expert_size: 128}}",
    "data={vocab_size: 300, seq_len: 128}",
    "train={batch_size: 32, micro_batch_size: 8, expert_kernel: triton}",
)
LORA = "train.lora.rank=2"
JOBS = {
    "full": [],
    "lora": [LORA],
    "qlora": [LORA, "model.quantize=nf4"],
    "offload": [LORA, "model.offload=cpu"],
    "checkpointing": ["train.lora.rank=8", "train.activation_checkpointing=true"],
    "attention": [LORA, "train.lora.targets=attention"],
}
TUNED = [  # the family, its published format, the job, the length, the back end and the layout
    *(("qwen3_moe", None, job, 16, "grouped", "ddp") for job in ("full", "lora", "qlora")),
    ("qwen3_moe", None, "lora", 16, "triton", "fsdp"),
    ("qwen3_moe", None, "lora", 16, "triton", "zero2+ep2"),
    ("qwen3_moe", None, "qlora", 16, "triton", "single"),
    ("qwen3_moe", None, "offload", 16, "triton", "single"),
    ("qwen3_moe", "fp8", "lora", 64, "triton", "single"),
    ("qwen3_moe", "fp8", "offload", 64, "triton", "single"),
    ("gpt_oss", "mxfp4", "lora", 16, "grouped", "single"),
    ("gpt_oss", "mxfp4", "checkpointing", 256, "triton", "single"),
    ("glm4_moe", "int4", "lora", 128, "triton", "single"),
    ("glm4_moe", "int4", "offload", 16, "triton", "single"),
    ("olmoe", None, "qlora", 32, "triton", "single"),
    ("olmoe", None, "attention", 128, "triton", "single"),
]


def stock_step():
    """transformers' Qwen3-MoE with bf16 weights, its auxiliary loss, clipping and fused AdamW."""
    config = moe_train.load_config(None, *DEEP, "train.precision=bf16")
    model = transformers_model(config, backbone_config(config, 300), torch.device("cuda"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        with recording() as ledger:
            ids = torch.randint(300, (2, 32)).to("cuda", non_blocking=True)
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
    return ledger


def launches():
    def ours(layout, ranks):
        """On `grouped`. Triton launches less, but its interpreter is too slow for this model."""
        overrides = *QUIET, *DEEP, GROUPED
        return on_gpus(ranks, recorded_run, layout, None, *overrides, timeout=3600)[0].step

    ledgers = {
        "transformers": on_gpu(stock_step),
        "moe-train": ours("single", 1),
        **{f"moe-train, {name}": ours(name, 2) for name in ("ddp", "fsdp", "zero2")},
    }
    print(f"{'one step':<22}{'launches':>10}{'waits':>8}{'in a pass':>11}")
    for name, (launched, waits, _) in ledgers.items():
        inside = sum(wait.in_pass for wait in waits.elements())
        print(f"{name:<22}{launched.total():>10,}{waits.total():>8}{inside:>11}")


def memory():
    print(f"{'MB':<44}{'peak':>8}{'plan':>8}{'ratio':>8}")
    cases = [(name, "train.precision=bf16") for name in ("ddp", "fsdp", "zero1", "zero2", "zero3")]
    changes = "train.precision=fp32", "train.activation_checkpointing=true", "model.moe.experts=0"
    for layout, change in [*cases, *(("ddp", change) for change in changes)]:
        peak, plan = on_gpus(2, measured_and_planned, layout, *QUIET, *WIDE, change)[0]
        print(
            f"{f'{layout}, {change}':<44}{peak / 1e6:>8.0f}{plan / 1e6:>8.0f}{plan / peak:>8.2f}",
            flush=True,
        )


def tuning():
    """Of pretrained models, in bf16 and in published formats."""
    data = short_data(Path.cwd())
    print(f"{'MB':<56}{'peak':>8}{'plan':>8}{'ratio':>8}")
    for family, form, job, length, backend, layout in TUNED:
        overrides = *QUIET, *data, f"model.pretrained={scaled(family, form)}", *JOBS[job]
        overrides += f"data.seq_len={length}", f"train.expert_kernel={backend}"
        ranks = 1 if layout == "single" else 2
        peak, plan = on_gpus(ranks, measured_and_planned, layout, *overrides)[0]
        label = f"{family}, {form or 'bf16'}, {job}, {length}, {backend}, {layout}"
        print(f"{label:<56}{peak / 1e6:>8.1f}{plan / 1e6:>8.1f}{plan / peak:>8.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["MOE_TRAIN_CACHE"] = folder
        for part in sys.argv[1:] or ["launches", "memory", "tuning"]:
            {"launches": launches, "memory": memory, "tuning": tuning}[part]()
