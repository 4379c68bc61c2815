"""From a request to a plan: how a run starts, what it pins, and when it first writes."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import datasets
import peft
import pytest
from transformers import AutoModelForCausalLM

import moe_train
from moe_train import UserError, load_config
from moe_train.checkpoint.reader import Checkpoint
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.files import sha256
from moe_train.training import data_fit, run
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from moe_train.training.run_dir import fork, record
from tests.support.families import saved
from tests.support.layouts import copy_until, train_on
from tests.support.runs import repeatable_lines, series
from tests.support.text import write_corpus


@pytest.fixture
def parent(finished_run):
    return shutil.copytree(finished_run.dir, Path("parent").absolute())


@pytest.fixture
def rows(corpus_file):
    return [json.loads(line) for line in corpus_file.read_text().splitlines()]


@pytest.fixture
def without_data(quick):
    return [override for override in quick if not override.startswith("data.train=")]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: sha256(path) for path in files}


@pytest.mark.parametrize(
    ("overrides", "kind", "step"),
    [
        (["run.dir=new"], "new", None),
        (["run.dir=parent"], "resume", 6),
        (["run.dir=new", "run.fork_from=parent/checkpoints/step-000003"], "fork", 3),
        (["run.dir=new", "run.init_from=parent"], "init", None),
    ],
)
@pytest.mark.usefixtures("parent")
def test_resolving_decides_the_start_opens_the_corpus_once_and_writes_nothing(
    quick, overrides, kind, step
):
    before = contents(Path())
    with (
        patch.object(data_fit, "prepare_corpus", wraps=data_fit.prepare_corpus) as anew,
        patch.object(data_fit, "corpus_of_run", wraps=data_fit.corpus_of_run) as again,
    ):
        plan = resolve(read_request(None, (*quick, "train.steps=8", *overrides)))
    assert plan.start.kind == kind
    assert (plan.continued_checkpoint and plan.continued_checkpoint.manifest.step) == step
    assert anew.call_count + again.call_count == 1
    assert contents(Path()) == before
    assert not Path("new").exists()


def test_a_resume_finds_its_tokens_in_the_cache(parent):
    cache = Path(os.environ["MOE_TRAIN_CACHE"], "tokens")
    before = set(cache.iterdir())
    assert resolve(read_request(parent)).continued_checkpoint
    assert set(cache.iterdir()) == before


def test_training_changes_neither_the_plans_config_nor_the_users(tuning):
    left_open = [key for key in tuning if not key.startswith("train.batch_size")]
    stage = "stages={step: 2, seq_len: 16}"
    base = f"model.pretrained={saved('mixtral')}"
    users = load_config(None, base, *left_open, stage, "train.steps=2")
    seen = [(users, users.model_dump(), users.given())]

    def resolving(*arguments):
        plan = resolve(*arguments)
        seen.append((plan.config, plan.config.model_dump(), plan.config.given()))
        return plan

    with patch.object(run, "resolve", resolving):
        first = moe_train.train(users)
        moe_train.train(users, f"run.dir={first.dir}", "train.steps=3")
    assert len(seen) == 3
    for config, values, given in seen:
        assert (config.model_dump(), config.given()) == (values, given)


def test_a_parent_run_is_pinned_to_the_checkpoint_that_its_name_led_to(parent, tuning):
    command = *tuning, "run.init_from=parent", "train.steps=1", "run.dir=child"
    moe_train.train(None, *command)
    moe_train.train(parent, "train.steps=7", "optim.lr=0.1")
    moe_train.train("child/config.yaml", "run.dir=repeated")
    assert repeatable_lines("repeated") == repeatable_lines("child")

    with pytest.raises(UserError, match=r"run\.init_from \(\S+000006 -> \S+000007\)"):
        moe_train.train(None, *command, "run.init_from=parent/checkpoints/step-000007")
    shutil.rmtree(parent)
    assert moe_train.train(None, *command, "train.steps=2").step == 2
    assert load_config("child").run.init_from == str(parent / "checkpoints/step-000006")


def test_the_same_command_finds_and_resumes_a_run_whose_relative_base_has_gone(tuning):
    shutil.copytree(saved("mixtral"), "base")
    lora = "train={lora: {rank: 2}, steps: 2}"
    command = "model.pretrained=base", *tuning, lora, "checkpoint.every=1"
    folder = moe_train.train(None, *command).dir
    expected = repeatable_lines(folder)
    shutil.rmtree(folder / "checkpoints/step-000002")
    shutil.rmtree("base")
    assert moe_train.train(None, *command).dir == folder
    assert repeatable_lines(folder) == expected
    assert not (folder / "config-history.jsonl").exists()


def test_a_resume_that_fails_while_loading_changes_no_byte(parent):
    before = contents(parent)
    with (
        patch("moe_train.training.trainer.Trainer.restore", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        moe_train.train(parent, "train.steps=8", "optim.lr=0.1")
    assert contents(parent) == before


def test_a_start_that_fails_leaves_its_numbered_folder_to_the_next(quick):
    with patch.object(run, "build_trainer", side_effect=MemoryError), pytest.raises(MemoryError):
        moe_train.train(None, *quick)
    assert moe_train.train(None, *quick, "train.steps=1").dir.name == "tiny"


def test_a_run_that_another_overtakes_while_it_starts_is_refused(parent):
    build_parts = run.build_parts

    def overtaken(*arguments):
        shutil.copytree(parent / "checkpoints/step-000006", parent / "checkpoints/step-000007")
        return build_parts(*arguments)

    with patch.object(run, "build_parts", overtaken), pytest.raises(UserError, match="has saved"):
        moe_train.train(parent, "train.steps=8")


@pytest.mark.parametrize(
    ("module", "function"),
    [(record, "set_aside_later"), (fork, "publish_folder"), (run, "_train")],
    ids=["before its records", "before its checkpoint", "before its first step"],
)
def test_a_fork_that_dies_as_it_starts_goes_on_as_itself(parent, module, function):
    command = "run.fork_from=parent", "train.steps=7", "optim={lr: 1e-4, schedule: constant}"
    with patch.object(module, function, side_effect=SystemExit), pytest.raises(SystemExit):
        moe_train.train(None, *command, "run.dir=fork")
    losses = series(parent, "train/loss")
    shutil.copytree(parent / "checkpoints/step-000003", parent / "checkpoints/step-000009")
    assert moe_train.train("fork").step == 7
    assert series("fork", "train/lr")[7] == 1e-4
    assert losses.items() < series("fork", "train/loss").items()


def test_a_fork_with_no_step_left_has_its_own_settings(parent):
    assert moe_train.train(None, "run.fork_from=parent", "optim.lr=0.5", "run.dir=fork").step == 6
    assert load_config("fork").optim.lr == 0.5


def test_sources_may_be_renamed_but_that_hides_no_change_of_weight(without_data, corpus_file):
    other = write_corpus(Path("other.jsonl"), seed=1)

    def mix(first, second, weight):
        sources = f"{first}: {{path: {corpus_file}, weight: 1}}"
        sources += f", {second}: {{path: {other}, weight: {weight}}}"
        stage = f"stages={{step: 2, weights: {{{first}: 2, {second}: 1}}}}"
        return f"data.train={{{sources}}}", stage

    whole = moe_train.train(None, *without_data, *mix("a", "b", 3), "checkpoint.every=3").dir
    stopped = copy_until(whole, 3)
    with pytest.raises(UserError, match=r"differ: the weights in data\.train\."):
        moe_train.train(stopped, *mix("web", "code", 4))
    renamed = moe_train.train(stopped, *mix("web", "code", 3)).dir
    assert series(renamed, "train/loss") == series(whole, "train/loss")


def test_rows_train_as_their_file_does_and_the_run_resumes_and_evaluates(
    without_data, rows, corpus_file
):
    held_out = write_corpus(Path("held-out.jsonl"), 9, seed=1)
    validation = [json.loads(line) for line in held_out.read_text().splitlines()]
    settings = *without_data, "train.steps=2", "checkpoint.every=1"
    expected = moe_train.train(None, *settings, f"data.train={corpus_file}", f"data.val={held_out}")
    result = moe_train.train(
        None, *settings, data=datasets.Dataset.from_list(rows), validation=validation
    )
    assert repeatable_lines(result.dir) == repeatable_lines(expected.dir)
    resumed = moe_train.train(copy_until(result.dir, 1))
    assert repeatable_lines(resumed.dir) == repeatable_lines(expected.dir)
    assert moe_train.evaluate(result.dir)["val/loss"] == pytest.approx(result.metrics["val/loss"])


def test_a_mapping_takes_rows_in_place_of_a_path(without_data, quick, rows):
    mapping = {"data": {"train": rows}}
    described = moe_train.describe_data(mapping, *without_data)
    assert described.rows == moe_train.describe_data({}, *quick).rows
    assert mapping["data"]["train"] is rows


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([3], {}, "config must be"),
        (["tiny", ["train.steps=1"]], {}, "overrides must be a string"),
        ([], {"deepspeed": True}, "deepspeed must be"),
        ([], {"data": 3}, "data is of the type int"),
        ([], {"validation": {"text": "a"}}, "validation is of the type dict"),
        (["tiny", "data.train=a.txt"], {"data": "b.txt"}, "each give the data"),
    ],
)
def test_a_wrong_argument_is_named(arguments, keywords, message):
    with pytest.raises(UserError, match=message):
        moe_train.train(*arguments, **keywords)


@pytest.mark.matrix
def test_two_ranks_fork_a_run_and_find_the_fork_again_by_the_same_command(parent):
    command = None, "run.fork_from=parent/checkpoints/step-000003", "train.steps=5"
    folder = train_on("ddp", 2, *command, "checkpoint.every=1")
    expected = repeatable_lines(folder)
    shutil.rmtree(folder / "checkpoints/step-000005")
    assert train_on("ddp", 2, *command, "checkpoint.every=1") == folder
    assert repeatable_lines(folder) == expected


def test_a_peft_folders_settings_are_the_runs_defaults(tuning):
    base = AutoModelForCausalLM.from_pretrained(saved("mixtral"))
    lora = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"])
    peft.get_peft_model(base, lora).save_pretrained("adapter")
    config = resolve(read_request(None, ("model.pretrained=adapter", *tuning))).config
    assert (config.train.lora.rank, config.train.lora.alpha) == (3, 5)
    assert config.optim.lr == 2e-4


class Stop(moe_train.Callback):
    def before_step(self, run):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def stopped(*overrides):
    with pytest.raises(KeyboardInterrupt):
        run.run_training(read_request(None, overrides), {"stop": Stop()})


def test_an_unfinished_run_is_found_after_an_older_one_is_deleted(quick):
    older = moe_train.train(None, *quick, "train.steps=1")
    stopped(*quick)
    shutil.rmtree(older.dir)
    plan = resolve(read_request(None, quick))
    assert (plan.folder.path.name, plan.continued_checkpoint.manifest.step) == ("tiny-2", 2)


def test_a_stopped_run_that_never_resumes_names_a_command_that_does(quick, capsys):
    stopped(*quick, "run.resume=never")
    command = " ".join(capsys.readouterr().out.split()).partition("run: moe-train train ")[2]
    assert resolve(read_request(command.split()[0], command.split()[1:2])).start.kind == "resume"


def test_each_tensor_of_a_restored_checkpoint_counts_as_progress(parent):
    events = []
    with (
        patch.object(Watchdog, "beat", lambda _: events.append("b")),
        patch.object(Checkpoint, "weight", noting(events, "w", Checkpoint.weight)),
        patch.object(Checkpoint, "_fill", noting(events, "o", Checkpoint._fill)),
    ):
        moe_train.train(parent, "train.steps=7")
    order = "".join(events)
    assert order.count("wb") > 10
    assert order.count("ob") == order.count("o") > 10


def noting(events, letter, method):
    return lambda *arguments: events.append(letter) or method(*arguments)
