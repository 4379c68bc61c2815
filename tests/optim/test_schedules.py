import pytest

from moe_train import UserError, load_config
from moe_train.optim.optimizers import make_optimizer
from moe_train.optim.schedules import learning_rate, total_steps
from tests.support.models import tiny_model


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [5, 10, 10, 10, 10, 10]),
        ("linear", [5, 10, 10, 8, 6, 4]),
        ("cosine", [5, 10, 10, 6 + 8**0.5, 6, 6 - 8**0.5]),
        ("wsd", [5, 10, 10, 10, 10, 6]),
    ],
)
def test_schedules_match_hand_values(schedule, expected):
    optim = {"lr": 10, "warmup_steps": 2, "min_lr_ratio": 0.2, "decay_fraction": 1 / 3}
    config = load_config(
        {"optim": {"schedule": "wsd", **optim}}, f"optim.schedule={schedule}"
    ).optim
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("budget", "steps"), [("steps=7", 7), ("tokens=401", 11), ("epochs=1.5", 4)]
)
def test_a_budget_rounds_up_to_whole_steps(budget, steps):
    config = load_config(None, "train.batch_size=4", "data.seq_len=10", f"train.{budget}")
    assert total_steps(config, corpus_rows=10) == steps


@pytest.mark.parametrize(
    "key", ["warmup_type=log", "warmup_min_lr=1e-5", "warmup_min_ratio=0.1", "total_steps=9"]
)
def test_a_key_that_the_schedule_would_ignore_is_refused(key):
    with pytest.raises(UserError, match=f"optim.{key.partition('=')[0]}.* needs"):
        load_config(None, f"optim.{key}")


def test_weight_decay_spares_the_norms():
    model = tiny_model()
    decay = {
        parameter: group["weight_decay"]
        for group in make_optimizer(load_config().optim, model).param_groups
        for parameter in group["params"]
    }
    for name, parameter in model.named_parameters():
        assert decay[parameter] == (0 if "norm" in name else 0.1)
