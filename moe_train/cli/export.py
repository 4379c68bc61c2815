"""Write a model for transformers and the serving engines, peft, llama.cpp or ONNX."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.settings import add_model
from moe_train.cli.table import print_table
from moe_train.exporting.formats import DTYPE_NAMES, FORMATS, QUANTIZED
from moe_train.exporting.result import Exported, Rounding

_LOADERS = {"hf": "transformers", "adapter": "peft", "gguf": "llama.cpp", "onnx": "onnxruntime"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=FORMATS, default="hf", help="default: hf")
    add_dtype(parser, may_quantize=True)
    parser.add_argument(
        "--allow-loss",
        action="store_true",
        help="with --dtype quantized: export even if under 90%% of the training's change survives",
    )
    parser.add_argument("--shard-gb", metavar="N", type=float, help="for --format hf; default: 2")
    parser.add_argument(
        "--mlflow", action="store_true", help="also log the model to its MLflow run"
    )
    parser.add_argument(
        "--push", metavar="OWNER/NAME", help="also upload it to this private repository on the hub"
    )
    parser.add_argument("--public", action="store_true", help="with --push: to a public one")
    parser.add_argument(
        "--llama-cpp", metavar="DIR", help="llama.cpp's source folder, for --format gguf"
    )


def add_dtype(parser: argparse.ArgumentParser, may_quantize: bool = False) -> None:
    choices = [*DTYPE_NAMES]
    about = "default: the original model's if that keeps 90%% of the training's change, else fp32"
    if may_quantize:
        choices.append(QUANTIZED)
        about += f"; {QUANTIZED}: a quantised pretrained model's own format"
    parser.add_argument("--dtype", choices=choices, help=about)


def run(format: str, **options: Any) -> None:
    exported = moe_train.export(format=format, **options)
    loading = f"in {_LOADERS[format]}" + (f", on {exported.base}" if exported.base else "")
    if exported.needs_import:
        reason = f"no class in transformers has {exported.needs_import}"
        loading = f"after `import moe_train.auto`: {reason}"
    when = "before conversion" if format == "gguf" else "reloaded"
    agreement = f"its logits are within {exported.difference:.1e} of the model's"
    if exported.rounding:
        agreement += ", with its weights rounded alike"
    if exported.unchecked_blocks:
        agreement += f", both without their last {exported.unchecked_blocks} block(s)"
    rows = [
        ["wrote", f"{exported.dir}, in {exported.dtype}"],
        ["loads as", f"{exported.architecture}, {loading}"],
        ["checked", f"{when}, {agreement}"],
    ]
    if exported.in_full:
        modules = exported.in_full
        rows.append(["in full", f"{len(modules)} module(s), such as {modules[0]}"])
    if exported.mtp_heads:
        rows.append(["MTP heads", _describe_heads(exported)])
    if exported.tokenization:
        rows.append(["tokens", exported.tokenization])
    rows += change_rows(exported.kept, exported.widened)
    if exported.noise is not None:
        rows.append(["noise", f"rounding adds {exported.noise:.1%} of that change's size"])
    if exported.rounding:
        rows += _rounding_rows(exported.rounding)
    rows += [[f"runs in {runtime}", verdict] for runtime, verdict in exported.runtimes.items()]
    if exported.mlflow_uri:
        rows.append(["MLflow", exported.mlflow_uri])
    if exported.hub_url:
        visibility = "public" if options["public"] else "private"
        rows.append(["pushed to", f"{exported.hub_url}, which is {visibility}"])
    print_table(rows)


def _describe_heads(exported: Exported) -> str:
    use = f"{exported.mtp_heads}, for generate(use_mtp=True)"
    if exported.mtp_pattern is None:
        return use
    return f"{use} once you set model._keys_to_ignore_on_load_unexpected = {[exported.mtp_pattern]}"


def change_rows(kept: float | None, widened: str | None) -> list[list[str]]:
    rows = []
    if widened:
        rows.append(["in fp32 since", f"{widened}; load it in fp32 too"])
    if kept is not None:
        rows.append(["training's change", f"{kept:.1%} survives"])
    return rows


def _rounding_rows(cost: Rounding) -> list[list[str]]:
    moved = f"moves the logits from fp32's by {cost.logit_error:.2g} (RMS)"
    rows = [["rounding", f"{moved}, against a spread of {cost.logit_spread:.2g}"]]
    if cost.lora_kept is not None:
        shares = f"{cost.lora_kept:.1%} survives, with an error of {cost.lora_error:.1%}"
        rows.append(["LoRA's change", f"{shares}; --dtype fp32 keeps all of it"])
    return rows
