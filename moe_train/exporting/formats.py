"""`moe_train.export`. It checks its arguments before it imports torch."""

import math

from moe_train.arguments import PathName, type_checked
from moe_train.errors import UserError, first_that_holds
from moe_train.exporting.draft import prepare_output
from moe_train.exporting.llama_cpp import find_converter
from moe_train.exporting.result import Exported
from moe_train.extras import import_extra
from moe_train.files import user_path
from moe_train.startup import importing

FORMATS = "hf", "adapter", "gguf", "onnx"
DTYPE_NAMES = "fp32", "bf16", "fp16", "original"
QUANTIZED = "quantized"  # in the place of a dtype: the pretrained model's own format
_SHARD_GB = 2.0


@type_checked
def export(
    run: PathName,
    out: PathName,
    *,
    format: str = "hf",
    dtype: str | None = None,
    shard_gb: float | None = None,
    mlflow: bool = False,
    llama_cpp: PathName | None = None,
    revision: str | None = None,
    allow_loss: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Exported:
    """Write a model to a new or empty folder, as `moe-train export` does.

    Args:
        run: a run or one of its checkpoints. For `hf` and `gguf` it may also be a transformers or
            peft folder, or a hub id at `revision`.
        format: `hf` for transformers, `adapter` for peft, `gguf` for llama.cpp, or `onnx`.
        dtype: for `hf` and `gguf`: `fp32`, `bf16`, `fp16`, or `original` for each tensor's in the
            pretrained model. By default `original` if that keeps 90% of the training's change,
            and otherwise fp32. For `hf` also `quantized`: the files of a quantised pretrained
            model, in their own format, with the changed weights encoded again.
        shard_gb: for `hf`, the size of a weights file, which is also about the memory that
            writing takes. By default 2.
        mlflow: also log the model to the run in MLflow.
        llama_cpp: for `gguf`, llama.cpp's source folder. By default `MOE_TRAIN_LLAMA_CPP`.
        allow_loss: keep a `quantized` export in which under 90% of the training's change survives,
            or which adds more noise than that change's size.
        push: also upload it to this repository on the hub, `OWNER/NAME` or `NAME`, which must be
            new or private.
        public: push to a public repository instead.
    """
    dtypes = *DTYPE_NAMES, QUANTIZED
    faults = {
        f"the format must be one of {', '.join(FORMATS)}, not {format}": format not in FORMATS,
        f"the dtype must be one of {', '.join(dtypes)}": dtype not in (None, *dtypes),
        "the shard size must be above 0": shard_gb is not None and not 0 < shard_gb < math.inf,
        "only --format hf is written in shards; drop --shard-gb": shard_gb and format != "hf",
        f"an {format} export is in fp32; drop --dtype": (
            format in ("adapter", "onnx") and dtype not in (None, "fp32")
        ),
        "--dtype quantized is for --format hf; quantise a GGUF file with llama-quantize": (
            dtype == QUANTIZED and format == "gguf"
        ),
        "--dtype quantized keeps the pretrained model's files; drop --shard-gb": (
            dtype == QUANTIZED and shard_gb
        ),
        "--allow-loss goes with --dtype quantized": allow_loss and dtype != QUANTIZED,
        "only an export in --format hf is logged to MLflow": mlflow and format != "hf",
        "--llama-cpp goes with --format gguf": llama_cpp and format != "gguf",
        "--public goes with --push": public and push is None,
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)
    folder = user_path(out).resolve()
    prepare_output(folder)
    converter = find_converter(llama_cpp) if format == "gguf" else None
    repository = None
    if push is not None:
        from moe_train.exporting.hub import HubRepo

        repository = HubRepo(push, format, public)

    with importing():
        from moe_train.exporting.folder import export_folder
        from moe_train.exporting.gguf_file import export_gguf
        from moe_train.loading.opening import open_source
        from moe_train.loading.run_source import RunSource
        from moe_train.models.finetune.lora import import_peft

    source = open_source(run, revision, newest_only=True)
    if repository:
        repository.create()
    if converter:
        exported = export_gguf(source, folder, dtype, converter)
    elif format == "hf":
        shard_bytes = round((shard_gb or _SHARD_GB) * 1e9)
        exported = export_folder(source, folder, dtype, shard_bytes, mlflow, allow_loss)
    elif not isinstance(source, RunSource):
        raise UserError(
            f"--format {format} takes a run, and {source.name} is not one; give the run that it "
            "came from, or use --format hf or gguf"
        )
    elif format == "adapter":
        with importing():
            import_peft()
            from moe_train.exporting.adapter import export_adapter

        exported = export_adapter(source, folder)
    else:
        import_extra("moe_train.exporting.onnx_file", "onnx")
        from moe_train.exporting.onnx_file import export_onnx

        exported = export_onnx(source, folder)
    return exported._replace(hub_url=repository.upload(folder)) if repository else exported
