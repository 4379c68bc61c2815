"""Write a run's model as a folder for transformers and the serving engines, or as ONNX."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.table import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=["hf", "onnx"], default="hf", help="default: hf")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: fp32"
    )
    parser.add_argument("--shard-gb", metavar="N", type=float, default=2, help="default: 2")
    parser.add_argument(
        "--mlflow", action="store_true", help="also log the model to its MLflow run"
    )


def run(format: str, **options: Any) -> None:
    done = moe_train.export(format=format, **options)
    loading = "in onnxruntime" if format == "onnx" else "in stock transformers"
    if done.needs_import:
        loading = f"after `import moe_train.auto`: no stock class has {done.needs_import}"
    rows = [
        ["wrote", str(done.dir)],
        ["loads as", f"{done.architecture}, {loading}"],
        ["checked", f"reloaded, its logits are within {done.difference:.1e} of the checkpoint's"],
        *([f"runs in {runtime}", verdict] for runtime, verdict in done.runtimes.items()),
    ]
    print_table(rows + ([["MLflow", done.mlflow_uri]] if done.mlflow_uri else []))
