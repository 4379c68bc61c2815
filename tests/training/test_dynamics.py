"""What the probes save, and that they disturb nothing."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import moe_train
from moe_train.checkpoint.dynamics import Dynamics, saved_dynamics
from moe_train.cli import main
from moe_train.config.run_folder import RunFolder
from moe_train.data.corpus import prepare_corpus
from moe_train.data.packing import pack
from moe_train.engines.engine import Engine
from moe_train.training.dynamics import DynamicsRecorder
from tests.support.families import saved
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.models import assert_close
from tests.support.routing import KINDS
from tests.support.runs import status_of

PROBES = "dynamics={enabled: true, training_batch: true, rows: 3}"
SETTINGS = (
    *KINDS["everything"],
    "train={steps: 4, micro_batch_size: 1}",
    "checkpoint={every: 2, keep: 1, keep_best: false}",
    "optim={name: sgd, momentum: 0.5, lr: 0.3}",
    "balance={bias_rate: 0.01, scope: global}",
)
LAYOUTS = [
    "ddp",
    "fsdp",
    "zero0",
    "zero1",
    "zero2",
    "zero2_offload",
    "zero3",
    "zero3_offload",
    "zero2+ep2",
]


def tensors_of(run, step):
    dynamics = Dynamics(RunFolder(run), step)
    return {key: dynamics[key] for key in dynamics.index.tensors}


@pytest.mark.parametrize("layout", sampled([(name,) for name in LAYOUTS], [("zero3",)]))
def test_every_layout_saves_what_one_process_does_and_trains_as_without_probes(layout, quick):
    on, off = (train_on(layout, 2, None, *quick, *SETTINGS, *own) for own in ([PROBES], []))
    assert_same_run(on, off, 0)
    assert saved_dynamics(RunFolder(on)) == [2, 4]  # though step 2's checkpoint is gone
    assert_close(
        tensors_of(on, 2),
        tensors_of(train_on("single", 1, None, *quick, *SETTINGS, PROBES), 2),
        1e-4,
    )


FRAGILE = [
    ("model.dropout=0.1",),
    ("train.precision=fp16",),
    ("optim={name: muon, momentum: 0}",),
    ("train.activation_checkpointing=true",),
]


@pytest.mark.parametrize("own", sampled(FRAGILE, FRAGILE[:2]))
def test_losses_are_bit_identical_with_the_probes_on_and_off(own, quick):
    on, off = (
        train_on("single", 1, None, *quick, *SETTINGS, own, *probes) for probes in ([PROBES], [])
    )
    assert_same_run(on, off, 0)


def test_the_saved_tensors_are_those_of_a_plain_forward_and_backward(quick):
    own = "dynamics={enabled: true, rows: 2, modules: [layers.1.mlp, '*.0.*.o_proj']}"
    run = moe_train.train(None, *quick, own).dir
    found, model, seen = tensors_of(run, 5), moe_train.load_model(run), {"mlp": [], "gate": []}
    layer, tokenizer = model.model.layers[1].mlp, moe_train.load_tokenizer(run)
    layer.register_forward_hook(lambda _, __, output: seen["mlp"].append(output[0]))
    layer.gate.register_forward_hook(lambda _, __, record: seen["gate"].append(record.indices))
    ids, starts = found["probe/ids"], (found["probe/positions"] == 0).nonzero()[1:, 0]
    logits = torch.cat([model(part[None]).logits[0] for part in ids.tensor_split(starts)])
    assert_close(found["probe/activations/model.layers.1.mlp"], torch.cat(seen["mlp"]))
    assert torch.equal(found["probe/routes/1/0/0/indices"].long(), torch.cat(seen["gate"]))
    assert torch.equal(
        found["weights/model.layers.1.mlp.experts.down_proj"], layer.experts.down_proj
    )
    assert "probe/activations/model.layers.0.self_attn.o_proj" in found

    store = prepare_corpus(moe_train.load_config(run / "config.yaml").data).val["data"]
    batch = pack([(store, 0), (store, store.row_count(32) // 2)], 32)
    assert tokenizer.decode(batch.input_ids[batch.valid]) == tokenizer.decode(ids)
    torch.nn.functional.cross_entropy(logits, batch.targets[batch.valid]).backward()
    assert_close(
        found["probe/gradients/model.layers.1.mlp.experts.down_proj"], layer.experts.down_proj.grad
    )


def test_a_pretrained_model_with_adapters_is_probed_too(tuning):
    own = f"model.pretrained={saved('gpt_oss')}", "train.lora.rank=2", "dynamics.enabled=true"
    found = moe_train.analyze(moe_train.train(None, *tuning, *own).dir)
    gradients = [row["name"] for row in found.matrices if row["kind"] == "gradients"]
    assert gradients == [name for name in gradients if ".lora_" in name] != []
    assert [row["saturation"] for row in found.routing] == [1, 1]


def test_a_resume_forgets_the_dynamics_of_the_steps_that_it_redoes(quick):
    run = moe_train.train(None, *quick, "dynamics.enabled=true", "checkpoint.every=2").dir
    resumed = moe_train.train(copy_until(run, 2), "checkpoint.every=3").dir
    assert saved_dynamics(RunFolder(resumed)) == [2, 3, 5]


def test_a_module_that_matches_nothing_exits_2(quick, capsys):
    assert main(["train", *quick, "dynamics={enabled: true, modules: ffn}"]) == 2
    assert "the first block has model.layers.0.self_attn" in capsys.readouterr().err


def test_every_module_can_be_probed_within_the_micro_batch_size(quick, monkeypatch):
    own = "dynamics={enabled: true, rows: 6, modules: '*'}", "train.steps=1"
    whole = moe_train.train(None, *quick, *own, "train.batch_size=6", "optim.lr=1e-30").dir
    forward, sizes = Engine.forward, []
    monkeypatch.setattr(
        Engine, "forward", lambda *given: sizes.append(len(given[2].valid)) or forward(*given)
    )
    parts = moe_train.train(None, *quick, *own, "train.batch_size=2", "optim.lr=1e-30").dir
    assert max(sizes) == 2
    gradients = (
        {k: v for k, v in tensors_of(run, 1).items() if "gradients" in k} for run in (parts, whole)
    )
    assert_close(*gradients, 1e-4)


def test_a_probe_that_fails_does_not_cost_the_checkpoint(quick):
    with (
        patch.object(DynamicsRecorder, "save", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        moe_train.train(
            None, *quick, "dynamics.enabled=true", "run.dir=run", "checkpoint.keep_best=false"
        )
    assert moe_train.train("run/config.yaml", "log.report=true").step == 5
    assert status_of("run")["outcome"] == "finished"
    assert Path("run/report.html").exists()


def test_a_layer_whose_experts_no_token_reaches_is_reported(quick):
    own = "dynamics.enabled=true", "model.paths={enabled: true, force: fast}"
    assert "no expert" in moe_train.report(moe_train.train(None, *quick, *own).dir).read_text()
