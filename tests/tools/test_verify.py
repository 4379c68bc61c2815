from unittest.mock import patch

import pytest
import torch

import moe_train
from moe_train.cli import main
from moe_train.cli.verify import _result
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.plain import PlainEngine
from moe_train.routing.router import Router
from moe_train.tools.verify import comparison as comparing
from moe_train.tools.verify.small_config import shrink
from moe_train.tools.verify.trial import Trial
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from tests.support.families import saved


def test_real_layouts_pass_and_print_their_differences(quick, capsys):
    options = "--layouts", "zero3,zero1+ep2", "--steps", "2", "train.batch_size=3"
    assert main(["verify", *quick, "train.activation_checkpointing=true", *options]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[:4] == "zero"]
    assert [row[:2] for row in rows] == [[n, s] for n in ("zero3", "zero1+ep2") for s in "12"]
    assert all(row[-1] == "ok" and max(map(float, row[2:-2])) < 1e-5 for row in rows)


@pytest.fixture
def with_fault(quick, tmp_path):
    """Compares one process that has a fault with one that has none."""

    def compare(fault, *overrides):
        plan = resolve(read_request(None, (*quick, "optim.name=sgd", "optim.lr=1", *overrides)))
        cpu = Ranks(torch.device("cpu"))
        recorded = Trial(plan, cpu, tmp_path).record(1)
        with fault:
            return Trial(plan, cpu, tmp_path).compare(recorded)[0]

    return compare


def test_a_gradient_that_is_a_thousandth_off_is_a_mismatch_even_when_clipped(with_fault):
    fault = patch.object(PlainEngine, "backward", lambda _, loss: (loss * 1.001).backward())
    found = with_fault(fault, "train.clip=0.01")
    assert found.mismatches == ["embedding", "attention", "router", "experts", "norm", "output"]


def test_gradients_on_the_wrong_experts_are_a_mismatch_though_the_norm_is_right(with_fault):
    backward = PlainEngine.backward

    def swapping(self, loss):
        backward(self, loss)
        weight = self.anatomy.layers[0].experts.down_proj
        weight.grad = weight.grad.flip(0)

    found = with_fault(patch.object(PlainEngine, "backward", swapping))
    assert found.mismatches[0] == "experts"


def test_a_wrong_update_is_a_mismatch(with_fault):
    assert with_fault(patch.object(PlainEngine, "step", lambda *_, **__: True)).mismatches == [
        "update"
    ]


def shifted_scores(size):
    def score(self, logits):
        probabilities = logits.softmax(1)
        return probabilities + size * torch.arange(self.experts), probabilities

    return patch.object(Router, "score", score)


def test_a_flipped_near_tie_is_reported_as_that_and_passes(with_fault):
    found = with_fault(shifted_scores(3e-7), "model.init_std=0.00001")
    assert found.flipped > 0
    assert found.mismatches == []
    assert "near-tie(s) in routing flipped" in _result(found)


def test_a_route_that_is_no_near_tie_is_a_mismatch(with_fault):
    assert "routing" in with_fault(shifted_scores(0.01)).mismatches


def noisy_choice(size):
    def choose(self, scores):
        return (scores + size * torch.arange(self.experts)).topk(self.top_k).indices

    return patch.object(Router, "choose", choose)


def test_another_choice_from_the_same_scores_is_a_mismatch(with_fault):
    assert with_fault(noisy_choice(0.01)).mismatches == ["routing"]


@pytest.mark.parametrize(("shift", "mismatches"), [(3e-3, []), (0.1, ["routing"])])
def test_a_transformers_router_is_replayed_too(shift, mismatches, tuning, tmp_path):
    own = f"model.pretrained={saved('glm4_moe')}", "train.precision=bf16", "train.batch_size=64"
    plan = resolve(read_request(None, (*tuning, *own)))
    cpu = Ranks(torch.device("cpu"))
    recorded = Trial(plan, cpu, tmp_path).record(1)
    trial = Trial(plan, cpu, tmp_path)
    gate = trial._engine.anatomy.layers[0].router_modules[0]
    bias, offsets = gate.e_score_correction_bias, shift * torch.arange(4)
    gate.register_forward_pre_hook(lambda *_: (bias.add_(offsets), None)[1])
    gate.register_forward_hook(lambda *_: (bias.sub_(offsets), None)[1])
    [found] = trial.compare(recorded)
    assert found.flipped > 0
    assert found.mismatches == mismatches


def test_a_mismatch_exits_1_and_names_the_layout(with_fault, monkeypatch, capsys):
    found = with_fault(noisy_choice(0.01))
    monkeypatch.setattr(comparing, "compare_layouts", lambda *_: {"zero2": [found]})
    assert main(["verify"]) == 1
    out, err = capsys.readouterr()
    assert "MISMATCH in routing" in out
    assert "do not match one process: zero2" in err


def test_a_large_config_shrinks_but_keeps_its_routing():
    large = moe_train.load_config("base")
    small, changes = shrink(large, ranks=4)
    assert sum(p.numel() for p in moe_train.build_model(small).parameters()) < 12e6
    assert (small.model.moe.experts, small.model.moe.top_k, small.balance) == (64, 6, large.balance)
    assert "model.hidden_size 1024 -> 128" in changes
