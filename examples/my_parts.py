"""One plug-in of each kind, and a run that uses them all.

python examples/my_parts.py [key=value ...]
"""

import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, normalize

import moe_train


class CosineRouter(moe_train.Router):
    """Scores an expert by its angle to the token, so that no logit can grow without bound."""

    def project(self, hidden, tokens):
        return 5 * normalize(hidden, dim=1) @ normalize(self.weight.float(), dim=1).T


class GeluExperts(moe_train.Experts):
    def __init__(self, experts, hidden_size, expert_size):
        super().__init__(experts, hidden_size, expert_size)
        self.up = nn.Parameter(torch.empty(experts, expert_size, hidden_size))
        self.up_bias = nn.Parameter(torch.empty(experts, expert_size))
        self.down = nn.Parameter(torch.empty(experts, hidden_size, expert_size))

    def compute(self, hidden, indices, weights, up, up_bias, down):
        output = torch.zeros_like(hidden)
        for expert in range(len(up)):
            tokens, slots = (indices == expert).nonzero(as_tuple=True)
            if len(tokens):
                result = gelu(hidden[tokens] @ up[expert].T + up_bias[expert]) @ down[expert].T
                output.index_add_(0, tokens, (result * weights[tokens, slots, None]).to(output))
        return output


class Indecision(moe_train.BalanceLoss):
    """Asks each token to have a favourite expert."""

    def total(self, routing):
        return routing.sum_over_tokens(1 - routing.probabilities.amax(1))


class Smoothed(moe_train.Objective):
    """Next-token prediction with label smoothing."""

    def __init__(self, config, backbone, smoothing=0.1):
        super().__init__(config, backbone)
        self.smoothing = smoothing

    def loss(self, model, batch):
        logits = self.logits(model, batch)
        total = cross_entropy(
            logits.flatten(0, 1),
            batch.targets.flatten(),
            label_smoothing=self.smoothing,
            reduction="sum",
        )
        return total, {"accuracy": (logits.argmax(2) == batch.targets).sum()}


class AveragedSGD(torch.optim.Optimizer):
    """Steps along a running mean of the gradient, corrected for its start at 0."""

    def __init__(self, groups, lr, beta=0.9):
        super().__init__(groups, {"lr": lr, "beta": beta, "weight_decay": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[weight]):
                    state.update(steps=0, mean=torch.zeros_like(weight))
                state["steps"] += 1
                state["mean"].lerp_(weight.grad, 1 - group["beta"])
                rate = group["lr"] / (1 - group["beta"] ** state["steps"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(state["mean"], alpha=rate)


class StopAtLoss(moe_train.Callback):
    """Logs the lowest training loss so far, and stops once validation is good enough."""

    def __init__(self, target):
        self.target, self.lowest = target, None

    def on_step(self, run, result):
        self.lowest = result.loss if self.lowest is None else min(self.lowest, result.loss)
        if run.is_logged():
            run.log({"train/lowest_loss": self.lowest})

    def on_evaluation(self, run, metrics):
        if metrics["val/loss"] < self.target:
            run.stop(f"the validation loss is under {self.target}")

    def state(self):
        return {"lowest": self.lowest}

    def restore(self, state):
        self.lowest = state["lowest"]


CONFIG = {
    "model": {"moe": {"router": "my_parts:CosineRouter", "expert": "my_parts:GeluExperts"}},
    "balance": {"extra": {"indecision": {"class": "my_parts:Indecision", "weight": 0.01}}},
    "objective": {"name": "my_parts:Smoothed", "args": {"smoothing": 0.05}},
    "optim": {"name": "my_parts:AveragedSGD", "args": {"beta": 0.8}, "lr": 0.5, "weight_decay": 0},
    "train": {"steps": 200, "callbacks": [{"class": "my_parts:StopAtLoss", "args": {"target": 5}}]},
    "data": {"seq_len": 64},
    "eval": {"every": 50},
}

if __name__ == "__main__":
    moe_train.train(CONFIG, *sys.argv[1:])
