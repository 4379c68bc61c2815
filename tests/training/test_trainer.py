"""What a user's callback sees of the loop."""

import pytest

import moe_train
from moe_train.checkpoint.reader import Checkpoint


class Diary(moe_train.Callback):
    """Notes each event with its step, and keeps the notes in its state."""

    def __init__(self):
        self.events = []

    def on_start(self, run):
        self.events.append(f"start {run.step}")

    def before_step(self, run):
        self.events.append(f"before {run.step}")

    def on_step(self, run, result):
        self.events.append(f"step {run.step}")

    def on_evaluation(self, run, metrics):
        self.events.append(f"evaluation {run.step}")

    def on_save(self, run, checkpoint):
        self.events.append(f"save {run.step}")

    def on_end(self, run):
        self.events.append(f"end {run.step}")

    def state(self):
        return {"events": self.events}

    def summary(self, run):
        (run.dir / "events.txt").write_text(", ".join(self.events))
        return {}


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    schedule = "train.steps=3", "eval.every=2", "checkpoint.every=2", "log.profile_steps=[2, 9]"
    folder = f"run.dir={tmp_path_factory.mktemp('diary')}/run"
    return moe_train.train(None, *quick, *schedule, folder, f"train.callbacks={__name__}:Diary").dir


def test_events_come_in_the_documented_order(run):
    assert (run / "events.txt").read_text() == (
        "start 0, before 1, step 1, before 2, step 2, evaluation 2, save 2, "
        "before 3, step 3, evaluation 3, save 3, end 3"
    )


def test_a_checkpoint_holds_a_callback_s_state_from_after_the_step_s_validation(run):
    states = Checkpoint(run / "checkpoints/step-000003").manifest.state["callbacks"]
    assert states[f"{__name__}:Diary 1"]["events"][-2:] == ["step 3", "evaluation 3"]


def test_a_profile_that_outlasts_the_run_is_written_at_its_end(run):
    assert (run / "trace-rank0.json").stat().st_size
