"""Stages, forks, extending a run, averages, and saves in the background."""

import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from mlflow import MlflowClient

import moe_train
from moe_train.checkpoint import writer
from moe_train.cli import main
from moe_train.data.corpus import prepare_corpus
from moe_train.optim.schedules import total_steps
from moe_train.training.batches import CorpusBatches
from moe_train.training.request import read_request
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.runs import repeatable_lines, series, status_of
from tests.support.text import write_corpus

STAGES = (
    "stages=[{step: 3, batch_size: 8, weights: {a: 1, b: 3}}, "
    "{step: 5, seq_len: 64, rope_theta: 500, batch_size: 2}]"
)


@pytest.fixture
def mixed(quick, corpus_file):
    other = write_corpus(Path("other.jsonl").absolute(), seed=1)
    sources = f"data.train={{a: {corpus_file}, b: {other}}}"
    return (
        *quick,
        sources,
        "data={tokenizer: bytes, vocab_size: null}",
        "train.steps=6",
        "checkpoint={every: 1, keep: 9}",
    )


def weights_of(run):
    return moe_train.load_model(run, merge=True).state_dict()


def assert_identical(actual, expected):
    assert repeatable_lines(actual) == repeatable_lines(expected)
    torch.testing.assert_close(weights_of(actual), weights_of(expected), rtol=0, atol=0)


def test_each_source_goes_on_where_it_was_in_its_new_share(mixed):
    workload = read_request(
        None, (*mixed, "stages={step: 11, batch_size: 8, weights: {a: 1, b: 3}}")
    ).draft
    stores = prepare_corpus(workload.config.data).train
    staged = CorpusBatches(workload, stores)
    plain = CorpusBatches(read_request(None, mixed).draft, stores)

    def rows(source, steps):
        return [row for step in steps for row in source.sequences(step)]

    assert rows(staged, range(1, 11)) == rows(plain, range(1, 11))
    later = Counter(store for store, _ in rows(staged, range(11, 21)))
    assert (later[stores["a"]], later[stores["b"]]) == (20, 60)
    for store in stores.values():
        ours, theirs = (
            [number for own, number in rows(*given) if own is store]
            for given in ((staged, range(1, 21)), (plain, range(1, 99)))
        )
        assert ours == theirs[: len(ours)]


@pytest.mark.parametrize(
    ("budget", "steps"), [("tokens=100", 2), ("tokens=201", 3), ("tokens=1801", 5), ("epochs=2", 3)]
)
def test_a_budget_is_spent_at_each_stage_s_rate(budget, steps):
    """Two steps of 50 tokens, and then 800 a step. An epoch has 100."""
    stage = "stages={step: 3, batch_size: 8, seq_len: 100}"
    config = moe_train.load_config(
        None, "train.batch_size=5", "data.seq_len=10", stage, f"train.{budget}"
    )
    assert total_steps(config, corpus_rows=10) == steps


def test_a_staged_run_resumes_bit_for_bit_on_either_side_of_a_boundary_and_exports(mixed):
    run = moe_train.train(None, *mixed, STAGES, "dynamics={enabled: true, training_batch: true}")
    tokens = [0, *series(run.dir, "train/tokens").values()]
    assert torch.tensor(tokens).diff().tolist() == [128, 128, 256, 256, 128, 128]
    for step in (2, 3, 4, 5):
        assert_identical(moe_train.train(copy_until(run.dir, step)).dir, run.dir)
    assert moe_train.evaluate(run.dir)["val/loss"] == pytest.approx(run.metrics["val/loss"])
    moe_train.export(run.dir, "out")
    config = transformers.AutoConfig.from_pretrained("out")
    assert (config.rope_parameters["rope_theta"], config.max_position_embeddings) == (500, 64)
    assert "rope_theta 500" in moe_train.report(run.dir).read_text()
    assert moe_train.plan(run.dir).seq_len == 64
    assert len(moe_train.describe_data(run.dir, step=3).rows) == 8


