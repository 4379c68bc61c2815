"""An objective turns a batch into the model's inputs, and its outputs into a loss sum."""

from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.objectives.bit_views import BitViews
from moe_train.objectives.causal import Causal
from moe_train.objectives.denoise import Denoise
from moe_train.objectives.events.objective import Events
from moe_train.objectives.gated import Gated
from moe_train.objectives.masked import Masked
from moe_train.objectives.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {"causal": Causal, "masked": Masked, "denoise": Denoise}


def make_objective(
    config: Config, backbone: PreTrainedConfig, step: int = 0, steps: int = 1
) -> Objective:
    arguments = config, backbone, step, steps
    if config.data.format == "events":
        return Events(*arguments)
    if config.model.connections.kind == "heads":
        return Gated(*arguments)
    objective = OBJECTIVES[config.objective.name](*arguments)
    return BitViews(*arguments, inner=objective) if getattr(backbone, "bits", False) else objective
