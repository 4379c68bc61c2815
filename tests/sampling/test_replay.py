"""A replayed step gives what the eager one does, or is not replayed."""

import logging
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn

import moe_train
from moe_train.models.hooks import notice
from moe_train.sampling import recordings
from moe_train.sampling.records import Prompt
from moe_train.sampling.replay import EAGER_STEPS, Replays
from moe_train.sampling.sampler import sample
from moe_train_kernels.norms import rms_norm
from tests.support.families import MOE, saved
from tests.support.layouts import sampled
from tests.support.models import tiny_model
from tests.support.replays import assert_replayed_as_eager, counted_replays
from tests.support.sampling import GREEDY

CPU = torch.device("cpu")
STEPS = EAGER_STEPS + 6


class Recurrent(nn.Module):
    """Has what a decoder has: a cache, a recurrent state, views, casts and one of our kernels."""

    def __init__(self, twist: Callable[["Recurrent", Tensor], Tensor] | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(50, 8)
        self.projection = nn.Linear(8, 8)
        self.norm_weight = nn.Parameter(torch.rand(8))
        self.scale = 1.0
        self.twist = twist
        self.tokens = torch.zeros(2, dtype=torch.int64)
        self.position = torch.zeros(1, dtype=torch.int64)
        self.cache = torch.zeros(2, 4 * STEPS, 8)
        self.sums = torch.zeros(4 * STEPS)
        self.state = torch.zeros(2, 8)
        self.notes = {"steps": [0]}

    def forward(self) -> tuple[Tensor, Tensor]:
        hidden = self.projection(self.embedding(self.tokens)).float() * self.scale
        hidden = rms_norm(hidden, self.norm_weight, 1e-6)
        self.cache.index_copy_(1, self.position, hidden[:, None])
        self.sums.index_put_((self.position,), hidden.sum()[None], accumulate=True)
        self.sums.scatter_(0, self.position, 1.0, reduce="add")
        self.state.mul_(0.5).add_(hidden)
        self.position += 1
        total = torch.tensor([1.0]).add_(self.sums.sum()) + torch.zeros(2, 8).add_(self.state)
        mixed = (total + self.cache.mean(1)).unsqueeze_(0).bfloat16().float()[0]
        if self.twist:
            mixed = self.twist(self, mixed)
        return mixed, mixed.topk(2).indices


@pytest.fixture
def replayed():
    with counted_replays() as mock:
        yield mock


def take_steps(model: Recurrent, replays: Replays | None, count: int = STEPS) -> list[Tensor]:
    results = []
    for _ in range(count):
        model.tokens.copy_((7 * model.position + torch.tensor([0, 3])) % 50)
        outputs = replays.run(model) if replays else model()
        results += [output.clone() for output in outputs]
    return [*results, model.cache.clone(), model.state.clone(), model.sums.clone()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_replay_gives_the_eager_results_and_state(mode, is_mixed, replayed):
    model = Recurrent()
    twin = Recurrent()
    replays = Replays(model, CPU)
    with mode(), torch.autocast("cpu", enabled=is_mixed, cache_enabled=False):
        torch.testing.assert_close(take_steps(model, replays), take_steps(twin, None))
    assert replays.obstacle is None
    assert replayed.call_count == 4


def counting(model: Recurrent, x: Tensor) -> Tensor:
    model.notes["steps"][0] += 1
    return x + model.notes["steps"][0]


def counting_in_a_tensor(model: Recurrent, x: Tensor) -> Tensor:
    model.notes["steps"][0] += 1
    return x + torch.tensor(model.notes["steps"])


def rebinding(model: Recurrent, x: Tensor) -> Tensor:
    model.notes["steps"][0] = x + model.notes["steps"][0]
    return model.notes["steps"][0]


@pytest.mark.parametrize(
    ("twist", "reason"),
    [
        (lambda _, x: x + 1 if x.sum() > 0 else x, "reads a tensor on the host"),
        (lambda _, x: x + x.tolist()[0][0], "tolist reads a tensor on the host"),
        (lambda _, x: x + float(x.numpy()[0, 0]), "numpy reads a tensor on the host"),
        (lambda _, x: x + x[x > 0].sum(), "depends on the data"),
        (lambda _, x: x + torch.rand(8), "draws random numbers"),
        (counting, "change from step to step"),
        (counting_in_a_tensor, "change from step to step"),
        (rebinding, "change from step to step"),
    ],
)
@torch.no_grad()
def test_a_step_that_a_replay_would_get_wrong_runs_eagerly(twist, reason, replayed):
    expected = take_steps(Recurrent(twist), None)
    model = Recurrent(twist)
    replays = Replays(model, CPU)
    torch.testing.assert_close(take_steps(model, replays), expected, rtol=0, atol=0)
    assert not replayed.called
    assert reason in replays.obstacle


@torch.no_grad()
def test_a_recording_that_differs_is_dropped_and_its_step_is_taken_again(monkeypatch):
    skipped = (*recordings._ALLOCATIONS, torch.ops.aten.embedding)
    monkeypatch.setattr(recordings, "_ALLOCATIONS", skipped)
    model = Recurrent()
    replays = Replays(model, CPU)
    torch.testing.assert_close(take_steps(model, replays), take_steps(Recurrent(), None))
    assert replays.obstacle == "a replay gave other results"


@torch.no_grad()
def test_a_job_too_short_to_pay_for_a_recording_makes_none(replayed):
    model = Recurrent()
    replays = Replays(model, CPU)
    for steps_left in reversed(range(STEPS)):
        replays.run(model, steps_left)
    assert not replayed.called


@torch.no_grad()
def test_a_watchdog_hears_of_replayed_steps_too(replayed):
    model = Recurrent()
    beats = []
    model.register_forward_pre_hook(notice(lambda: beats.append(replayed.call_count)))
    take_steps(model, Replays(model, CPU))
    assert beats[-4:] == [1, 2, 3, 4]


def replace_values(model: Recurrent) -> None:
    model.projection.weight.data = model.projection.weight * 2


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (lambda model: model.projection.weight.mul_(2), 4 + STEPS),
        (replace_values, 8),
        (lambda model: setattr(model.projection, "weight", nn.Parameter(torch.eye(8))), 8),
        (lambda model: setattr(model, "scale", -1.0), 8),
        (lambda model: model.projection.register_forward_hook(lambda *given: -given[2]), 4),
    ],
)
@torch.no_grad()
def test_a_change_to_the_model_holds_from_the_next_step(change, count, replayed):
    model = Recurrent()
    twin = Recurrent()
    replays = Replays(model, CPU)
    take_steps(model, replays)
    take_steps(twin, None)
    change(model)
    change(twin)
    torch.testing.assert_close(take_steps(model, replays), take_steps(twin, None))
    assert replayed.call_count == count


