"""The linear layers of a model that decodes."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import moe_train
from moe_train.models.decoding import fused_projections
from moe_train.models.finetune.lora import adapters_rewound
from moe_train_kernels import native
from tests.support.families import saved

IDS = torch.tensor([[5, 17, 101]])


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A peft model whose adapted layers have biases, and its folder."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(saved("qwen2_moe"))
    targets = ["q_proj", "v_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False)
    folder = tmp_path_factory.mktemp("adapter")
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder)
    return model, folder


@torch.no_grad()
def test_an_adapted_layer_is_one_kernel_call_with_pefts_result(adapted):
    peer, folder = adapted
    model = moe_train.load_model(folder)
    calls = []
    with fused_projections(model):
        torch.testing.assert_close(model(IDS).logits, peer(IDS).logits)
        with native.observed(calls.append), torch.profiler.profile() as profile:
            model.model.layers[0].self_attn.q_proj(torch.ones(1, 16))
    assert len(calls) == 1
    assert not [event for event in profile.events() if event.name.endswith(("mm", "add"))]
    assert not [module for module in model.modules() if "forward" in vars(module)]


@torch.no_grad()
def test_rewound_adapters_and_hooks_inside_an_adapted_layer_still_count(adapted):
    peer, folder = adapted
    model = moe_train.load_model(folder)
    with peer.disable_adapter():
        without = peer(IDS).logits
    with fused_projections(model):
        with adapters_rewound(model):
            torch.testing.assert_close(model(IDS).logits, without)
        for name, module in model.named_modules():
            if name.endswith("lora_B.default"):
                module.register_forward_hook(lambda _, __, output: 0 * output)
        torch.testing.assert_close(model(IDS).logits, without)


def test_gradients_still_reach_the_weights():
    model = moe_train.load_model(saved("qwen2_moe"))
    with fused_projections(model):
        model(IDS).logits.sum().backward()
    assert model.lm_head.weight.grad.any()
