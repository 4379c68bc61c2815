"""What a run does when the user sets nothing but its model and its data."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import moe_train
from moe_train import UserError, describe_data, load_config
from moe_train.config.deepspeed_file import read_deepspeed
from moe_train.config.layout import Layout
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from tests.support.families import roomy, saved
from tests.support.layouts import copy_until
from tests.support.pairs import TEMPLATE
from tests.support.runs import REPOSITORY, series

QUIET = "log={mlflow: false, report: false, diag_steps: 0, sample_tokens: 0, every: 1}"
SILENT = QUIET, "dynamics.enabled=false", "log.peak_tflops=1"
MARKUP = 5  # the tokens of a chat that are not its question's or its answer's, less the last


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model that takes 1,000 tokens, one for each byte."""
    folder = shutil.copytree(roomy("qwen3_moe"), tmp_path_factory.mktemp("base") / "base")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return f"model.pretrained={folder}"


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train={name}"


def chats(*lengths):
    """Each needs a sequence of exactly that many tokens."""
    answers = ("x" * (length - MARKUP - 4) for length in lengths)
    return [{"prompt": f"{n:04}", "completion": answer} for n, answer in enumerate(answers)]


def settled(*overrides, layout=Layout(1)):  # noqa: B008
    return resolve(read_request(None, overrides, layout))


@pytest.mark.parametrize(
    "arguments",
    [
        [None, "model.pretrained=owner/model"],
        [None, "run.init_from=earlier"],
        ["small"],
        ["base"],
        ["large"],
        ["fast", "size.depth=12"],
        [None, "size.flops=1e18"],
        [REPOSITORY / "launch/30b/model.yaml", "train.expert_parallel=1"],
        ["empty.yaml"],
        [{"data": {"format": "events", "events": {"inputs": ["kind"]}}}],
    ],
    ids=lambda arguments: " ".join(str(word)[-24:] for word in arguments),
)
def test_only_a_demonstration_preset_brings_data(arguments):
    Path("empty.yaml").touch()
    for command in moe_train.train, describe_data:
        with pytest.raises(UserError, match=r"data\.train is missing"):
            command(*arguments)
    assert not Path("runs").exists()


def test_the_builtin_corpus_is_there_for_a_demonstration_and_for_whoever_names_it():
    for arguments in [None], ["fast"], ["masked"], ["large", "data.train=builtin"]:
        assert list(load_config(*arguments).data.train) == ["code", "reference"]
    assert load_config("events").data.train["data"].path == ["builtin:statements"]


def test_a_fine_tune_takes_three_epochs_and_warms_up_in_a_tenth_of_them(base):
    run = moe_train.train(None, base, write(chats(*[60] * 200)), "train.lora.rank=2", *SILENT)
    config = load_config(run.dir)
    # 184 chats, four to a sequence, two sequences to a step.
    assert (config.data.seq_len, config.train.batch_size, run.step) == (256, 2, 69)
    rates = series(run.dir, "train/lr")
    assert [rates[1], rates[7]] == pytest.approx([2e-4 / 7, 2e-4])
    assert rates[69] < 3e-5
    assert config.optim.weight_decay == 0
    assert [source.documents for source in describe_data(run.dir).sources] == [184, 16]


def test_a_hundred_very_short_rows_are_enough(base):
    for rows in chats(*[12] * 100), [{"text": f"row {number}"} for number in range(100)]:
        assert describe_data(None, base, write(rows)).steps >= 9


@pytest.mark.parametrize(
    ("ranks", "overrides", "expected"),
    [(1, [], 2), (2, [], 2), (4, [], 4), (2, ["train.micro_batch_size=4"], 8)],
)
def test_the_batch_depends_on_the_ranks_only_where_it_would_not_divide(
    base, ranks, overrides, expected
):
    plan = settled(base, write(chats(*[60] * 200)), *overrides, layout=Layout(ranks))
    assert plan.workload.batching.rows == plan.config.train.batch_size == expected


def test_a_deepspeed_files_accumulation_keeps_its_batch(base):
    layout = Layout(1, read_deepspeed({"gradient_accumulation_steps": 4}))
    assert (
        settled(base, write(chats(*[60] * 200)), layout=layout).workload.batching.accumulation == 4
    )


