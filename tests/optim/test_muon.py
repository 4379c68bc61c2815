import copy
import math

import pytest
import torch

import moe_train
from moe_train.optim.optimizers import make_optimizer
from moe_train_kernels.newton_schulz import orthogonalize
from tests.support.models import ragged_batch, step_gradients, tiny_model, weights_of


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_each_matrix_keeps_its_singular_vectors_and_gets_values_near_one(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-9, 1e3, 0])[:, None, None]
    result, (left, _, right) = orthogonalize(matrices), torch.linalg.svd(matrices[:2], False)
    values = left.mT @ result[:2] @ right.mT
    assert (values - torch.eye(6)).abs().max() < 0.35
    assert (values * (1 - torch.eye(6))).abs().max() < 1e-4
    assert not result[2].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rounds", "least"), [(2, 0.3), (3, 0.1), (5, 0.015)])
def test_cubic_rounds_raise_values_down_to_a_share_of_the_largest(rounds, least, dtype):
    drawn = torch.randn(2, 20, 6, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(drawn, False)
    given = torch.logspace(0, math.log10(least), 6) * torch.tensor([1e-9, 1e3])[:, None, None]
    result = orthogonalize((left * given) @ right, dtype, rounds)
    assert (left.mT @ result @ right.mT - torch.eye(6)).abs().max() < 0.35
    assert not orthogonalize(torch.zeros(1, 6, 20), dtype, rounds).any()


@pytest.mark.parametrize("shape", [(1, 1), (5, 70), (70, 37), (64, 64), (49, 49)])
def test_the_native_rounds_are_those_of_torch_in_float64(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    expected = orthogonalize(matrices.double(), cubic_rounds=4)
    assert (orthogonalize(matrices, cubic_rounds=4) - expected).abs().max() < 1e-5


def matrices_of(name, tensor):
    """None for a parameter that is AdamW's."""
    if name.endswith("gate_up_proj"):
        return [half for expert in tensor for half in expert.chunk(2)]
    if name.endswith("experts.down_proj"):
        return list(tensor)
    return [tensor] if name.endswith("_proj.weight") else None


def test_it_is_torch_s_muon_on_each_expert_s_matrices_and_adamw_on_the_rest():
    model = tiny_model("model.moe={dense_layers: 1, shared_experts: 1}")
    optim = moe_train.load_config(None, "optim={name: muon, lr: 0.01}").optim
    optimizer, start, theirs = make_optimizer(optim, model), weights_of(model), weights_of(model)
    parts = {name: matrices_of(name, weight) for name, weight in theirs.items()}
    rest = [
        {"params": [theirs[n]], "weight_decay": 0.1 * (theirs[n].ndim > 1)}
        for n in parts
        if not parts[n]
    ]
    stock = (
        torch.optim.AdamW(rest, 0.01, (0.9, 0.95)),
        torch.optim.Muon(
            [m for own in parts.values() for m in own or ()], 0.01, adjust_lr_fn="match_rms_adamw"
        ),
    )
    for step in range(3):
        for name, gradient in step_gradients(copy.deepcopy(model), ragged_batch(step))[1].items():
            pairs = zip(
                parts[name] or [theirs[name]],
                matrices_of(name, gradient) or [gradient],
                strict=True,
            )
            for weight, part in pairs:
                weight.grad = part
        for each in stock:
            each.step()
        moe_train.train_step(model, ragged_batch(step), optimizer, clip=0)
    for name, ours in weights_of(model).items():
        error = (ours - theirs[name]).norm() / (theirs[name] - start[name]).norm()
        assert error < (0.04 if parts[name] else 1e-4), name  # torch's iterates in bf16
