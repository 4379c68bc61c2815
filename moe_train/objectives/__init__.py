"""An objective turns a batch into the model's inputs, and its outputs into a loss sum."""

from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.objectives.causal import Causal
from moe_train.objectives.gated import Gated
from moe_train.objectives.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {"causal": Causal}


def make_objective(
    config: Config, backbone: PreTrainedConfig, step: int = 0, steps: int = 1
) -> Objective:
    kind = Gated if config.model.connections.kind == "heads" else OBJECTIVES[config.objective.name]
    return kind(config, backbone, step, steps)
