import csv
import math
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import cross_entropy

import moe_train
from moe_train.cli import main
from moe_train.data.events.schema import Column, Schema
from moe_train.data.packing import as_batch
from moe_train.models.building import backbone_config
from moe_train.objectives import make_objective
from moe_train.objectives.event_baselines import Cases, category_baseline, real_baseline
from moe_train.objectives.objective import Objective
from tests.support import events
from tests.support.rigging import Scripted

NAN = math.nan
SCHEMA = Schema(
    columns=[
        Column(name="action", kind="category", labels=["view", "buy"], counts=[0, 0, 30, 10]),
        Column(name="amount", kind="real"),
    ],
    inputs=1,
)
# Six events and a place of padding. Code 3 is "buy".
WINDOW = [[2, 10], [3, 11], [2, NAN], [2, 13], [3, 14], [2, 15], [0, 0]]


def prepared(objective, context=0, settings=""):
    data = f"data.events={{inputs: action, targets: [action, amount], {settings}}}"
    config = moe_train.load_config(None, "data.format=events", data, f"objective={{{objective}}}")
    batch = as_batch(
        {"input_ids": torch.zeros(1, 7).long(), "attention_mask": (torch.arange(7) < 6)[None]}
    )
    counted = torch.tensor([[-100] * context + [0] * (7 - context)])
    batch = batch._replace(targets=counted, answers={"values": torch.tensor([WINDOW])})
    return make_objective(config, backbone_config(config, 8, events=SCHEMA.model_dump())).prepare(
        batch
    )


def wanted(batch):
    """For each target column, with a dash where a position is not scored."""
    columns = zip(*(batch.answers[key][0].T.tolist() for key in ("wanted", "weights")), strict=True)
    return [
        " ".join(f"{v:.0f}" if w else "-" for v, w in zip(*column, strict=True))
        for column in columns
    ]


OCCURRENCE = "name: next_occurrence, trigger_column: action, trigger_value: buy"


@pytest.mark.parametrize(
    ("objective", "context", "expected"),
    [
        ("name: causal", 0, ["3 2 2 3 2 - -", "11 - 13 14 15 - -"]),
        ("name: causal", 4, ["- - - 3 2 - -", "- - - 14 15 - -"]),
        ("name: final_value", 0, ["2 2 2 2 2 - -", "15 15 15 15 15 15 -"]),  # action is an input
        ("name: final_value", 4, ["- - - 2 2 - -", "- - - - 15 15 -"]),
        (OCCURRENCE, 0, ["3 3 3 3 - - -", "11 14 14 14 - - -"]),
        (OCCURRENCE, 3, ["- - 3 3 - - -", "- - 14 14 - - -"]),
    ],
)
def test_hand_worked_targets(objective, context, expected):
    batch = prepared(objective, context)
    assert wanted(batch) == expected
    assert batch.features["events"].tolist() == [[row[:1] for row in WINDOW]]


def test_a_hand_worked_masked_window(monkeypatch):
    script = Scripted(
        geometric=[3] * 3, choice=[1], permutation=[3], random=[0.9, 0.05, 0.15], integers=[1] * 7
    )
    monkeypatch.setattr(Objective, "generators", lambda *_: [script])
    batch = prepared("name: masked, mask_rate: 0.5", context=2)
    assert (
        batch.features["events"].flatten().tolist()
        == batch.input_ids[0].tolist()
        == [2, 0, 1, 2, 3, 2, 0]
    )
    assert batch.features["masked"][0].nonzero().tolist() == [[1]]
    assert wanted(batch) == ["- - 2 2 - - -", "- - - 13 - - -"]


@pytest.mark.parametrize(("given", "buy", "view"), [("balanced", 2, 2 / 3), ("{buy: 5}", 5, 1)])
def test_class_weights(given, buy, view):
    batch = prepared("name: causal", settings=f"class_weights: {{action: {given}}}")
    assert batch.answers["weights"][0, :2, 0].tolist() == pytest.approx([buy, view])


def cases(last, following):
    return Cases(*torch.tensor([last, following, [1] * len(last)]).double())


def test_baselines_match_a_hand_calculation():
    train = cases([0, 1, 0, 1, 0], [1, 0, 1, 0, 1])  # the unigram gives code 1 3.5 / 6
    assert category_baseline(train, cases([0], [1]), 2) == pytest.approx(
        -math.log((3 + 3.5 / 6) / 4)
    )
    assert category_baseline(train, cases([1], [1]), 2) == pytest.approx(-math.log(3.5 / 6))
    assert category_baseline(train, cases([NAN], [0]), 2) == pytest.approx(-math.log(2.5 / 6))
    assert real_baseline(train, cases([5, NAN], [6, 1])) == pytest.approx((1 + 0.4**2) / 2)
    assert real_baseline(train, cases([5], [1])) == pytest.approx(0.4**2)


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    own = (
        "train={steps: 150, batch_size: 16}",
        "optim.lr=0.02",
        "model.hidden_size=32",
        "data.events.weights.amount=3",
    )
    table = events.write(folder / "events.csv", events.rows(60))
    return moe_train.train(
        None,
        *events.overrides(quick, table, *own),
        "dynamics.enabled=true",
        f"run.dir={folder}/run",
    )


