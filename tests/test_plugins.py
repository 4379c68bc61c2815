"""Users' classes on every seam. Those that examples/my_parts.py has are used from there."""

import math
from pathlib import Path

import pytest
import torch

import moe_train
import my_parts
from moe_train.checkpoint.dynamics import saved_dynamics
from moe_train.cli import main
from moe_train.config.run_folder import RunFolder
from moe_train.data.corpus import prepare_corpus
from moe_train.data.packing import pack
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.models import assert_close
from tests.support.runs import series, status_of

OURS = "tests.support.plugins"
ALL_KINDS = (
    "model.moe={router: 'my_parts:CosineRouter', expert: 'my_parts:GeluExperts'}",
    "model.init_std=0.2",
    "balance.extra.indecision={class: 'my_parts:Indecision', weight: 0.3}",
    "objective={name: 'my_parts:Smoothed', args: {smoothing: 0.2}}",
    "optim={name: 'my_parts:AveragedSGD', args: {beta: 0.5}, lr: 0.1}",
    "train.callbacks={class: 'my_parts:StopAtLoss', args: {target: 0}}",
    "train={steps: 4, batch_size: 8}",
    "checkpoint.every=2",
    "data.val_max_bytes=300",
)


@pytest.fixture(scope="module")
def cases(quick, tuning, finished_run):
    pairs = (
        f"run.init_from={finished_run.dir}",
        f"objective={{name: '{OURS}:Preference', args: {{reference: {finished_run.dir}}}}}",
        f"optim={{name: '{OURS}:RowNormalised', lr: 0.01, args: {{eps: 0.1}}}}",
    )
    return {"all kinds": (*quick, *ALL_KINDS), "pairs": (*tuning, *pairs, *ALL_KINDS[-3:])}


@pytest.fixture(scope="module")
def alone(cases, tmp_path_factory):
    return {
        name: train_on("single", 1, None, *own, f"run.dir={tmp_path_factory.mktemp('run')}")
        for name, own in cases.items()
    }


MOVES = [("ddp", "zero3"), ("zero2+ep2", "single"), ("zero3", "fsdp"), ("zero2", "ddp")]


@pytest.mark.parametrize(
    ("case", "first", "then"),
    sampled(
        [(case, *move) for case in ("all kinds", "pairs") for move in MOVES],
        [("all kinds", *MOVES[0]), ("all kinds", *MOVES[1]), ("pairs", *MOVES[2])],
    ),
)
def test_a_run_matches_one_process_and_resumes_on_another_layout(case, first, then, cases, alone):
    run = train_on(first, 2, None, *cases[case], "train.micro_batch_size=2", "run.dir=run")
    assert_same_run(run, alone[case])
    assert_same_run(train_on(then, 2, copy_until(run, 2)), alone[case])


def test_an_objective_that_adds_sequences_is_probed_and_analysed(cases):
    probes = "dynamics={enabled: true, training_batch: true}"
    run = moe_train.train(None, *cases["pairs"], probes).dir
    assert saved_dynamics(RunFolder(run)) == [2, 4]
    moe_train.analyze(run)


def test_each_part_is_logged_and_stored(alone):
    run = alone["all kinds"]
    losses = list(series(run, "train/loss").values())
    lowest = [min(losses[:n]) for n in range(1, 5)]
    assert list(series(run, "train/lowest_loss").values()) == lowest
    assert 0 < series(run, "aux/indecision")[1] < 0.75
    assert series(run, "aux/total")[1] == pytest.approx(
        sum(
            w * series(run, f"aux/{k}")[1]
            for k, w in {"load": 0.01, "z": 0.001, "indecision": 0.3}.items()
        )
    )
    assert not series(run, "train/perplexity")
    assert isinstance(moe_train.load_model(run).model.layers[0].mlp.experts, my_parts.GeluExperts)
    assert moe_train.generate(run, "1", max_new_tokens=2).startswith("1")
    assert moe_train.export(run, "out").needs_import == "the experts my_parts:GeluExperts"


def test_onnx_refuses_own_experts(quick):
    run = moe_train.train(None, *quick, "model.moe.expert=my_parts:GeluExperts", "train.steps=1")
    with pytest.raises(moe_train.UserError, match="cannot express the experts"):
        moe_train.export(run.dir, "onnx", format="onnx")


