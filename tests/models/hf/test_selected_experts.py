"""Training some experts, against transformers' own routing and against masked gradients."""

import copy
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import moe_train
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.checkpoint.manifest import read_manifest
from moe_train.config.batching import Batching
from moe_train.config.run_folder import RunFolder
from moe_train.config.training import TrainConfig
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.errors import UserError
from moe_train.models.components import dissect
from moe_train.models.finetune.frozen_weights import set_experts_apart
from moe_train.models.hf.layer import adopt_layers
from moe_train.training import expert_selection
from moe_train.training.expert_selection import fewest
from tests.support.families import SIZES, assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until
from tests.support.models import assert_close
from tests.support.runs import series, status_of


@pytest.mark.parametrize(
    ("share", "expected"), [(0.1, [2]), (0.5, [2]), (0.51, [0, 2]), (1, [0, 2, 3])]
)
def test_the_fewest_that_carry_the_share(share, expected):
    assert fewest(torch.tensor([3.0, 0, 5, 2]), share) == expected


def test_the_choice_is_by_transformers_own_routing_weights_and_survives_a_resume(
    tuning, monkeypatch
):
    own = (
        f"model.pretrained={saved('mixtral')}",
        *tuning,
        "train.select_experts=0.5",
        "checkpoint.every=3",
    )
    run = moe_train.train(None, *own)
    config, model = moe_train.load_config(run.dir), stock(saved("mixtral"))
    stores = prepare_corpus(config.data, moe_train.load_tokenizer(run.dir)).train
    [batch] = Sampler(stores, config.data, Batching(1, 32, 1), 0).micro_batches(1, 0)
    given = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
    for layer, logits in enumerate(model(**given, output_router_logits=True).router_logits):
        best = logits[batch.valid.flatten()].softmax(1).topk(2)
        weights = best.values / best.values.sum(1, keepdim=True)
        totals = best.indices.flatten().bincount(weights.detach().flatten(), 4)
        assert config.train.selected_experts[layer] == fewest(totals, 0.5)

    wider = moe_train.train(run.dir / "config.yaml", "train.select_experts=1", "run.dir=wider").dir
    assert moe_train.load_config(wider).train.selected_experts[0] == [0, 1, 2, 3]
    assert moe_train.plan(run.dir).total_parameters == model.num_parameters()
    mean = moe_train.average(run.dir, wider, out="mean")
    assert moe_train.evaluate(mean)["val/loss"] < series(run.dir, "val/loss")[0]

    monkeypatch.setattr(expert_selection, "_most_used", None)
    cut_short = copy_until(run.dir, 3).parent
    assert_same_run(moe_train.train(None, *own, f"run.dir={cut_short}").dir, run.dir, 0)
    (run.dir / "status.json").unlink()
    shutil.rmtree(run.dir / "checkpoints/step-000005")
    assert moe_train.train(None, *own).dir == run.dir


def random_model(family):
    if family != "ergo":
        return stock(saved(family))
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **sizes))
    for name, weight in model.named_parameters():
        if "post_expert_norm" in name:  # it has a row for each expert
            weight.data.uniform_(0.5, 2)
    return model


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "ernie4_5_moe", "llama4_text", "ergo"])
@pytest.mark.parametrize("numbers", [[2], [1, 3]], ids=str)
def test_the_trained_experts_get_their_rows_of_transformers_gradients(family, numbers):
    ids = torch.arange(24).view(2, 12)
    theirs = random_model(family)
    ours = copy.deepcopy(theirs)
    adopt_layers(ours)
    set_experts_apart(ours, TrainConfig(only_experts=numbers))
    stacks = {name: name.replace(".selected", "") for name in dissect(ours).selected}
    for name, stack in stacks.items():
        ours.get_parameter(name).data = theirs.get_parameter(stack).data[numbers]
        ours.get_parameter(stack).requires_grad_(False)[numbers] = 0  # which must not be used
    for model in (ours, theirs):
        model(ids, labels=ids, use_cache=False).loss.backward()
    expected = {name: theirs.get_parameter(stack).grad[numbers] for name, stack in stacks.items()}
    assert any(gradient.any() for gradient in expected.values())
    assert_close({name: ours.get_parameter(name).grad for name in stacks}, expected, 1e-4)


@pytest.mark.parametrize("family", ["qwen2_moe", "ours"])
def test_both_keys_train_alike_with_no_state_for_the_other_experts(family, tuning, finished_run):
    start = f"run.init_from={finished_run.dir}"
    if family != "ours":
        start = f"model.pretrained={saved(family)}"
    common = start, *tuning, "optim={lr: 0.01, weight_decay: 0}"
    chosen = "{0: [2], 1: [0, 3]}"
    selected = moe_train.train(None, *common, f"train.selected_experts={chosen}", "run.dir=a").dir
    only = moe_train.train(None, *common, f"train.only_experts={chosen}", "run.dir=b").dir
    assert_same_run(selected, only, 0)
    assert not status_of(only)["alarms"]
    tensors = read_manifest(only / "checkpoints/step-000005").tensors
    moments = [entry for key, entry in tensors.items() if key.startswith("optimizer/exp_avg/")]
    assert sorted(entry.shape[0] for entry in moments) == [1, 1, 2, 2]
    moe_train.export(only, "out", dtype="fp32")
    assert_close(stock("out").state_dict(), moe_train.load_model(only, merge=True).state_dict(), 0)


def test_from_scratch_the_chosen_experts_start_as_they_would_in_the_whole_stack(quick):
    still = *quick, "train.steps=1", "optim.lr=0"
    some = moe_train.train(None, *still, "train.only_experts=[1, 3]").dir
    every = moe_train.train(None, *still).dir
    assert_same_logits(
        moe_train.load_model(some, merge=True), moe_train.load_model(every, merge=True)
    )


def test_saved_dynamics_have_the_trained_values_of_the_chosen_experts(tuning):
    stack = "model.layers.1.mlp.experts.down_proj"
    probing = "dynamics={enabled: true, modules: [model.layers.1.mlp]}"
    training = "train.only_experts=[1]", "optim.lr=0.01", probing
    run = moe_train.train(None, f"model.pretrained={saved('mixtral')}", *tuning, *training)
    trained = moe_train.load_model(run.dir, merge=True).state_dict()[stack]
    assert not trained.equal(stock(saved("mixtral")).get_parameter(stack))
    assert Dynamics(RunFolder(run.dir), 5)[f"weights/{stack}"].equal(trained)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "needs a trained model"),
        (("llama",), "needs a model that starts with experts"),
        (("mixtral", "train.lora.rank=2"), "says what trains"),
    ],
)
def test_what_it_cannot_serve_is_refused(overrides, message, tuning):
    own = [word if "=" in word else f"model.pretrained={saved(word)}" for word in overrides]
    with pytest.raises(UserError, match=message):
        moe_train.train(None, *tuning, *own, "train.select_experts=0.5")
