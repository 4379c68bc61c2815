"""Every kind of routing, as overrides of a model with four experts."""

import torch

from moe_train.config.seams import ROUTERS
from moe_train.routing.context import Tokens

NOISY = "noise: 0.5, capacity_factor: 1.1"
KINDS = {
    **{name: (f"model.moe={{router: {name}, top_k: 2}}",) for name in ROUTERS.built_in},
    "limited": (f"model.moe={{router: sigmoid, selection_groups: 2, {NOISY}}}",),
    "groups": (f"model.moe={{groups: {{a: 1, b (x): {{experts: 3, router: relu}}}}, {NOISY}}}",),
    "paths": ("model.paths={enabled: true, budget: 1}", "model.moe.shared_experts=1"),
    "layers": ("model.connections.kind=layers",),
    "streams": ("model.connections={kind: layers, mixing: stream}", "model.paths.enabled=true"),
    "everything": (
        "model.paths={enabled: true, budget: 1, warmup_steps: 1}",
        "model.moe.groups={a: {experts: 2, router: hash}, b: {experts: 2, router: expert_choice}}",
        f"model.moe={{{NOISY}}}",
    ),
}


def tokens_of(positions, valid=None):
    positions = torch.as_tensor(positions)
    return Tokens.of(positions, positions, positions >= 0 if valid is None else valid)


def route(router, hidden):
    return router(hidden, tokens_of(torch.arange(len(hidden))[None]))