def test_an_objectives_loss_and_tallies_are_means_over_its_terms(alone):
    run = alone["all kinds"]
    [store] = prepare_corpus(moe_train.load_config(run).data).val.values()
    batch = pack([(store, number) for number in range(store.row_count(32))], 32)
    inputs = {"position_ids": batch.position_ids, "use_cache": False}
    logits = moe_train.load_model(run)(batch.input_ids, **inputs).logits[batch.valid]
    targets, metrics = batch.targets[batch.valid], moe_train.evaluate(run)
    logs = logits.log_softmax(1)
    expected = -(0.8 * logs[range(len(logs)), targets] + 0.2 * logs.mean(1)).mean()
    assert metrics["val/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["val/accuracy"] == pytest.approx((logits.argmax(1) == targets).float().mean())


def test_a_loss_over_pairs_starts_at_log_2_against_its_own_starting_model(alone):
    losses = series(alone["pairs"], "train/loss")
    assert losses[1] == pytest.approx(math.log(2), abs=1e-6)
    assert losses[4] != losses[1]


def test_own_experts_take_lora_and_train_in_part(alone, tuning):
    start = moe_train.load_model(alone["all kinds"]).model.layers[0].mlp.experts
    own = *tuning, f"run.init_from={alone['all kinds']}", "train.steps=2"
    for choice, moved in {
        "lora={rank: 2, targets: up}": [1, 1, 1, 1],
        "only_experts=2": [0, 0, 1, 0],
    }.items():
        run = moe_train.train(None, *own, f"train.{choice}")
        after = moe_train.load_model(run.dir, merge=True).model.layers[0].mlp.experts
        assert (after.up != start.up).flatten(1).any(1).tolist() == moved
        assert torch.equal(after.down, start.down) == choice.startswith("lora")


def test_experts_that_get_no_token_still_give_every_input_a_gradient():
    experts = moe_train.MoE(4, 2, expert=my_parts.GeluExperts).experts
    assert not experts.up_bias.any()
    hidden, weights = torch.ones(3, 4, requires_grad=True), torch.ones(3, 1, requires_grad=True)
    experts(hidden, torch.full((3, 1), 2), weights).sum().backward()
    for tensor in (hidden, weights, *experts.parameters()):
        assert_close(tensor.grad, torch.zeros_like(tensor))


def test_a_built_in_class_by_its_full_name_is_the_built_in_kind():
    config = moe_train.load_config(None, "objective.name=moe_train.objectives.masked:Masked")
    assert config.objective.name == "masked"


def test_arguments_are_typed_and_survive_a_stored_config(alone):
    given = "optim.args={a: 1e-3, b: [1, -2], c: True, d: 007, e: text, f: null}"
    typed = {"a": 0.001, "b": [1, -2], "c": True, "d": "007", "e": "text", "f": None}
    assert repr(moe_train.load_config(None, given).optim.args) == repr(typed)
    assert moe_train.load_config(alone["all kinds"]).train.callbacks[0].args == {"target": 0}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optim.name=adam", "choose from adamw, muon, sgd, or name your own"),
        ("optim.name=torch.optim:Adafactor", "subclass moe_train.MatrixOptimizer"),
        ("optim.name=torch.optim:LBFGS", "cannot step a weight"),
        ("optim.name=torch.optim:ASGD", "numbers that differ between parameters"),
        ("optim.name=torch.optim:Rprop", "set optim.weight_decay=0"),
        (f"optim.name={OURS}:Counting", "state that a checkpoint cannot hold"),
        ("optim={name: 'torch.optim:Adamax', eps: 0.1}", "set optim.args.eps"),
        ("optim={name: 'torch.optim:Adamax', args: {beta: 1}}", "argument 'beta'"),
        ("optim.args.lr=1", "set optim.lr"),
        ("objective.name=my_parts:Indecision", "must be a subclass of moe_train.Objective"),
        ("objective.name=nowhere:Loss", "cannot import nowhere:Loss"),
        (f"objective.name={OURS}:Unreduced", "return the sum"),
        (f"objective.name={OURS}:Averaged", "not their mean"),
        (f"objective.name={OURS}:Uncounted", "must be a tensor"),
        (f"objective.name={OURS}:WithHead", "head gets gradients"),
        ("train.callbacks=[{class: 'my_parts:StopAtLoss', args: {targt: 1}}]", "'targt'"),
        ("objective.args.beta=1", "has no effect"),
        (f"model.moe.expert={OURS}:LooseExperts", "shared.weight in"),
        ("balance.extra.z={class: 'a:B', weight: 1}", "would clash"),
        ("balance.extra.mine.class=a:B", "balance.extra.mine.weight is missing"),
        ("balance.extra.mine={clas: 'a:B', weight: 1}", "nearest is balance.extra.mine.class"),
        (f"balance.extra.mine={{class: '{OURS}:PerToken', weight: 1}}", "must be one number"),
        ("train.callbacks=my_parts:StopAtLoss", "argument: 'target'"),
        (f"train.callbacks={OURS}:Unsaveable", "must be JSON"),
    ],
)
def test_a_faulty_part_exits_2_and_names_the_cause(override, cause, quick, capsys):
    assert main(["train", *quick, override]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Adamax", "Adagrad", "NAdam", "RMSprop"])
def test_torchs_own_optimizers_resume_bit_for_bit(name, quick):
    own = f"optim.name=torch.optim:{name}", "checkpoint.every=3"
    run = train_on("single", 1, None, *quick, *own)
    assert_same_run(train_on("single", 1, copy_until(run, 3)), run, tolerance=0)


def test_a_callback_hears_of_each_event_and_one_rank_can_stop_all(quick):
    own = f"train.callbacks={{class: '{OURS}:Diary', args: {{stop_at: 3}}}}", "checkpoint.every=2"
    run = train_on("zero3", 2, None, *quick, *own, "run.dir=run")
    first = ["start(0) 0", "step 1", "step 2", "save(True) 2", "step 3"]
    first += ["evaluation(True) 3", "save(True) 3", "end 3"]
    assert [Path(run, f"diary-{n}").read_text().splitlines() for n in range(2)] == [first, first]
    assert (status_of(run)["outcome"], status_of(run)["reason"]) == ("finished", "enough")
    assert list(series(run, "first_logit")) == [1, 2, 3]
    train_on("single", 1, run)
    assert Path(run, "diary-0").read_text().splitlines()[len(first)] == "start(3) 3"
