"""What an alarm advises, which depends on what the run can change about its routers."""

from typing import NamedTuple, Self

from moe_train.config.routing import BalanceConfig
from moe_train.engines.engine import Engine

_RATE = "the router's rate with optim.lr_scale"
_ROLL_BACK = "or set recovery.max_rollbacks"
_THAW = "start a run that trains it (add router to train.unfreeze, or drop it from train.freeze)"
_REMEDIES = {
    "undecided": f"Lower balance.load, entropy and importance, or raise {_RATE}",
    "router_logits": "Raise balance.z, or lower optim.lr",
    "dropped": "Raise model.moe.capacity_factor or balance.load",
    "no_gradient": (
        "Check that tokens reach it and that the sequences have labels, or put it in train.freeze"
    ),
    "loss_spike": f"See the step's text with `moe-train data --step`, lower optim.lr, {_ROLL_BACK}",
    "diverged": "Lower optim.lr, or lengthen optim.warmup_steps",
    "gate_collapse": "Change model.connections.sparsity: more of it closes more gates",
    "not_finite": f"Lower optim.lr, try train.precision=fp32, {_ROLL_BACK}",
    "entropy_collapse": (
        "Unless the task is solved, lower optim.lr, or raise objective.temperature or objective.kl "
        "in a new run"
    ),
    "mismatch": (
        "Keep objective.replay on, turn dropout off, lower optim.lr, or try train.precision=fp32"
    ),
    "no_signal": (
        "Read the completions in the run's samples folder. If all are right, use harder prompts. "
        "If none is, add a reward for a part of the task, allow more tokens, or fine-tune first"
    ),
}


class Routers(NamedTuple):
    """What the alarms know of a model's routers."""

    pretrained: bool = False  # whether they were trained before this run
    frozen: bool = False
    has_bias: bool = True  # that `balance.bias_rate` can move

    @classmethod
    def of(cls, engine: Engine, pretrained: bool, balance: BalanceConfig) -> Self:
        anatomy = engine.anatomy
        weights = {name for name, kind in anatomy.components.items() if kind == "router"}
        routers = [router for layer in anatomy.layers for router in layer.routers]
        has_bias = all(r.has_bias for r in routers) and any(r.uses_bias for r in routers)
        has_rate = balance.bias_rule == "sign"  # quantile balancing moves it as far as it can
        frozen = bool(weights) and weights <= engine.frozen
        return cls(pretrained and bool(anatomy.layers), frozen, has_bias and has_rate)


def remedy(kind: str, routers: Routers) -> str:
    bias = ["set balance.bias_rate=0.001"] * routers.has_bias
    if not routers.frozen:
        fewer = "lower optim.lr" if routers.pretrained else "use fewer experts"
        last = {"collapse": f"lower {_RATE}", "dead_experts": fewer}.get(kind)
        return _one_of("Raise balance.load", *bias, last) if last else _REMEDIES[kind]
    # A frozen router's choices change only with its inputs, or with its selection bias.
    slower = ["lower optim.lr"] * routers.pretrained
    options = {
        "collapse": [*slower, *bias],
        "dead_experts": [*slower, *bias],
        "dropped": ["raise model.moe.capacity_factor", *bias],
        "router_logits": ["lower optim.lr"],
        "undecided": slower,
    }
    if kind not in options:
        return _REMEDIES[kind]
    return f"The router is frozen, so {_one_of(*options[kind], _THAW)}"


def _one_of(*options: str) -> str:
    return ", ".join([*options[:-1], f"or {options[-1]}"]) if options[1:] else options[0]