def test_a_pretrained_model_takes_a_longer_context_and_another_base(tuning):
    stage = "stages={step: 2, seq_len: 128, rope_theta: 50}"
    overrides = f"model.pretrained={saved('mixtral')}", *tuning, "train.steps=2", "optim.lr=0"
    run = moe_train.train(None, *overrides, stage)
    shutil.copytree(saved("mixtral"), "expected")
    settings = json.loads((path := Path("expected/config.json")).read_text())
    settings["rope_parameters"]["rope_theta"] = 50.0
    path.write_text(json.dumps(settings | {"max_position_embeddings": 128}))
    assert_same_logits(moe_train.load_model(run.dir), stock("expected"))
    assert run.metrics["val/loss"] == pytest.approx(moe_train.evaluate(run.dir)["val/loss"])
    later = moe_train.train(None, *tuning, f"run.init_from={run.dir}", "optim.lr=0")
    assert_same_logits(moe_train.load_model(later.dir), stock("expected"))


@pytest.mark.parametrize(
    "layout",
    sampled([(name,) for name in ("zero3", "zero2+ep2", "fsdp", "ddp", "zero1")], [("zero3",)]),
)
def test_a_staged_run_that_saves_in_the_background_matches_one_process(layout, mixed):
    overrides = *mixed, STAGES, "optim={name: sgd, lr: 0.3, momentum: 0.5}"
    overrides += "train.micro_batch_size=1", "checkpoint.background=true"
    expected, actual = (train_on(name, 2, None, *overrides) for name in ("single", layout))
    assert_same_run(actual, expected)
    size = f"train.expert_parallel={layout.partition('+ep')[2] or 1}"
    for step in (2, 3):
        assert_identical(train_on(layout, 2, copy_until(actual, step), size), actual)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ("[{step: 4, seq_len: 8}, {step: 2, seq_len: 9}]", "in the order of their steps"),
        ("{step: 2}", "changes nothing"),
        ("{step: 2, weights: {a: 1}}", "a weight for each of a, b"),
        ("{step: 2, weights: {a: 0, b: 0}}", "every source a weight of 0"),
        ("{step: 2, seq_len: 1e9}", "in the stage at step 2, data.seq_len"),
        ("{step: 2, batchsize: 3}", "the nearest is stages.0.batch_size"),
    ],
)
def test_a_bad_stage_is_refused(stages, cause, mixed):
    with pytest.raises(moe_train.UserError, match=cause):
        moe_train.train(None, *mixed, f"stages={stages}")


def test_a_fork_with_no_change_is_its_parent_and_outlives_it(quick):
    parent = moe_train.train(None, *quick, "checkpoint.every=2", "run.dir=parent")
    fork = moe_train.train(None, "run.fork_from=parent/checkpoints/step-000002", "run.dir=fork")
    assert_identical(fork.dir, parent.dir)
    expected = parent.dir.rename("moved")
    assert_identical(moe_train.train(copy_until(fork.dir, 4)).dir, expected)
    assert moe_train.evaluate("fork")["val/loss"] == pytest.approx(parent.metrics["val/loss"])


def test_a_fork_takes_a_later_stage_and_a_new_source_but_no_other_past(mixed):
    moe_train.train(None, *mixed, "run.dir=parent")
    fork = "run.fork_from=parent/checkpoints/step-000002"
    staged = moe_train.train(None, *mixed, STAGES)
    assert_identical(moe_train.train(None, fork, STAGES).dir, staged.dir)
    new = f"data.train.c={{path: {write_corpus(Path('c.jsonl'), seed=2)}, weight: 0}}"
    run = moe_train.train(None, fork, new, "stages={step: 4, weights: {a: 0, b: 0, c: 1}}")
    ours, theirs = (series(folder, "train/loss") for folder in (run.dir, "parent"))
    assert [ours[step] == theirs[step] for step in (3, 4)] == [True, False]
    refused = {
        "stages={step: 2, batch_size: 8}": "the stages up to step 2",
        "train.batch_size=8": "give stages=",
        "run.dir=parent": "is no fork",
    }
    for override, cause in refused.items():
        with pytest.raises(moe_train.UserError, match=cause):
            moe_train.train(None, fork, "run.dir=refused", override)
    assert not Path("refused").exists()


def test_a_fork_nests_under_its_parent_in_mlflow(quick):
    moe_train.train(None, *quick, "log.mlflow=true", "train.steps=2", "run.dir=runs/parent")
    moe_train.train(None, "run.fork_from=runs/parent", "train.steps=3", "run.dir=runs/child")
    client = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    found = client.search_runs([client.get_experiment_by_name("moe-train").experiment_id])
    parent, child = sorted(found, key=lambda run: run.info.run_name, reverse=True)
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert [x.step for x in client.get_metric_history(child.info.run_id, "train/loss")] == [1, 2, 3]