@torch.no_grad()
def test_a_users_hook_sees_every_step_and_the_log_says_why_they_are_eager(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moe_train"), "propagate", True)
    model = Recurrent()
    seen = []
    model.projection.register_forward_hook(lambda *given: seen.append(given[2]))
    with caplog.at_level(logging.INFO, "moe_train"):
        take_steps(model, Replays(model, CPU))
    assert len(seen) == STEPS
    assert "projection has a hook from" in caplog.text


@pytest.mark.parametrize(
    "family", sampled([(name,) for name in (*MOE, "lfm2")], [("granitemoe",), ("lfm2",)])
)
def test_a_familys_steps_are_replayed_with_their_routes(family):
    model = moe_train.load_model(saved(family))
    assert_replayed_as_eager(model, GREEDY._replace(routes=family in MOE))


@pytest.mark.parametrize(
    "setting",
    sampled(
        [
            *((f"model.moe.router={name}",) for name in ("softmax", "sigmoid", "hash", "top_p")),
            ("model.connections.kind=layers",),
        ],
        [("model.moe.router=softmax",)],
    ),
)
def test_the_steps_of_our_own_models_are_replayed(setting):
    assert_replayed_as_eager(tiny_model(setting).eval(), GREEDY._replace(routes=True))


def test_steering_that_begins_between_two_replayed_steps_holds_at_once():
    model = moe_train.load_model(saved("granitemoe"))
    sampling = GREEDY._replace(max_new_tokens=3 * STEPS, routes=True)
    # When the short one ends, the batch keeps its six slots, and so its recording.
    prompts = [Prompt(0, [5], samples=5), Prompt(1, [6], max_new_tokens=STEPS + 1)]
    with counted_replays() as replays:
        completions = sample(model, prompts, sampling)
        next(completions)
        assert replays.called
        with moe_train.steering(model, ablate={0: [0, 1]}):
            chosen = next(completions).routes.indices[:, 0]
    assert chosen[: STEPS + 1].min() < 2
    assert chosen[STEPS + 1 :].min() == 2
