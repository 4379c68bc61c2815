"""A fused model beside the same one under transformers and peft alone, in fp32."""

import copy
import inspect
from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, MixtralForCausalLM

import moe_train
from tests.families import tiny
from tests.support.families import MOE, saved, stock
from tests.support.fusion import ON_OUR_OPS, adapted, gradients, kernels_run, lora_config
from tests.support.models import assert_close, ragged_batch, tiny_model

PADDED = ragged_batch()
IDS = PADDED["input_ids"]
PLAIN = {"input_ids": IDS, "labels": IDS}
POSITIONS = torch.tensor([0, 1, 2, 3, 4, 5, 6, 0, 0, 1, 2, 3]).expand_as(IDS)
BATCHES = {
    "plain": PLAIN,
    "padded": PADDED | {"num_items_in_batch": torch.tensor(77)},
    "padded on the left": {name: tensor.flip(1) for name, tensor in PADDED.items()},
    "scored on its padding": PADDED | {"labels": IDS},
    "packed": PLAIN | {"position_ids": POSITIONS, "use_cache": False},
    "with a cache, which joins documents": PLAIN | {"position_ids": POSITIONS, "use_cache": True},
    "already shifted": PLAIN | {"shift_labels": PADDED["labels"]},
    "with the auxiliary loss": PADDED | {"output_router_logits": True},
}


def pair(family="mixtral", **settings):
    """A model that was fused before it got its adapters, and one that was not."""
    models = moe_train.fuse(stock(saved(family))), stock(saved(family))
    return [adapted(model, **settings) for model in models]


@contextmanager
def without_pefts_arithmetic():
    """It adds an adapter to a stack by `baddbmm`."""
    with (
        patch("torch.baddbmm", side_effect=AssertionError),
        patch.object(peft.tuners.lora.Linear, "forward", side_effect=AssertionError),
    ):
        yield


def assert_same_step(fused, plain, batch=PLAIN):
    assert_close(gradients(fused, batch), gradients(plain, batch), tolerance=1e-4)


@pytest.mark.parametrize("family", [*MOE, "llama4_text", "ernie4_5_moe", "gemma2", "mistral"])
def test_the_loss_and_the_gradients_are_pefts(family):
    fused, plain = pair(family)
    assert fused.state_dict().keys() == plain.state_dict().keys()
    for batch in BATCHES.values():
        assert_same_step(fused, plain, batch)


@pytest.mark.matrix
@pytest.mark.parametrize("family", [name for name in tiny.families() if name != "diffusion_gemma"])
def test_every_family_keeps_its_loss_and_gradients(family):
    fused, plain = (tiny.stock(family, tiny.saved(family)) for _ in range(2))
    fused, plain = adapted(moe_train.fuse(fused)), adapted(plain)
    for batch in PADDED, BATCHES["packed"]:
        assert_same_step(fused, plain, batch)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gpt_oss"])
def test_without_adapters_every_weight_gets_transformers_gradient(family):
    assert_same_step(moe_train.fuse(stock(saved(family))), stock(saved(family)), BATCHES["packed"])


def test_our_own_model_takes_pefts_adapters_into_the_op():
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    fused, plain = (adapted(tiny_model(), target_parameters=stacks) for _ in range(2))
    moe_train.fuse(fused)
    with without_pefts_arithmetic():
        ours = gradients(fused, PADDED)
    assert_close(ours, gradients(plain, PADDED), tolerance=1e-4)


@pytest.mark.parametrize("order", ["before peft", "after peft", "twice", "copied"])
@pytest.mark.parametrize("batch", ["plain", "packed"])
def test_every_part_runs_on_our_ops_in_any_order(order, batch, caplog):
    model = stock(saved("granitemoe"))
    model = adapted(model if order == "after peft" else moe_train.fuse(model))
    if order in ("after peft", "twice"):
        assert moe_train.fuse(model) is model
    if order == "copied":
        model(**PLAIN)
        original, model = model, copy.deepcopy(model)
        original.to("meta")
    with kernels_run() as names, without_pefts_arithmetic():
        ours = gradients(model, BATCHES[batch])
    assert names >= ON_OUR_OPS | {"cross_entropy"}
    expected = gradients(adapted(stock(saved("granitemoe"))), BATCHES[batch])
    assert_close(ours, expected, tolerance=1e-4)
    assert "fuse leaves" not in caplog.text


def test_a_sliding_window_in_packed_documents_takes_our_attention():
    with kernels_run() as names:
        moe_train.fuse(stock(saved("mistral")))(**BATCHES["packed"])
    assert "attention" in names


@pytest.mark.parametrize(
    ("family", "warning"),
    [
        ("ernie4_5_moe", "own experts: they have another activation"),
        ("gemma2", "own loss: it does more to its logits than to scale them"),
        ("gpt_oss", "own attention: ours cannot serve this family's attention"),
    ],
)
def test_what_is_left_is_named_with_its_cause(family, warning, caplog):
    moe_train.fuse(stock(saved(family)))
    assert warning in caplog.text


@pytest.mark.parametrize(("family", "is_left"), [("dbrx", True), ("llama4", False)])
def test_experts_off_the_interface_are_named_if_they_are_left(family, is_left, caplog):
    moe_train.fuse(tiny.stock(family, tiny.saved(family)))
    assert ("is not on transformers' experts interface" in caplog.text) == is_left