def test_init_from_repeats_its_parents_batches_only_if_told_to(tuning, finished_run):
    start = *tuning, f"run.init_from={finished_run.dir}"
    parents = moe_train.describe_data(finished_run.dir).rows
    assert moe_train.describe_data(None, *start).rows != parents
    assert moe_train.describe_data(None, *start, "data.seed=0").rows == parents


def test_extending_a_run_warns_keeps_its_end_and_records_the_change(quick, caplog):
    moe_train.train(None, *quick, "checkpoint={every: 1, keep: 1, keep_best: false}", "run.dir=run")
    moe_train.train("run", "train.steps=8")
    rates = series("run", "train/lr")
    assert f"the learning rate rises from {rates[5]:.3g} to {rates[6]:.3g} at step 6" in caplog.text
    moe_train.train("run", "train.steps=9")
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == [5, 8, 9]
    lines = map(json.loads, Path("run/config-history.jsonl").read_text().splitlines())
    noted = [(line["after_step"], line["changes"]) for line in lines]
    assert noted == [(5, {"train.steps": [5, 8]}), (8, {"train.steps": [8, 9]})]


def test_a_resume_may_change_the_validation_data_but_not_the_training_data(quick):
    first, second = (write_corpus(Path(f"{n}.jsonl"), 20, seed=n) for n in (1, 2))
    moe_train.train(None, *quick, f"data.val={first}", "run.dir=run")
    run = moe_train.train("run", "train.steps=6", f"data.val={second}")
    expected = moe_train.evaluate("run", data=[second])["val/loss"]
    assert run.metrics["val/loss"] == pytest.approx(expected)
    with pytest.raises(moe_train.UserError, match=r"data\.train"):
        moe_train.train("run", "train.steps=7", f"data.train={first}")


@pytest.mark.parametrize("lora", [False, True])
def test_an_average_has_the_mean_weights_and_every_command_takes_it(lora, quick, tuning):
    start = (
        (f"model.pretrained={saved('glm4_moe')}", *tuning, "train.lora.rank=2") if lora else quick
    )
    run = moe_train.train(None, *start, "checkpoint.every=2", "optim.lr=0.05").dir
    checkpoints = sorted(map(str, run.glob("checkpoints/*")))
    assert main(["average", *checkpoints, "--out", "mean"]) == 0
    each = list(map(weights_of, checkpoints))
    expected = {name: torch.stack([own[name] for own in each]).mean(0) for name in each[0]}
    torch.testing.assert_close(weights_of("mean"), expected, rtol=0, atol=1e-6)
    for command in ("eval mean", "generate mean --prompt a --max-new-tokens 2", "export mean out"):
        assert main(command.split()) == 0
    assert moe_train.train(None, *tuning, "run.init_from=mean", "train.steps=1").step == 1
    with pytest.raises(moe_train.UserError, match="is an average"):
        moe_train.train(None, "run.fork_from=mean")


def test_models_that_differ_are_not_averaged(quick, finished_run):
    other = moe_train.train(None, *quick, "model.moe.top_k=1", "train.steps=1")
    with pytest.raises(moe_train.UserError, match=r"differ in .*model\.moe\.top_k"):
        moe_train.average(finished_run.dir, other.dir, out="mean")
    assert not Path("mean").exists()