def test_the_model_beats_the_baseline_where_there_is_more_to_know_and_not_elsewhere(run):
    losses, baselines = (
        {name: run.metrics[f"val/{kind}_{name}"] for name in ("action", "amount", "code")}
        for kind in ("loss", "baseline_loss")
    )
    assert losses["action"] < baselines["action"] / 3
    assert losses["code"] > baselines["code"] - 0.05 > math.log(3) - 0.1
    assert run.metrics["val/loss"] == pytest.approx(
        losses["action"] + 3 * losses["amount"] + losses["code"]
    )
    assert sum(
        run.metrics[f"val/predicted_action/{label}"] for label in events.ACTIONS
    ) == pytest.approx(1)
    assert moe_train.evaluate(run.dir) == {
        "step": 150,
        **{k: v for k, v in run.metrics.items() if k.startswith("val/")},
    }
    assert "action=view" in moe_train.report(run.dir).read_text()


def test_the_loss_on_another_table_is_a_plain_loops(run, tmp_path):
    table = [["x", 1, "view", "", "7"], ["x", 2, "unseen", 20.5, "7"], ["x", 3, "NA", "", ""]]
    metrics = moe_train.evaluate(run.dir, events.write(tmp_path / "other.csv", table))
    model = moe_train.load_model(run.dir)
    action, amount, code = (schema := Schema(**model.config.events)).columns
    view, na, seven, paid = (
        *(2 + action.labels.index(x) for x in ("view", "NA")),
        2 + code.labels.index("7"),
        (20.5 - amount.mean) / amount.std,
    )
    logits = model(events=torch.tensor([[[view, NAN, seven], [1, paid, seven]]])).logits[0]
    assert metrics["val/loss_action"] == pytest.approx(
        cross_entropy(logits[:, schema.outputs(0)], torch.tensor([1, na])).item(), rel=1e-5
    )
    assert metrics["val/loss_amount"] == pytest.approx(
        (logits[0, schema.outputs(1)].item() - paid) ** 2, rel=1e-4
    )


def test_predict_gives_labels_and_units_and_no_formula(run, tmp_path):
    table = [
        [user, n, events.ACTIONS[(first + n // 2) % 4], 1000.0 * ((first + n // 2) % 4), "7"]
        for user, first in {"=1+1": 0, "-5": 2, "b": 1}.items()
        for n in range(6 + 8 * first)
    ]
    path = events.write(tmp_path / "new.csv", table)
    assert main(["predict", str(run.dir), "--data", str(path), "--out", "out.csv"]) == 0
    with Path("out.csv").open() as file:
        found = list(csv.DictReader(file))
    assert [(row["user"], row["action"]) for row in found] == [
        ("-5", "NA"),
        ("'=1+1", "'=buy"),
        ("b", "view"),
    ]
    assert [float(row["amount"]) for row in found] == pytest.approx([1000, 3000, 0], abs=400)
    assert pq.read_table(moe_train.predict(run.dir, path, "out.parquet"))["action"].to_pylist() == [
        "NA",
        "=buy",
        "view",
    ]
    assert main(["predict", str(run.dir), "--data", str(path), "--out", str(path)]) == 2
    with pytest.raises(moe_train.UserError, match="use moe-train predict"):
        moe_train.generate(run.dir)


@pytest.mark.parametrize("name", ["masked", "final_value"])
def test_a_sequences_row_does_not_depend_on_the_others_or_need_its_targets(name, quick, tmp_path):
    own = (
        f"objective.name={name}",
        "data.events={inputs: [action, amount], targets: code}",
        "data.val_fraction=0.4",
    )
    folder = moe_train.train(
        None, *events.overrides(quick, events.write(tmp_path / "all.csv"), *own)
    ).dir
    last = [row[:4] for row in events.rows() if row[0] == "u11"][:3]
    both = events.write(
        tmp_path / "both.csv", [row[:4] for row in events.rows(1)] + last, events.HEADER[:4]
    )
    alone = events.write(tmp_path / "alone.csv", last, events.HEADER[:4])
    for embeddings, columns in {True: 17, False: 3}.items():
        rows = [
            pq.read_table(
                moe_train.predict(folder, path, f"{path}{columns}.parquet", embeddings=embeddings)
            ).to_pylist()[-1]
            for path in (both, alone)
        ]
        assert len(rows[0]) == columns
        assert rows[0] == pytest.approx(rows[1], abs=1e-5)


def test_a_run_that_starts_from_another_keeps_its_vocabulary(run, tuning, tmp_path):
    other = events.write(tmp_path / "other.csv", events.rows(seed=1))
    settings = events.overrides(
        tuning, other, f"run.init_from={run.dir}", "objective.name=final_value"
    )
    started = moe_train.train(None, *settings)
    assert (
        moe_train.load_model(started.dir).config.events
        == moe_train.load_model(run.dir).config.events
    )
    with pytest.raises(moe_train.UserError, match="has the columns action, amount, code"):
        moe_train.train(None, *settings, "data.events.inputs=code")


def test_a_trigger_that_never_occurs_exits_2(quick, tmp_path, capsys):
    own = events.overrides(quick, events.write(tmp_path / "t.csv"), f"objective={{{OCCURRENCE}}}")
    assert main(["train", *own]) == 2
    assert "objective.trigger_value has 'buy'" in capsys.readouterr().err
