"""Builds the objective that a config names, in the form that its data and its model call for."""

from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.config.seams import OBJECTIVES
from moe_train.models.architectures import extension_in
from moe_train.models.mtp.heads import head_counts
from moe_train.objectives.distill import OnPolicyDistill
from moe_train.objectives.multi_token import MultiToken
from moe_train.objectives.objective import Objective


def objective_class(config: Config, backbone: PreTrainedConfig) -> type[Objective]:
    name = config.objective.name
    if name == "distill" and config.objective.on_policy:
        return OnPolicyDistill
    if name == "causal" and head_counts(backbone).total:
        return MultiToken
    extension = config.extension or extension_in(backbone)
    if extension and name in extension.objectives:
        name = extension.path(extension.objectives[name])
    found: type[Objective] = OBJECTIVES.load(name)
    return found


def make_objective(config: Config, backbone: PreTrainedConfig) -> Objective:
    settings = config.objective
    if settings.is_built_in:
        return objective_class(config, backbone)(config, backbone)
    objective: Objective = OBJECTIVES.build(settings.name, config, backbone, **settings.args)
    return objective
