"""The table of extensions: features that stand apart from language modelling.

Each lies whole in `moe_train.extensions`, which no other package imports. Its line here names the
class that it gives each seam, and that class is imported when it is first needed.
"""

from collections.abc import Mapping
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

Role = Literal[
    "settle",
    "tokenizer",
    "modality",
    "source",
    "architecture",
    "embedder",
    "onnx",
    "report",
    "substitution",
]


class Extension(NamedTuple):
    """A feature's parts, each as `module:name` within its folder. Those left out are text's."""

    name: str  # of its folder
    key: str  # the config's key that chooses it
    value: str  # and that key's value then
    mark: str  # the entry that its models' configs and its tokenizers have
    settle: str  # derives a Config's defaults and refuses conflicts, without torch
    architecture: str  # an `Architecture`
    objectives: Mapping[str, str]  # an `Objective` for each `objective.name` that it has
    tokenizer: str | None = None  # makes the tokenizer for `data.tokenizer=NAME`
    modality: str | None = None  # a `Modality`, which makes and opens its stores
    source: str | None = None  # a `ModelSource` that wraps a pretrained model's
    embedder: str | None = None  # an `Embedder`, for inputs that are no token ids
    onnx: str | None = None  # a `Portable`
    report: str | None = None  # `Additions` to a run's report
    substitution: str | None = None  # gives a model's substitution tests
    trains_alone: bool = False  # whether it adds weights to a frozen model, and trains only those
    section: str | None = None  # of the config, which has no effect without it
    idle_keys: tuple[str, ...] = ()  # those that have no effect with it

    @property
    def setting(self) -> str:
        return f"{self.key}={self.value}"

    def path(self, part: str) -> str:
        return f"moe_train.extensions.{self.name}.{part}"

    def load(self, role: Role) -> Any:
        """Import the class or function that it has for that role."""
        return resolve_name(self.path(getattr(self, role)))


EXTENSIONS = (
    Extension(
        name="events",
        key="data.format",
        value="events",
        mark="events",
        settle="settings:settle",
        modality="modality:EventTables",
        architecture="architecture:EventArchitecture",
        embedder="embedding:EventEmbedder",
        objectives={
            "causal": "tasks:NextEvent",
            "masked": "tasks:MaskedEvents",
            "final_value": "tasks:FinalValue",
            "next_occurrence": "tasks:NextOccurrence",
        },
        onnx="onnx:PortableEvents",
        report="report:EventAdditions",
        section="data.events",
        idle_keys=(
            "data.vocab_size",
            "data.text_field",
            "data.token_dtype",
            "data.keep_special_tokens",
            "data.chat_template",
            "data.chat_template_kwargs",
            "data.drop_unrenderable",
            "data.truncate",
        ),
    ),
    Extension(
        name="bits",
        key="data.tokenizer",
        value="bits",
        mark="bits",
        settle="settings:settle",
        tokenizer="modality:bit_tokenizer",
        modality="modality:Bits",
        architecture="architecture:BitArchitecture",
        objectives={
            "causal": "objectives:CausalBits",
            "masked": "objectives:MaskedBits",
            "denoise": "objectives:DenoisingBits",
        },
        report="report:BitAdditions",
    ),
    Extension(
        name="head_gates",
        key="model.connections.kind",
        value="heads",
        mark="head_graph",
        settle="settings:settle",
        source="source:GatedSource",
        architecture="architecture:GatedArchitecture",
        objectives={"causal": "objective:Gated"},
        report="report:GateAdditions",
        substitution="substitution:substitution_tests",
        trains_alone=True,
    ),
)


def chosen_by(section: object, prefix: str = "") -> Extension | None:
    """Return the extension that a config chooses, or that its section with that prefix does."""
    for extension in EXTENSIONS:
        if extension.key.startswith(prefix):
            value = attrgetter(extension.key.removeprefix(prefix))(section)
            if value == extension.value:
                return extension
    return None


def marked_in(settings: Mapping[str, Any]) -> Extension | None:
    """Return the extension that a model's or a tokenizer's settings belong to."""
    return next((extension for extension in EXTENSIONS if settings.get(extension.mark)), None)
