"""Whatever a run does with a published format, it does as on transformers' dequantised model."""

import copy
import logging
from pathlib import Path

import pytest
import torch
import transformers

import moe_train
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.config.run_folder import RunFolder
from moe_train.data.tokenizer import named_tokenizer
from moe_train.errors import UserError
from moe_train.inference.loaded_source import open_model
from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_source
from moe_train.models.finetune.lora import import_peft
from moe_train.models.finetune.narrow_weights import read_by_the_family
from moe_train.models.held_weights import encodings
from moe_train.training import kernels
from tests.support import quantized
from tests.support.families import assert_same_logits, logits_of, saved, stock
from tests.support.layouts import assert_same_run, sampled, train_on
from tests.support.new_tokens import chat_tokenizer, write_chats
from tests.support.pairs import dpo_settings, pairs
from tests.support.published import dequantized, published
from tests.support.runs import series

LORA = "train.lora.rank=2"
EXPERTS = "gate_up_proj", "down_proj"
ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"


@pytest.fixture
def settings(tuning):
    return *tuning, "train={steps: 2, precision: fp32}", "optim={name: sgd, lr: 0.1}"


def plain_copy(folder):
    """The folder that transformers saves of its dequantised model."""
    theirs = dequantized(folder)
    config = copy.deepcopy(theirs.config)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.load_state_dict(theirs.state_dict())
    model.save_pretrained("plain")
    named_tokenizer("bytes").save_pretrained("plain")
    return Path("plain").absolute()


def codes_in(run):
    """The kind of code of each quantised weight of a run's model, by the end of its name."""
    return {
        name.removesuffix(".weight").removesuffix(".base_layer").split(".")[-1]: own.format.codes
        for name, own in encodings(moe_train.load_model(run)).items()
    }


# The family in FP8, the run's settings, and the weights that stay in FP8.
JOBS = {
    "unfrozen": ("qwen3_moe", (LORA, "train.unfreeze=[attention]"), EXPERTS),
    "selected experts": ("qwen3_moe", ("train.only_experts=[0, 3]",), EXPERTS + ATTENTION),
    "full": ("qwen3_moe", (), ()),
    "experts off the op": ("ernie4_5_moe", (LORA,), (*EXPERTS, *ATTENTION, "gate_proj", "up_proj")),
    "upcycled": ("qwen3", (LORA, "model.moe={experts: 4, expert_size: 32}"), ATTENTION),
}


@pytest.mark.parametrize("job", sampled([(job,) for job in JOBS], [("selected experts",)]))
def test_what_stays_frozen_stays_encoded_and_the_run_is_the_same(job, settings):
    family, own, encoded = JOBS[job]
    folder = quantized.as_fp8(saved(family, torch.bfloat16, wide=True), Path("fp8").absolute())
    bases = folder, plain_copy(folder)
    ours, plain = (moe_train.train(None, f"model.pretrained={x}", *settings, *own) for x in bases)
    assert codes_in(ours.dir) == dict.fromkeys(encoded, "e4m3")
    assert_same_run(ours.dir, plain.dir)


@pytest.mark.matrix
@pytest.mark.parametrize("own", [(LORA,), (LORA, "train.unfreeze=[norm]"), ()])
def test_dpos_reference_is_the_published_model(own, settings):
    data = *dpo_settings(pairs(20), pairs(6, 1)), *own
    bases = published("mxfp4"), plain_copy(published("mxfp4"))
    ours, plain = (moe_train.train(None, f"model.pretrained={x}", *settings, *data) for x in bases)
    assert_same_run(ours.dir, plain.dir)


@pytest.mark.matrix
@pytest.mark.parametrize("own", [(), ("train.lora.rank=4",)], ids=["continued", "merged"])
def test_a_child_starts_where_its_parent_ended(own, settings):
    parent = moe_train.train(None, f"model.pretrained={published('mxfp4')}", *settings, LORA).dir
    child = moe_train.train(None, f"run.init_from={parent}", *settings, *own).dir
    assert series(child, "val/loss")[0] == pytest.approx(series(parent, "val/loss")[2], abs=1e-5)
    assert codes_in(child) == ({} if own else dict.fromkeys(EXPERTS, "e2m1"))