def test_a_further_loss_on_the_logits_keeps_the_models_own_loss(caplog):
    class WithZLoss(MixtralForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            if output.loss is not None:
                output.loss = output.loss + 1e-2 * output.logits.logsumexp(-1).square().mean()
            return output

    fused, plain = (WithZLoss.from_pretrained(saved("mixtral")) for _ in range(2))
    assert_same_step(moe_train.fuse(fused), plain)
    assert "it has a loss of its own on the logits" in caplog.text


def test_experts_that_another_library_has_quantised_are_left(caplog):
    model = stock(saved("mixtral"))
    for layer in model.model.layers:
        layer.mlp.experts.down_proj_scale_inv = nn.Parameter(torch.ones(4, 1, 1))
    with kernels_run() as names:
        moe_train.fuse(model)(IDS)
    assert "own experts: they are quantised by another library" in caplog.text
    assert not any("experts" in name for name in names)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 1}},
        {"target_parameters": ["experts.down_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_parameters": None, "use_dora": True},
        {"target_parameters": None, "lora_dropout": 0.3},
        {"target_parameters": None, "lora_bias": True, "target_modules": ["q_proj", "lm_head"]},
        {"trainable_token_indices": [1, 2, 3]},
    ],
    ids=str,
)
def test_pefts_options_keep_their_meaning(settings):
    assert_same_step(*pair("qwen3_moe", **settings))


def test_two_active_adapters_add_up():
    models = pair()
    for model in models:
        model(**PLAIN)
        torch.manual_seed(1)
        model.add_adapter("other", lora_config(model.get_base_model(), init_lora_weights=False))
        model.base_model.set_adapter(["default", "other"])
    assert_same_step(*models)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    fused, plain = pair()
    fused.activation_checkpointing_enable({"use_reentrant": reentrant})
    fused.enable_input_require_grads()
    assert_same_step(fused, plain, BATCHES["packed"])


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_in_bf16_it_is_as_near_to_fp32_as_peft_is(weights, autocasts):
    def gradient(model, autocasts):
        for layer in model.model.layers:
            layer.mlp.gate.top_k = 4  # all of them, or a rounding would change a route
        model = adapted(model).train()
        with torch.autocast("cpu", enabled=autocasts):
            loss = model(**PLAIN).loss
        loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    exact = gradient(stock(saved("mixtral")).to(weights).float(), autocasts=False)
    fused = gradient(moe_train.fuse(stock(saved("mixtral")).to(weights)), autocasts)
    plain = gradient(stock(saved("mixtral")).to(weights), autocasts)
    assert (fused - exact).norm() < 1.5 * (plain - exact).norm() + 1e-5 * exact.norm()


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_the_adapter_switches_off_generates_saves_and_merges_as_pefts(family):
    fused, plain = (model.eval() for model in pair(family))
    expected = plain(IDS).logits
    assert_close(fused(**PLAIN).logits, expected, tolerance=1e-4)
    with fused.disable_adapter():
        assert_close(fused(IDS).logits, stock(saved(family))(IDS).logits, tolerance=1e-4)
    prompts = {name: PADDED[name].flip(1) for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(m.generate(**prompts, max_new_tokens=4) for m in (fused, plain)))

    fused.save_pretrained("adapter")
    reloaded = peft.PeftModel.from_pretrained(stock(saved(family)), "adapter")
    assert_close(reloaded(IDS).logits, expected)
    fused.merge_adapter()
    assert_close(fused(IDS).logits, expected, tolerance=1e-4)
    fused.unmerge_adapter()
    merged = fused.merge_and_unload()
    assert_close(merged(IDS).logits, expected, tolerance=1e-4)
    merged.save_pretrained("merged")
    assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, expected, 1e-4)


def test_only_a_training_call_for_the_loss_has_no_logits():
    fused, plain = moe_train.fuse(stock(saved("mixtral"))).train(), stock(saved("mixtral")).train()
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    assert fused(**PLAIN).logits is None
    expected = plain(**PLAIN).logits
    assert_close(fused(IDS).logits, expected, 1e-4)
    assert_close(fused(**PLAIN, return_dict=False)[1], expected, 1e-4)
    assert_close(fused.eval()(**PLAIN).logits, expected, 1e-4)
    with_logits = moe_train.fuse(stock(saved("mixtral")), loss=False).train()
    assert_close(with_logits(**PLAIN).logits, expected, 1e-4)
    with pytest.raises(moe_train.UserError, match="already fused with loss=True"):
        moe_train.fuse(fused, loss=False)


def test_a_loss_function_that_the_user_sets_later_is_the_one_that_runs():
    fused = moe_train.fuse(stock(saved("mixtral"))).train()
    fused.loss_function = lambda logits, *_, **__: logits.square().mean()
    assert_close(fused(**PLAIN).loss, stock(saved("mixtral"))(IDS).logits.square().mean())


@pytest.mark.parametrize("given", ["ibm-granite/granite", nn.Linear(2, 2)])
def test_anything_but_a_transformers_model_is_refused(given):
    with pytest.raises(moe_train.UserError, match="fuse takes a loaded transformers or peft model"):
        moe_train.fuse(given)
