"""Writes model.onnx, and checks it in onnxruntime at sizes that were not traced."""

import logging
import warnings
from pathlib import Path

import onnxruntime
import onnxscript  # noqa: F401  (torch needs it, and its absence should name the extra)
import torch

from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import TrainingError, UserError, first_line
from moe_train.tools.export.onnx_graph import Portable, onnx_obstacle

_TRACED, _CHECKED = (2, 5), [(1, 1), (3, 2), (16, 11)]
_TOLERANCE = 1e-3


@torch.no_grad()
def write_onnx(checkpoint: Checkpoint, folder: Path) -> float:
    """Returns the largest difference from PyTorch, with a real in standard deviations."""
    if obstacle := onnx_obstacle(checkpoint.skeleton()):
        raise UserError(f"the ONNX export cannot express {obstacle}")
    model = checkpoint.model(torch.device("cpu"))
    model.set_attn_implementation("eager")
    portable = Portable(model, checkpoint.config().data.events.targets).eval()
    examples = portable.examples(*_TRACED)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    for name in ("torch.onnx", "onnxscript"):  # they list what they have no need to do
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with portable.tracing(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                portable,
                (),
                kwargs={"inputs": examples},
                input_names=list(examples),
                output_names=portable.outputs,
                dynamic_shapes={
                    "inputs": {
                        name: {n: sizes[n] for n in range(x.ndim)} for name, x in examples.items()
                    }
                },
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise TrainingError(
            f"torch cannot export this model to ONNX: {first_line(error)}"
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's source files
    if portable.schema:
        program.model.metadata_props["columns"] = portable.schema.model_dump_json()
    else:
        checkpoint.tokenizer().save_pretrained(folder)
    program.save(folder / "model.onnx")
    return _compare(portable, folder / "model.onnx")


def _compare(portable: Portable, path: Path) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    columns = (
        [portable.schema.columns[place] for place in portable.places] if portable.schema else []
    )
    units, by_row = [column.std for column in columns] + [1], []
    for sizes in _CHECKED:
        inputs = portable.examples(*sizes)
        theirs = session.run(portable.outputs, {name: x.numpy() for name, x in inputs.items()})
        gaps = [
            ((torch.from_numpy(actual) - expected).abs() / unit)
            .reshape(sizes[0], -1)
            .amax(1)
            .double()
            for actual, expected, unit in zip(theirs, portable(inputs), units, strict=True)
        ]
        by_row += torch.stack(gaps).amax(0).tolist()
    differences = torch.tensor(by_row)
    # A near-tie in routing may flip, and spoil a row. A fault spoils most.
    if not differences.quantile(0.75) <= _TOLERANCE:
        raise TrainingError(
            f"onnxruntime differs from PyTorch by up to {differences.max():.2g}, so the export was "
            "not kept"
        )
    return float(differences.max())
