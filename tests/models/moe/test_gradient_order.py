"""ZeRO-2 fills its buckets as gradients arrive, so every rank needs them in the same order."""

import pytest
import torch

from moe_train.models.moe.unfused import UnfusedExperts
from tests.kernels.test_adapters import adapted
from tests.kernels.test_experts import adapters, inputs, token_by_token


def unfused(hidden, indices, weights, gate_up, down, a1, b1, a2, b2):
    def compute(hidden, indices, weights, **stacks):
        return token_by_token(hidden, indices, weights, stacks["gate_up"], stacks["down"])

    stacks = {"gate_up": gate_up, "down": down}
    factors = {"gate_up": (a1, b1), "down": (a2, b2)}
    return UnfusedExperts(compute, stacks, factors, False, True)(hidden, indices, weights)


def arrivals(experts, other_branches):
    hidden, indices, weights, *matrices = inputs(12, 8, 8, 4, 2)
    parameters = [x.detach().requires_grad_() for x in (*matrices, *adapters(*matrices, 2, 2))]
    order = []
    for number, parameter in enumerate(parameters):
        parameter.register_post_accumulate_grad_hook(lambda _, n=number: order.append(n))
    waiting = [torch.ones((), requires_grad=True).sin() for _ in range(other_branches)]
    hidden, weights = hidden.clone(), weights.clone()  # activations, and not leaves
    loss = experts(hidden, indices, weights, *parameters).sum()
    torch.stack([*waiting, loss]).sum().backward()
    assert len(order) == len(parameters)
    return tuple(order)


@pytest.mark.parametrize("experts", [adapted, unfused])
def test_the_order_of_gradients_does_not_depend_on_the_rest_of_the_graph(experts):
    assert len({arrivals(experts, other_branches) for other_branches in range(12)}) == 1
