"""The routers that a config can name."""

from moe_train.plugins import load_plugin
from moe_train.routing.router import Router
from moe_train.routing.routers.expert_choice import ExpertChoiceRouter
from moe_train.routing.routers.hashed import HashRouter
from moe_train.routing.routers.relu import ReluRouter
from moe_train.routing.routers.sigmoid import SigmoidRouter
from moe_train.routing.routers.top_p import TopPRouter

ROUTERS: dict[str, type[Router]] = {
    "softmax": Router,
    "sigmoid": SigmoidRouter,
    "top_p": TopPRouter,
    "relu": ReluRouter,
    "expert_choice": ExpertChoiceRouter,
    "hash": HashRouter,
}


def router_class(name: str) -> type[Router]:
    return ROUTERS.get(name) or load_plugin(name, Router)
