import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import moe_train
from moe_train.cli import main
from tests.support.families import saved, stock


def test_counts_are_those_of_a_real_run_and_its_checkpoint(finished_run):
    plan = moe_train.plan(finished_run.dir / "config.yaml")
    model = moe_train.load_model(finished_run.dir)
    assert plan.total_parameters == sum(p.numel() for p in model.parameters()) == 18_160
    assert plan.active_parameters == 18_160 - 2 * 2 * 3 * 16 * 16
    files = finished_run.dir.glob("checkpoints/step-000006/*.safetensors")
    assert plan.checkpoint_bytes == pytest.approx(sum(f.stat().st_size for f in files), rel=0.05)


def test_flops_are_those_that_torch_counts_in_stock_transformers():
    config = Qwen3MoeConfig(
        vocab_size=2048,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        experts_implementation="eager",
        attn_implementation="eager",
    )
    with FlopCounterMode(display=False) as counter:
        Qwen3MoeForCausalLM(config)(torch.arange(128)[None]).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # Eager attention also multiplies the half that the causal mask removes.
    expected = (counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2) / 128
    assert moe_train.plan("tiny").flops_per_token == expected


@pytest.mark.parametrize(
    ("train", "learns"),
    [
        ("freeze: [attention, experts]", lambda name: "proj" not in name),
        ("freeze: [embedding, attention, router, experts, norm]", lambda name: "lm_head" in name),
    ],
)
def test_frozen_weights_cost_what_torch_counts_for_them(train, learns, tuning):
    model = stock(saved("mixtral"))
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(learns(name))
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(32)[None]).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    expected = (counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2) / 32
    own = f"model.pretrained={saved('mixtral')}", f"train={{{train}}}"
    assert moe_train.plan(None, *tuning, *own).flops_per_token == pytest.approx(expected, abs=8)


def test_lora_costs_four_flops_a_frozen_weight_and_six_for_a_token_s_own_adapters(tuning):
    plan = moe_train.plan(
        None, *tuning, f"model.pretrained={saved('mixtral')}", "train.lora.rank=2"
    )
    # In and out of q, k, v and o, and of two experts' gate with up, and down.
    adapted = [(16, 16), (16, 8), (16, 8), (16, 16), *[(16, 48), (24, 16)] * 2]
    frozen = 2 * (sum(a * b for a, b in adapted) + 16 * 4) + 16 * 260  # routers, and the output
    adapters = 2 * sum(2 * (a + b) for a, b in adapted)
    assert plan.flops_per_token == 4 * frozen + 6 * adapters + 6 * 2 * 16 * 32
    assert plan.active_parameters == frozen + adapters + 16 * 260 + 5 * 16  # embedding and norms


def test_a_model_far_beyond_this_machine_is_planned_with_the_textbook_sharding():
    plan = moe_train.plan("large", "model.layers=160", ranks=64, device="cuda")
    size, memory = plan.total_parameters, plan.memory
    assert size > 60e9
    # Bytes per parameter of weights, gradients and AdamW in mixed precision: 2, 2 and 12.
    # Where gradients accumulate over micro-batches, they are in fp32.
    assert memory["zero1"][:3] == pytest.approx([2 * size, 4 * size, 12 * size / 64])
    assert memory["zero3"][:3] == pytest.approx([2 * size / 64, 4 * size / 64, 12 * size / 64])
    assert memory["zero3"].total < memory["zero2"].total < memory["zero1"].total
    assert memory["zero2+ep64"].weights < memory["zero2"].weights / 10


def test_so_is_one_whose_matrices_the_system_would_not_even_reserve():
    width, sizes = 10**6, "model={layers: 1, heads: 2, kv_heads: 2, mlp_size: 4, moe: {experts: 0}}"
    plan = moe_train.plan(None, sizes, f"model.hidden_size={width}")
    # Attention, the MLP, the embedding and the output, three norms, and Q's and K's of half width.
    assert plan.total_parameters == 4 * width**2 + (3 * 4 + 2 * 2048 + 3 + 1) * width
    with pytest.raises(moe_train.UserError, match="no tensor can have the shape"):
        moe_train.plan(None, "model.moe.expert_size=1e18")


def test_the_command_prints_the_json_that_deepspeed_would_get(capsys):
    arguments = ["plan", "tiny", "train.micro_batch_size=2", "--ranks", "4", "--deepspeed", "zero3"]
    assert main(arguments) == 0
    out = capsys.readouterr().out
    assert "3,876,224 total, 1,123,712 active" in out
    settings = json.loads(out[out.index("{") :])
    assert (settings["gradient_accumulation_steps"], settings["zero_optimization"]["stage"]) == (
        2,
        3,
    )
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["deepspeed"] == settings