@pytest.mark.parametrize(
    ("family", "extra"),
    sampled(
        [(family, extra) for family in ("mixtral", "qwen3_moe") for extra in (1, 3)],
        [("mixtral", 1)],
    ),
)
def test_tokens_train_beside_a_quantised_embedding_and_output_matrix(family, extra, settings):
    """One more token has a spare row. Three make the matrices grow, which decodes them."""
    source = saved(family, torch.bfloat16, wide=True)
    folder = quantized.as_fp8(source, Path("fp8").absolute(), (4, 32), r"embed_tokens|lm_head")
    plain = quantized.rewritten(source, Path("plain").absolute(), "embed|lm_head", _as_in_fp8, None)
    tokenizer = chat_tokenizer("larger", *("<a>", "<b>", "<c>")[:extra])
    own = f"data={{train: {write_chats()}, tokenizer: {tokenizer}}}", LORA
    bases = folder, plain
    ours, theirs = (moe_train.train(None, f"model.pretrained={x}", *settings, *own) for x in bases)
    assert ("embed_tokens" in codes_in(ours.dir)) == (extra == 1)
    assert_same_run(ours.dir, theirs.dir)


def _as_in_fp8(key, weight):
    codes, scales = quantized.fp8_blocks(weight, (4, 32))
    return {key: (codes.float() * quantized.spread(scales, (4, 32), weight.shape)).bfloat16()}


@pytest.mark.parametrize(
    ("form", "quantize", "experts", "attention", "said"),
    [
        ("mxfp4", "nf4", "e2m1", "nf4", "leaves 4 weights"),
        ("fp8", "nf4", "nf4", "nf4", "rounds 12 weights"),
        pytest.param("fp8", "int8", "e4m3", "e4m3", "leaves 12 weights", marks=pytest.mark.matrix),
    ],
)
def test_quantize_rounds_only_what_has_more_bits_and_the_kernels_are_checked_on_that(
    form, quantize, experts, attention, said, settings, caplog, monkeypatch
):
    checked, rank_backends = set(), kernels.rank_backends

    def note_encodings(*arguments):
        checked.update(encoding.format.codes for encoding in arguments[-1])
        return rank_backends(*arguments)

    monkeypatch.setattr(kernels, "rank_backends", note_encodings)
    caplog.set_level(logging.INFO)
    own = f"model={{pretrained: {published(form)}, quantize: {quantize}}}", "train.steps=1"
    run = moe_train.train(None, *settings, *own, LORA).dir
    assert codes_in(run) == dict.fromkeys(EXPERTS, experts) | dict.fromkeys(ATTENTION, attention)
    assert caplog.text.count(f"model.quantize={quantize} {said}") == 1
    assert checked == {experts}


@pytest.mark.parametrize(
    "layout", sampled([(x,) for x in ("single", "zero3", "fsdp", "zero2+ep2")], [("single",)])
)
def test_the_dynamics_have_the_decoded_weights(layout, settings):
    own = f"model.pretrained={published('mxfp4')}", LORA, "dynamics.enabled=true", "train.steps=1"
    saved_dynamics = Dynamics(RunFolder(train_on(layout, 2, None, *settings, *own)), 1)
    theirs = dequantized(published("mxfp4")).state_dict()
    for stack in EXPERTS:
        name = f"model.layers.1.mlp.experts.{stack}"
        assert saved_dynamics[f"weights/{name}"].float().equal(theirs[name])


def test_a_weight_that_the_familys_own_code_looks_at_is_found():
    model = materialize(open_source(saved("mixtral")), plain=True)
    assert not read_by_the_family(model)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("deepseek_v32", num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_config(config)
    indexer = model.model.layers[0].self_attn.indexer
    assert read_by_the_family(model) == {indexer.weights_proj.weight}


def test_a_loaded_model_can_be_copied_cast_and_saved():
    model = moe_train.load_model(published("fp8"), dtype="fp32")
    theirs = dequantized(published("fp8"))
    assert len(encodings(model)) == 12
    assert_same_logits(copy.deepcopy(model), theirs)
    model.save_pretrained("saved")
    assert transformers.AutoConfig.from_pretrained("saved").dtype == torch.bfloat16
    assert_same_logits(stock("saved"), theirs, 0)

    rounded = logits_of(model.bfloat16())
    assert rounded.dtype == torch.bfloat16
    assert (rounded - logits_of(theirs)).norm() < 0.1 * logits_of(theirs).norm()
    with pytest.raises(UserError, match=r"is quantised.*merge=True"):
        logits_of(model.type(torch.float32))  # which casts integers too


@pytest.mark.matrix
def test_peft_adapts_a_loaded_models_quantised_matrices():
    peft = import_peft()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    bases = moe_train.load_model(published("fp8"), dtype="fp32"), dequantized(published("fp8"))
    adapted = []
    for base in bases:
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(base, copy.deepcopy(config)))
    assert_same_logits(*adapted)
    merged = materialize(open_model(adapted[0]), plain=True)
    assert_same_logits(merged, adapted[1], 1e-4)
