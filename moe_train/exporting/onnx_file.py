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

from moe_train.errors import TrainingError, UserError, first_line
from moe_train.exporting import onnx_graph
from moe_train.exporting.config_files import write_tokenizer
from moe_train.exporting.draft import drafted
from moe_train.exporting.result import Exported
from moe_train.exporting.rounding import exactly_kept
from moe_train.loading.materialization import materialize
from moe_train.loading.run_source import RunSource
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.progress import progress

# Numbers of sequences, and their lengths.
_TRACED = 2, 5
_CHECKED = [(1, 1), (3, 2), (16, 11)]
_FILE = "model.onnx"
_TOLERANCE = 1e-3


@torch.no_grad()
def export_onnx(run: RunSource, out: Path) -> Exported:
    """Write the file, which appears only once onnxruntime has agreed with PyTorch on it."""
    if obstacle := onnx_graph.onnx_obstacle(run.outline):
        raise UserError(f"the ONNX export cannot express {obstacle}")
    model = materialize(run, plain=True)
    model.set_attn_implementation("eager")
    portable = onnx_graph.portable_of(model, run.settings).eval()
    cases = [(inputs, portable(inputs)) for inputs in starmap(portable.examples, _CHECKED)]
    for layer in moe_layers(model):
        layer.experts = onnx_graph.GatheringExperts(layer.experts)
    with drafted(out) as draft:
        _trace(portable).save(draft / _FILE)
        if portable.needs_tokenizer:
            write_tokenizer(draft, run.tokenizer())
        difference = _compare(portable.units, cases, draft / _FILE)
    return Exported(
        dir=out,
        architecture=_FILE,
        needs_import=None,
        difference=difference,
        mlflow_uri=None,
        runtimes={},
        kept=exactly_kept(run),
    )


@progress("tracing the model")
def _trace(portable: onnx_graph.Portable) -> torch.onnx.ONNXProgram:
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
    return program


def _compare(
    units: dict[str, float], cases: list[tuple[dict[str, Tensor], Any]], path: Path
) -> float:
    """Refuse a file with wrong outputs, or return their largest difference, in their `units`."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    by_sequence = []
    for inputs, ours in cases:
        theirs = session.run(list(units), {name: x.numpy() for name, x in inputs.items()})
        gaps = [
            ((torch.from_numpy(actual) - expected).abs() / unit).flatten(1).amax(1).double()
            for actual, expected, unit in zip(theirs, ours, units.values(), strict=True)
        ]
        by_sequence += torch.stack(gaps).amax(0).tolist()
    differences = torch.tensor(by_sequence)
    # A near-tie in routing may flip, and spoil a sequence. A fault spoils most.
    if not differences.quantile(0.75) <= _TOLERANCE:
        raise TrainingError(
            f"onnxruntime differs from PyTorch by up to {differences.max():.2g}, so the export was "
            "not kept"
        )
    return float(differences.max())
