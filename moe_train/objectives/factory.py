"""Builds the objective that a config names, in the form that its data and its model call for."""

from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.config.seams import OBJECTIVES
from moe_train.objectives.bit_views import ON_BITS
from moe_train.objectives.events.tasks import ON_EVENTS
from moe_train.objectives.gated import Gated
from moe_train.objectives.objective import Objective


def make_objective(config: Config, backbone: PreTrainedConfig) -> Objective:
    name = config.objective.name
    if config.data.format == "events" and name in ON_EVENTS:
        return ON_EVENTS[name](config, backbone)
    if config.model.connections.kind == "heads":
        return Gated(config, backbone)
    if getattr(backbone, "bits", False):
        return ON_BITS[name](config, backbone)
    objective: Objective = OBJECTIVES.build(name, config, backbone, **config.objective.args)
    return objective
