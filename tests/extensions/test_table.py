"""The table through which the other packages reach the extensions."""

from pkgutil import resolve_name

import pytest
from transformers import LlamaConfig

from moe_train import load_config
from moe_train.analysis.report.additions import Additions
from moe_train.config.extensions import EXTENSIONS
from moe_train.data.modality import Modality
from moe_train.exporting.onnx_graph import Portable
from moe_train.models.architectures import Architecture, architecture_of
from moe_train.models.transformer.embedding import Embedder
from moe_train.objectives.causal import Causal
from moe_train.objectives.factory import objective_class
from moe_train.objectives.objective import Objective

SEAMS = {
    "architecture": Architecture,
    "modality": Modality,
    "embedder": Embedder,
    "onnx": Portable,
    "report": Additions,
}


@pytest.mark.parametrize("extension", EXTENSIONS, ids=lambda extension: extension.name)
def test_each_part_is_a_subclass_of_its_seam(extension):
    for role, base in SEAMS.items():
        assert getattr(extension, role) is None or issubclass(extension.load(role), base)
    for part in extension.objectives.values():
        assert issubclass(resolve_name(extension.path(part)), Objective)


@pytest.mark.parametrize(
    ("preset", "name"),
    [("tiny", None), ("events", "events"), ("bits", "bits"), ("heads", "head_gates")],
)
def test_a_preset_chooses_its_extension(preset, name):
    extension = load_config(preset).extension
    assert (extension and extension.name) == name


def test_a_pretrained_model_may_have_an_entry_named_bits():
    backbone = LlamaConfig(bits=4)
    assert type(architecture_of(backbone)) is Architecture
    assert objective_class(load_config("tiny"), backbone) is Causal
