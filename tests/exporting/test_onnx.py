import json
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch

import moe_train
from moe_train.cli import main
from tests.support import events
from tests.support.layouts import sampled

STIRRED = "model.init_std=0.2", "train.steps=1"
MODELS = {
    "softmax": "",
    "dense": "model.moe.experts=0",
    "sigmoid": (
        "model.moe={router: sigmoid, selection_groups: 2, shared_experts: 1};balance.bias_rate=0.1"
    ),
    "top_p": "model.moe.router=top_p;objective.name=masked",
    "mixed": (
        "model.moe.groups={a: {experts: 2, router: expert_choice}, b: {experts: 2, router: relu}};"
        "model.connections.kind=layers"
    ),
    "denoise": "objective.name=denoise;data={tokenizer: bits, vocab_size: null}",
}


def exported(run):
    assert moe_train.export(run, "out", format="onnx").difference < 1e-4
    assert b"/moe_train/" not in Path("out/model.onnx").read_bytes()
    return onnxruntime.InferenceSession("out/model.onnx")


@pytest.mark.parametrize("name", sampled([(name,) for name in MODELS], [("mixed",)]))
def test_text_matches_pytorch_at_other_sizes_and_routes(name, quick):
    run = moe_train.train(None, *quick, *STIRRED, *filter(None, MODELS[name].split(";"))).dir
    session, model = exported(run), moe_train.load_model(run)
    torch.manual_seed(0)
    # One token leaves some experts idle, and so does a row of one token repeated.
    for ids in (torch.tensor([[7]]), torch.full((1, 9), 3), torch.randint(60, (5, 40))):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["attention_mask"][1:, :3] = 0
        inputs |= {
            "top_p": {"masked": ids % 4 == 0},
            "denoise": {"noise_level": torch.rand(len(ids))},
        }.get(name, {})
        [logits] = session.run(None, {key: value.numpy() for key, value in inputs.items()})
        gaps = (torch.from_numpy(logits) - model(**inputs).logits)[inputs["attention_mask"] > 0]
        assert gaps.abs().max() < 1e-4


@pytest.mark.matrix
def test_events_go_in_and_come_out_in_their_own_units_as_predict_gives_them(quick, tmp_path):
    table = events.rows(3)[-5:]
    run = moe_train.train(
        None, *events.overrides(quick, events.write(tmp_path / "t.csv"), *STIRRED)
    ).dir
    session = exported(run)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])["columns"]
    inputs = {"attention_mask": np.ones((1, 5), np.int64)}
    for column, cells in zip(columns, list(zip(*table, strict=True))[2:], strict=True):
        codes = ["", None, *column["labels"]]
        inputs[f"input_{column['name']}"] = (
            np.array([cells], np.float64)
            if column["kind"] == "real"
            else np.array([[codes.index(cell) for cell in cells]])
        )
    action, amount = session.run(["predicted_action", "predicted_amount"], inputs)
    [row] = pq.read_table(
        moe_train.predict(run, events.write(tmp_path / "new.csv", table), "p.parquet")
    ).to_pylist()
    assert amount[0, -1] == pytest.approx(row["amount"], abs=1e-4 * columns[1]["std"])
    assert torch.from_numpy(action[0, -1]).softmax(0).max() == pytest.approx(
        row["action_probability"], abs=1e-4
    )


@pytest.mark.parametrize(
    ("own", "cause"),
    [("model.paths.enabled=true", "paths"), ("model.moe.router=hash", "the hash router")],
)
def test_what_it_cannot_express_is_refused(own, cause, quick, capsys):
    run = moe_train.train(None, *quick, own, "train.steps=1").dir
    assert main(["export", str(run), "out", "--format", "onnx"]) == 2
    assert f"cannot express {cause}" in capsys.readouterr().err
    assert not Path("out").exists()
