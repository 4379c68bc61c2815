"""`moe_train.export`. It checks its arguments before it imports torch."""

import math
import os

from moe_train.errors import UserError, first_that_holds
from moe_train.extras import import_extra
from moe_train.files import check_empty, user_path
from moe_train.tools.export.llama_cpp import find_converter
from moe_train.tools.export.result import Exported

FORMATS = "hf", "adapter", "gguf", "onnx"


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "hf",
    dtype: str | None = None,
    shard_gb: float = 2.0,
    mlflow: bool = False,
    llama_cpp: str | os.PathLike[str] | None = None,
) -> Exported:
    """Write a run's model to a new or empty folder, as `moe-train export` does.

    Args:
        run: a run folder, or one of its checkpoints.
        format: `hf` for transformers, `adapter` for peft, `gguf` for llama.cpp, or `onnx`.
        dtype: `fp32`, `bf16` or `fp16`, for `hf` and `gguf`. By default each tensor's in the
            pretrained model, or else fp32.
        shard_gb: the size of a weights file, which is also about the memory that writing takes.
        mlflow: also log the model to the run in MLflow.
        llama_cpp: for `gguf`, llama.cpp's source folder. By default `MOE_TRAIN_LLAMA_CPP`.
    """
    folder = user_path(out).resolve()
    faults = {
        f"the format must be one of {', '.join(FORMATS)}, not {format}": format not in FORMATS,
        "the dtype must be fp32, bf16 or fp16, and the shard size above 0": (
            dtype not in (None, "fp32", "bf16", "fp16") or not 0 < shard_gb < math.inf
        ),
        f"an {format} export is in fp32; drop --dtype": (
            format in ("adapter", "onnx") and dtype not in (None, "fp32")
        ),
        "only an export in --format hf is logged to MLflow": mlflow and format != "hf",
        "--llama-cpp goes with --format gguf": llama_cpp and format != "gguf",
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)
    check_empty(folder)
    converter = find_converter(llama_cpp) if format == "gguf" else None
    from moe_train.checkpoint.catalog import open_trained
    from moe_train.tools.export.folder import export_folder
    from moe_train.tools.export.gguf_file import export_gguf

    checkpoint = open_trained(run)
    done: Exported
    if converter:
        done = export_gguf(checkpoint, folder, dtype, converter)
    elif format == "adapter":
        from moe_train.models.finetune.lora import import_peft

        import_peft()
        from moe_train.tools.export import adapter

        done = adapter.export_adapter(checkpoint, folder)
    elif format == "onnx":
        onnx_file = import_extra("moe_train.tools.export.onnx_file", "onnx")
        done = onnx_file.export_onnx(checkpoint, folder)
    else:
        done = export_folder(checkpoint, folder, dtype, round(shard_gb * 1e9), mlflow)
    return done