@pytest.mark.parametrize(
    ("lengths", "expected", "cut"),
    [
        ([400] * 50, 448, 0),
        ([*[30] * 199, 700], 704, 0),
        ([990] * 50, 1000, 0),
        ([*[30] * 199, 1500], 1000, 1),
        ([*[30] * 199, 5000], 128, 1),
    ],
)
def test_the_sequence_length_follows_the_conversations(base, lengths, expected, cut):
    data = write(chats(*lengths))
    assert settled(base, data).config.data.seq_len == expected
    assert sum(source.truncated for source in describe_data(None, base, data).sources) == cut


def test_a_sequence_holds_both_sides_of_a_pair(base):
    rows = [{"prompt": f"{n:04}", "chosen": "x" * 191, "rejected": "y" * 91} for n in range(50)]
    assert settled(base, write(rows), "objective.name=dpo").config.data.seq_len == 320
    with pytest.raises(UserError, match=r"50 of 50 pairs .* Raise data\.seq_len to 300"):
        settled(base, write(rows), "objective.name=dpo", "data.seq_len=299")


@pytest.mark.parametrize(
    ("lengths", "overrides", "message"),
    [
        ([*[30] * 197, 300, 301, 302], ["data.seq_len=256"], r"3 of 200 .* data\.seq_len to 302"),
        ([1200] * 50, [], "The model takes at most 1,000"),
        ([300] * 50, ["stages=[{step: 2, seq_len: 128}]"], "the sequence length, 128"),
    ],
)
def test_cutting_over_one_conversation_in_a_hundred_must_be_asked_for(
    base, lengths, overrides, message
):
    arguments = base, write(chats(*lengths)), *overrides
    with pytest.raises(UserError, match=message):
        moe_train.train(None, *arguments)
    assert settled(*arguments, "data.truncate=true").steps


def test_a_run_that_was_cutting_its_conversations_goes_on_so(base):
    command = base, write(chats(*[300] * 50)), "data.seq_len=64", "run.dir=run", *SILENT
    moe_train.train(None, *command, "train.steps=1", "data.truncate=true")
    assert moe_train.train(None, *command, "train.steps=2").step == 2


def test_eval_scores_long_answers_whole(base):
    model = base.partition("=")[2]
    write(chats(*range(300, 320)))
    whole = moe_train.evaluate(model, "rows.jsonl", seq_len=1000)["val/loss"]
    assert moe_train.evaluate(model, "rows.jsonl")["val/loss"] == pytest.approx(whole, rel=1e-5)
    write(chats(1200))
    with pytest.raises(UserError, match="give --seq-len 1000 to cut them"):
        moe_train.evaluate(model, "rows.jsonl")


def test_the_same_command_finds_and_resumes_a_run_that_was_fitted_to_its_data(base):
    command = base, write(chats(*[300] * 20)), "train.epochs=0.3", "checkpoint.every=2", *SILENT
    run = moe_train.train(None, *command, "checkpoint.keep=9")
    losses = series(run.dir, "train/loss")
    shutil.rmtree(run.dir / f"checkpoints/step-{run.step:06}")
    assert moe_train.train(None, *command, "checkpoint.keep=9").dir == run.dir
    assert series(run.dir, "train/loss") == losses


def test_a_resume_keeps_the_values_that_its_command_leaves_to_a_default(base):
    command = base, write(chats(*[60] * 200)), "checkpoint.every=2", *SILENT
    then = "train={steps: 4, batch_size: 4}", "optim={weight_decay: 0.1, warmup_steps: 20}"
    run = moe_train.train(None, *command, *then, "data={seq_len: 64, val_fraction: 0.02}")
    copy = copy_until(run.dir, 2).parent
    moe_train.train(None, *command, f"run.dir={copy}")
    assert series(copy, "train/loss") == series(run.dir, "train/loss")