def test_runs_and_a_comparison_show_the_settings_that_differ(quick, capsys):
    for name, rate in {"a": 0.01, "deep/b": 0.02}.items():
        last = moe_train.train(None, *quick, f"optim.lr={rate}", f"run.dir=runs/{name}")
    first, second = moe_train.runs()
    assert (first.state, first.step, first.settings) == ("finished", 5, {"optim.lr": 0.01})
    assert second.val_loss == last.metrics["val/loss"]
    shutil.copytree("runs/a", "runs/mlartifacts/1/artifacts")
    assert len(moe_train.runs()) == 2
    capsys.readouterr()
    assert main(["runs"]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[::5] == ["runs/deep/b", "optim.lr=0.02"]
    page = moe_train.report("runs/a", "runs/deep/b").read_text()
    assert '<th class="text">optim.lr</th>' in page


def test_training_goes_on_during_a_save_which_has_the_weights_of_its_own_step(quick, monkeypatch):
    overrides = *quick, "checkpoint={every: 2, keep: 9}", "train.steps=4"
    expected, save, has_moved_on = (
        moe_train.train(None, *overrides),
        writer.save_shards,
        threading.Event(),
    )
    finish = writer.Save.finish

    def held_up(*arguments):
        assert has_moved_on.wait(60)
        return save(*arguments)

    def finishing(self, *arguments):
        if not has_moved_on.is_set():
            assert max(series("run", "train/loss")) == 4
        has_moved_on.set()
        finish(self, *arguments)

    monkeypatch.setattr(writer, "save_shards", held_up)
    monkeypatch.setattr(writer.Save, "finish", finishing)
    run = moe_train.train(None, *overrides, "checkpoint.background=true", "run.dir=run")
    monkeypatch.setattr(writer.Save, "finish", finish)
    assert_identical(moe_train.train(copy_until(run.dir, 2)).dir, expected.dir)


def test_a_background_save_that_fails_stops_the_run_and_costs_no_checkpoint(quick, monkeypatch):
    save = writer.save_shards

    def failing(path, shards):
        if "000002" in str(path):
            raise OSError(28, "No space left on device")
        return save(path, shards)

    monkeypatch.setattr(writer, "save_shards", failing)
    with pytest.raises(moe_train.TrainingError, match=r"cannot save .*000002.*No space"):
        moe_train.train(
            None, *quick, "checkpoint={every: 1, keep: 1, background: true}", "run.dir=run"
        )
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    assert status_of("run")["outcome"] == "failed"


def test_the_same_command_resumes_a_fork_whatever_became_of_its_parent(quick):
    moe_train.train(None, *quick, "train.steps=2", "optim.schedule=constant", "run.dir=parent")
    fork = "run.fork_from=parent", "run.dir=fork"
    moe_train.train(None, *fork, "train.steps=3")
    with pytest.raises(moe_train.UserError, match="is no fork of"):
        moe_train.train(None, "run.fork_from=parent/checkpoints/step-000001", "run.dir=fork")
    moe_train.train("parent", "train.steps=3", "optim.lr=1e-4")
    moe_train.train(None, *fork, "train.steps=4")
    shutil.rmtree("parent")
    moe_train.train(None, *fork, "train.steps=5")
    assert list(series("fork", "train/lr").values())[1:] == [3e-3] * 4


def test_a_source_may_be_added_after_a_stage_with_weights_and_adds_nothing_to_an_epoch(mixed):
    past = "{step: 2, weights: {a: 1, b: 3}}"
    moe_train.train(None, *mixed, f"stages={past}", "train.steps=2", "run.dir=run")
    new = f"data.train.c={{path: {write_corpus(Path('c.jsonl'), seed=2)}, weight: 0}}"
    epoch = [moe_train.describe_data(None, *mixed, *x, "train.epochs=1").steps for x in ([], [new])]
    assert epoch[0] == epoch[1]
    later = f"stages=[{past}, {{step: 3, weights: {{a: 0, b: 0, c: 1}}}}]"
    assert moe_train.train("run", new, later, "train.steps=3").step == 3


class Failing(moe_train.Callback):
    def before_step(self, run):
        if run.step == 3:
            raise MemoryError


def test_an_error_in_a_later_step_does_not_cost_a_save_in_the_background(quick, monkeypatch):
    monkeypatch.setattr(writer.Save, "is_writing", True)
    own = "checkpoint={every: 2, background: true}", f"train.callbacks={__name__}:Failing"
    with pytest.raises(MemoryError):
        moe_train.train(None, *quick, *own, "run.dir=run")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002"]


def test_a_stage_too_short_for_any_answer_is_refused_before_training(tuning):
    answer = {"role": "assistant", "content": "yes"}
    rows = ({"messages": [{"role": "user", "content": f"word {n}"}, answer]} for n in range(200))
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    data = "data={train: chats.jsonl, chat_template: chat.jinja, seq_len: 64}"
    own = f"model.pretrained={saved('mixtral')}", *tuning, data
    with pytest.raises(moe_train.UserError, match=r"no token to learn from.*seq_len=4"):
        moe_train.train(None, *own, "stages=[{step: 2, seq_len: 4}]", "data.truncate=true")
