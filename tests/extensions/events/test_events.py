import csv
import math
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import cross_entropy

import moe_train
from moe_train.cli import main
from moe_train.data.packing import as_batch
from moe_train.extensions.events.baselines import Cases, category_baseline, real_baseline
from moe_train.extensions.events.schema import Column, Schema
from moe_train.models.builder import backbone_config
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from tests.support import events
from tests.support.mlflow import only_run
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


def prepared(objective, context=0, settings="", step=1):
    data = f"data.events={{inputs: action, targets: [action, amount], {settings}}}"
    config = moe_train.load_config(None, "data.format=events", data, f"objective={{{objective}}}")
    batch = as_batch(
        {"input_ids": torch.zeros(1, 7).long(), "attention_mask": (torch.arange(7) < 6)[None]}
    )
    counted = torch.tensor([[-100] * context + [0] * (7 - context)])
    batch = batch._replace(targets=counted, answers={"values": torch.tensor([WINDOW])})
    objective = make_objective(config, backbone_config(config, 8, events=SCHEMA.model_dump()))
    with objective.at(step, 1):
        return objective.prepare(batch)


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
    assert wanted(prepared("name: masked, mask_rate: 0.5", step=0))[0] == "- 3 - - - - -"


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
    parts = [f"--data={events.write(tmp_path / f'{n}.csv', table[n::2])}" for n in range(2)]
    assert main(["predict", str(run.dir), *parts, "--out", "out.csv"]) == 0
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
    with pytest.raises(moe_train.UserError, match="reads action, amount, code"):
        moe_train.train(None, *settings, "data.events.inputs=code")


def test_a_pretrained_model_learns_a_new_column_from_whole_sequences(run, tuning, tmp_path):
    """The outcome shows only in a session's last event, and follows from its first."""
    table = [
        [f"s{s}", n, events.ACTIONS[s % 2], 1.5, "7", ["won", "lost"][s % 2] if n == 5 else "open"]
        for s in range(60)
        for n in range(6)
    ]
    path = events.write(tmp_path / "sessions.csv", table, [*events.HEADER, "status"])
    own = (
        f"run.init_from={run.dir}",
        "objective.name=final_value",
        "data.events.targets=status",
        "train.steps=30",
        "optim.lr=0.01",
    )
    tuned = moe_train.train(None, *events.overrides(tuning, path, *own))
    assert (tuned.metrics["val/accuracy_status"], tuned.metrics["val/classes_status"]) == (1, 2)
    assert moe_train.evaluate(tuned.dir)["val/loss"] == tuned.metrics["val/loss"]
    assert moe_train.train(tuned.dir / "config.yaml", "train.steps=31").step == 31


def test_data_with_nothing_to_score_is_refused_and_not_given_a_loss_of_0(run, quick, tmp_path):
    lone = events.write(tmp_path / "lone.csv", [[user, 1, "view", 1.5, ""] for user in "ab"])
    with pytest.raises(moe_train.UserError, match=r"validation data .* no action to predict"):
        moe_train.evaluate(run.dir, lone)
    short = events.write(
        tmp_path / "short.csv", [[u, n, "view", 1.5, ""] for u in range(9) for n in range(7)]
    )
    with pytest.raises(moe_train.UserError, match=r"training data gives objective.name=masked no"):
        moe_train.train(
            None, *events.overrides(quick, short, "objective.name=masked", "data.val_fraction=0.2")
        )


def test_the_data_command_shows_the_events_and_their_targets(tmp_path, capsys):
    table = [["a", 1, "NA", 1.5, "007"], ["a", 2, "view", "", "7"], ["a", 3, "NA", 2.5, ""]]
    assert (
        main(
            [
                "data",
                events.SETTINGS,
                f"data.train={events.write(tmp_path / 't.csv', table)}",
                "train.batch_size=1",
            ]
        )
        == 0
    )
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "  - action='NA' amount=1.5 code='007' -> [[action='view' code='7']]",
        "  - action='view' amount= code='7'",
    ]


def test_any_label_reaches_mlflow(quick, tmp_path):
    table = [["a", n, ["/home/", "a//b", "..", "é?"][n % 4], 1.5, ""] for n in range(60)]
    moe_train.train(
        None, *events.overrides(quick, events.write(tmp_path / "t.csv", table), "log.mlflow=true")
    )
    _, logged = only_run(f"sqlite:///{Path.cwd()}/runs/mlflow.db")
    assert (
        len([name for name in logged.data.metrics if name.startswith("val/predicted_action")]) == 4
    )


def test_a_trigger_that_never_occurs_exits_2(quick, tmp_path, capsys):
    own = events.overrides(quick, events.write(tmp_path / "t.csv"), f"objective={{{OCCURRENCE}}}")
    assert main(["train", *own]) == 2
    assert "objective.trigger_value has 'buy'" in capsys.readouterr().err
