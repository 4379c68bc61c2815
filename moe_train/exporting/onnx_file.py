"""Writes model.onnx, and checks it in onnxruntime at sizes that were not traced."""

import logging
import warnings
from itertools import starmap
from pathlib import Path
from typing import Any

import onnxruntime
import onnxscript  # noqa: F401  (torch needs it, and its absence should name the extra)
import torch
from torch import Tensor

from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import TrainingError, UserError, first_line
from moe_train.exporting import onnx_graph
from moe_train.exporting.config_files import write_tokenizer
from moe_train.exporting.draft import drafted
from moe_train.exporting.result import Exported
from moe_train.models.moe.routed_layer import moe_layers

_TRACED, _CHECKED = (2, 5), [(1, 1), (3, 2), (16, 11)]
_TOLERANCE = 1e-3


def export_onnx(checkpoint: Checkpoint, out: Path) -> Exported:
    with drafted(out) as draft:
        difference = _write(checkpoint, draft)
    return Exported(out, "model.onnx", None, difference, None, {})


@torch.no_grad()
def _write(checkpoint: Checkpoint, folder: Path) -> float:
    """Returns the largest difference from PyTorch, with a real in standard deviations."""
    if obstacle := onnx_graph.onnx_obstacle(checkpoint.skeleton()):
        raise UserError(f"the ONNX export cannot express {obstacle}")
    model = checkpoint.model(torch.device("cpu"))
    model.set_attn_implementation("eager")
    portable = onnx_graph.portable_of(model, checkpoint.config()).eval()
    cases = [(inputs, portable(inputs)) for inputs in starmap(portable.examples, _CHECKED)]
    for layer in moe_layers(model):
        layer.experts = onnx_graph.GatheringExperts(layer.experts)
    examples = portable.examples(*_TRACED)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    shapes = {name: {n: sizes[n] for n in range(x.ndim)} for name, x in examples.items()}
    for name in ("torch.onnx", "onnxscript"):  # they list what they have no need to do
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                portable,
                (),
                kwargs={"inputs": examples},
                input_names=list(examples),
                output_names=list(portable.units),
                dynamic_shapes={"inputs": shapes},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise TrainingError(
            f"torch cannot export this model to ONNX: {first_line(error)}"
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's source files
    program.model.metadata_props.update(portable.metadata)
    if portable.needs_tokenizer:
        write_tokenizer(folder, checkpoint.tokenizer())
    program.save(folder / "model.onnx")
    return _compare(portable.units, cases, folder / "model.onnx")


def _compare(
    units: dict[str, float], cases: list[tuple[dict[str, Tensor], Any]], path: Path
) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    by_row = []
    for inputs, ours in cases:
        theirs = session.run(list(units), {name: x.numpy() for name, x in inputs.items()})
        gaps = [
            ((torch.from_numpy(actual) - expected).abs() / unit).flatten(1).amax(1).double()
            for actual, expected, unit in zip(theirs, ours, units.values(), strict=True)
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
