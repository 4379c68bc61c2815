"""Peak resident memory while a LoRA run loads a pretrained model, plain or quantised.

python benchmarks/loading.py [bf16|fp8|int4|mxfp4 ...]

The models have the layers of Qwen3-30B-A3B and gpt-oss-20b, but only a few, with random weights.
They take 10 GB in the temporary folder.
"""

import contextlib
import io
import multiprocessing
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

MODELS = {
    "qwen3_moe": {"num_hidden_layers": 3, "head_dim": 128},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 32},
}
SOURCES = {"bf16": "qwen3_moe", "fp8": "qwen3_moe", "int4": "qwen3_moe", "mxfp4": "gpt_oss"}
JOB = (
    "train.lora.rank=8",
    "data={train: builtin, seq_len: 128}",
    "log={mlflow: false, report: false}",
)


def write_plain(family, folder):
    import torch
    import transformers

    from moe_train.data.tokenizer import named_tokenizer

    config = transformers.AutoConfig.for_model(family, **MODELS[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().uniform_(-0.03, 0.03)
    model.save_pretrained(folder, max_shard_size="1GB")
    named_tokenizer("bytes").save_pretrained(folder)


def write_quantized(form, plain, folder):
    from tests.support import quantized

    options = {"block": (128, 128)} if form == "fp8" else {}
    getattr(quantized, f"as_{form}")(plain, folder, **options)


class Loaded(BaseException):
    """Ends a run as soon as its model has its weights."""


def load(folder, quantize):
    """The model's bytes, the process's peak, and the seconds since the run began."""
    import torch

    import moe_train
    from moe_train.engines.distributed.host import peak_memory

    def stop(_plan, engine, **_):
        size = sum(parameter.nbytes for parameter in engine.model.parameters())
        raise Loaded(size, peak_memory(torch.device("cpu")), time.perf_counter() - began)

    with (
        tempfile.TemporaryDirectory() as run,
        contextlib.redirect_stdout(io.StringIO()),
        patch("moe_train.training.build.Trainer", stop),
    ):
        own = f"model.pretrained={folder}", f"model.quantize={quantize}", f"run.dir={run}/run"
        began = time.perf_counter()
        try:
            moe_train.train(None, *JOB, *own)
        except Loaded as loaded:
            return loaded.args


def apart(function, *arguments):
    """In a new process, whose peak is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(form, root):
    folder = plain = root / SOURCES[form]
    if not plain.exists():
        apart(write_plain, SOURCES[form], plain)
    if form != "bf16":
        apart(write_quantized, form, plain, folder := root / form)
    files = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    for quantize in ("null", "nf4"):
        size, peak, seconds = apart(load, folder, quantize)
        sizes = "".join(f"{n / 1e9:8.2f}" for n in (files, size, peak, peak - size))
        print(f"{form:<8}{quantize:<10}{sizes}{seconds:9.0f}", flush=True)
    if folder != plain:
        shutil.rmtree(folder)


if __name__ == "__main__":
    print("source  quantize     files   model    peak  excess  seconds")
    with tempfile.TemporaryDirectory() as root:
        for form in sys.argv[1:] or SOURCES:
            measure(form, Path(root))
