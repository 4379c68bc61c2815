"""Builds the objective that a config names, in the form that its data and its model call for."""

from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.config.seams import OBJECTIVES
from moe_train.extensions.bits.objectives import ON_BITS
from moe_train.extensions.events.tasks import ON_EVENTS
from moe_train.extensions.head_gates.objective import Gated
from moe_train.objectives.objective import Objective


def objective_class(config: Config, backbone: PreTrainedConfig) -> type[Objective]:
    name = config.objective.name
    if config.data.format == "events" and name in ON_EVENTS:
        return ON_EVENTS[name]
    if config.model.connections.kind == "heads":
        return Gated
    return ON_BITS[name] if getattr(backbone, "bits", False) else OBJECTIVES.load(name)


def make_objective(config: Config, backbone: PreTrainedConfig) -> Objective:
    if config.objective.is_built_in:
        return objective_class(config, backbone)(config, backbone)
    own = config.objective
    objective: Objective = OBJECTIVES.build(own.name, config, backbone, **own.args)
    return objective
