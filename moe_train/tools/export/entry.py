"""`moe_train.export`. It checks its arguments before it imports torch."""

import math
import os
from typing import TYPE_CHECKING

from moe_train.errors import UserError
from moe_train.files import user_path

if TYPE_CHECKING:
    from moe_train.tools.export.folder import Exported


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "hf",
    dtype: str = "fp32",
    shard_gb: float = 2.0,
    mlflow: bool = False,
) -> "Exported":
    """Write a run's model to a new or empty folder, as `moe-train export` does.

    Args:
        run: a run folder, or one of its checkpoints.
        format: `hf` for transformers, or `onnx`.
        dtype: `fp32`, `bf16` or `fp16`.
        shard_gb: the size of a weights file, which is also about the memory that writing takes.
        mlflow: also log the model to the run in MLflow.
    """
    folder = user_path(out).resolve()
    if format not in ("hf", "onnx"):
        raise UserError(f"the format must be hf or onnx, not {format}")
    if format == "onnx" and (dtype != "fp32" or mlflow):
        raise UserError("an ONNX export is in fp32, and is not logged to MLflow")
    if dtype not in ("fp32", "bf16", "fp16") or not 0 < shard_gb < math.inf:
        raise UserError("the dtype must be fp32, bf16 or fp16, and the shard size above 0")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder; choose another, or remove it")
    from moe_train.tools.export.folder import export_folder, export_onnx

    if format == "onnx":
        return export_onnx(run, folder)
    return export_folder(run, folder, dtype, round(shard_gb * 1e9), mlflow)