def test_a_run_that_only_a_default_sets_apart_is_pointed_out(base, caplog):
    command = base, write(chats(*[60] * 40)), "train.steps=2", "checkpoint.every=1", *SILENT
    first = moe_train.train(None, *command, "optim.weight_decay=0.1")
    shutil.rmtree(first.dir / "checkpoints/step-000002")
    assert moe_train.train(None, *command).dir != first.dir
    assert (
        f"differs in optim.weight_decay. To resume that one, run: moe-train train {first.dir}"
        in (caplog.text)
    )


@pytest.fixture(scope="module")
def parent(corpus_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent") / "run"
    lora = "train={lora: {rank: 4, alpha: 3, targets: [attention]}, unfreeze: [norm], steps: 1}"
    model = f"model.pretrained={saved('qwen3_moe', wide=True)}", "model.quantize=nf4"
    data = f"data={{train: {corpus_file}, seq_len: 48, val_fraction: 0.01}}"
    moe_train.train(None, *model, lora, data, f"run.dir={folder}", *SILENT)
    return f"run.init_from={folder}"


def test_a_run_from_a_run_is_a_fine_tune_and_owes_nothing_to_the_tiny_preset(finished_run):
    config = load_config(None, f"run.init_from={finished_run.dir}")
    assert (config.optim.lr, config.optim.schedule) == (5e-5, "cosine")
    assert (config.train.epochs, config.data.seq_len) == (3, 32)


def test_a_run_from_a_run_keeps_the_parents_lora_and_quantisation(parent):
    config = load_config(None, parent)
    lora = config.train.lora
    assert (lora.rank, lora.alpha, lora.targets) == (4, 3, ["attention"])
    assert (config.model.quantize, config.train.unfreeze) == ("nf4", ["norm"])
    assert (config.optim.lr, config.data.seq_len) == (2e-4, 48)


def test_alpha_follows_another_rank(parent):
    lora = load_config(None, parent, "train.lora.rank=16").train.lora
    assert (lora.alpha, lora.targets) == (32, ["attention"])


@pytest.mark.parametrize(
    "override", ["train.lora.rank=0", "train.lora=null", "train.only_experts=[0]"]
)
def test_another_method_replaces_lora_and_what_goes_with_it(parent, override):
    config = load_config(None, parent, override)
    assert (config.train.lora.rank, config.model.quantize) == (0, None)
    assert config.train.unfreeze == []


def test_on_the_parents_data_a_run_holds_out_only_what_the_parent_did(parent, corpus_file):
    assert load_config(None, parent, f"data.train={corpus_file}").data.val_fraction == 0.01
    assert load_config(None, parent, "data.train=other.jsonl").data.val_fraction == 0.08


def test_longer_conversations_raise_the_parents_length(finished_run):
    plan = settled(f"run.init_from={finished_run.dir}", write(chats(*[100] * 30)))
    assert plan.config.data.seq_len > 100
    assert not plan.corpus.train["data"].packing(plan.config.data.seq_len).truncated


def test_what_a_run_takes_from_its_parent_is_saved(parent, corpus_file):
    run = moe_train.train(None, parent, f"data.train={corpus_file}", "train.steps=1", *SILENT)
    saved_config = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert saved_config["train"]["lora"]["rank"] == 4
    assert saved_config["data"]["seq_len"] == 48


class Diverge(moe_train.Callback):
    """Spoils the output matrix before step 4, so that the best step is the third."""

    def before_step(self, run):
        if run.step == 4:
            run._trainer.engine.model.lm_head.weight.data.mul_(50)


@pytest.mark.parametrize("length", [32, 16])
def test_no_stage_costs_the_best_checkpoint_before_it(quick, length):
    stage = f"stages=[{{step: 4, batch_size: 2, seq_len: {length}}}]"
    spoilt = stage, f"train={{steps: 6, callbacks: [{__name__}:Diverge]}}"
    run = moe_train.train(None, *quick, *spoilt, "eval.every=1", "checkpoint.keep=1")
    losses = series(run.dir, "val/loss")
    assert min(losses, key=losses.get) == 3
    best_since = min((4, 5, 6), key=losses.get)
    expected = {3, 6} if length == 32 else {3, best_since, 6}
    assert {int(path.name[5:]) for path in run.dir.glob("checkpoints/step-*")} == expected
