"""Under transformers' Trainer and TRL's, with their models and ours."""

from unittest.mock import patch

import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl.trainer.utils import create_model_from_path

import moe_train
from moe_train.data.tokenizer import named_tokenizer
from moe_train.models.transformer.routed_lm import register_auto_classes
from tests.support.families import saved, stock
from tests.support.layouts import sampled
from tests.support.models import (
    ALL_LOSSES,
    assert_close,
    ragged_batch,
    step_gradients,
    tiny_model,
    weights_of,
)
from tests.support.ranks import run_ranks

BATCH = ragged_batch()
ONE_STEP = {
    "output_dir": "out",
    "max_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "optim": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": 0,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "activation_checkpointing": True,
    "use_cpu": True,
    "disable_tqdm": True,
}
MODELS = {
    "ours": tiny_model,
    "mixtral": lambda: stock(saved("mixtral")),
    "glm4_moe": lambda: stock(saved("glm4_moe")),
}


def train(model, *callbacks, batch=BATCH, **arguments):
    rows = [{name: tensor[n] for name, tensor in batch.items()} for n in range(8)]
    arguments = TrainingArguments(**ONE_STEP | arguments)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))
    trainer.train()
    return trainer.state.log_history[0]


def direct_count(model):
    """Of what each layer's experts are given in one plain pass, without padding."""
    counts, valid = [], BATCH["attention_mask"].bool().flatten()

    def count(_, arguments):
        counts.append(arguments[1][valid].flatten().bincount(minlength=4).tolist())

    experts = (module for name, module in model.named_modules() if name.endswith(".experts"))
    hooks = [module.register_forward_pre_hook(count) for module in experts]
    model(input_ids=BATCH["input_ids"], attention_mask=BATCH["attention_mask"])
    for hook in hooks:
        hook.remove()
    return counts


class Integration(TrainerCallback):
    """Stands before ours in the list, as those of `report_to` do."""

    def on_log(self, args, state, control, logs, **_):
        self.first = getattr(self, "first", dict(logs))


@pytest.mark.parametrize("name", MODELS)
def test_under_checkpointing_the_counts_are_a_direct_counts_and_training_is_unchanged(name):
    model, plain, callback = MODELS[name](), MODELS[name](), moe_train.RoutingCallback()
    expected, before, integration = direct_count(model), weights_of(model), Integration()
    logs = train(model, integration, callback, max_grad_norm=0.01)
    assert callback.result.routing.counts.tolist() == expected
    assert logs["moe/max_load"] == pytest.approx(max(max(c) * 4 / sum(c) for c in expected))
    assert integration.first["moe/max_load"] == logs["moe/max_load"]
    assert logs["grad/total"] == pytest.approx(logs["grad_norm"])
    train(plain, max_grad_norm=0.01)
    assert_close(weights_of(model), weights_of(plain), tolerance=0)
    steps = [(before[n] - p).norm() for n, p in weights_of(plain).items() if ".gate." in n]
    assert logs["grad_clipped/router"] == pytest.approx(torch.stack(steps).norm().item(), rel=1e-2)


def test_lora_on_the_routers_and_experts_hides_nothing():
    model, callback = MODELS["mixtral"](), moe_train.RoutingCallback()
    expected = direct_count(model)
    stacks = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks)
    train(peft.get_peft_model(model, lora), callback, label_names=["labels"])
    assert callback.result.routing.counts.tolist() == expected


@pytest.mark.parametrize(
    ("model", "rate", "name"),
    [
        (lambda: tiny_model("balance.bias_rate=0.25"), None, "selection_bias"),
        (MODELS["glm4_moe"], 0.25, "e_score_correction_bias"),
    ],
)
def test_the_selection_bias_moves_against_the_load(model, rate, name):
    model = model()
    bias, counts = getattr(model.model.layers[-1].mlp.gate, name), torch.tensor(direct_count(model))
    expected = bias + 0.25 * (counts[-1].float().mean() - counts[-1]).sign()
    train(model, moe_train.RoutingCallback(rate))
    assert_close(bias, expected)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_our_model_takes_train_steps_step_with_the_configs_auxiliary_losses(accumulation):
    # Each token but the last has a label, and the sequences are as long, so both weigh them alike.
    batch = dict.fromkeys(["input_ids", "labels"], BATCH["input_ids"])
    model = tiny_model(*(f"balance.{name}={weight}" for name, weight in ALL_LOSSES.items()))
    before, gradients = (
        weights_of(model),
        step_gradients(tiny_model(), batch, balance=ALL_LOSSES)[1],
    )
    sizes = {"gradient_accumulation_steps": accumulation}
    train(model, batch=batch, per_device_train_batch_size=8 // accumulation, **sizes)
    assert_close(weights_of(model), {name: before[name] - gradients[name] for name in before})


def test_with_uneven_labels_accumulation_changes_nothing():
    split, whole = (tiny_model("balance.load=1") for _ in range(2))
    train(split)
    train(whole, per_device_train_batch_size=8, gradient_accumulation_steps=1)
    assert_close(weights_of(split), weights_of(whole))


def test_output_router_logits_follows_transformers_convention():
    model = tiny_model("balance={load: 0.5, z: 0}")
    plain = model(**BATCH, output_router_logits=False)
    assert "aux_loss" not in plain
    assert model.eval()(**BATCH).loss == plain.loss
    output = model(**BATCH, output_router_logits=True)
    assert [logits.shape for logits in output.router_logits] == [(96, 4)] * 2
    assert_close(output.loss, plain.loss + model.config.router_aux_loss_coef * output.aux_loss)
    assert model.config.router_aux_loss_coef == 0.25
    assert model.train()(**BATCH).loss == output.loss
    assert torch.equal(model(**BATCH, return_dict=False)[1], plain.logits)


@pytest.mark.parametrize("name", ["ours", "mixtral"])
def test_trl_logs_the_routing_and_applies_a_load_balancing_loss(name):
    model, callback = MODELS[name](), moe_train.RoutingCallback()
    expected, lengths = direct_count(model), BATCH["attention_mask"].sum(1)
    rows = [
        {"input_ids": ids[:n].tolist()} for ids, n in zip(BATCH["input_ids"], lengths, strict=True)
    ]
    tokenizer = named_tokenizer("bytes")
    tokenizer.pad_token = tokenizer.eos_token = tokenizer.bos_token = "!"  # in a vocabulary of 50
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**ONE_STEP, bf16=False),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[callback],
    )
    trainer.train()
    assert callback.result.routing.counts.tolist() == expected
    assert {"aux_loss", "moe/entropy"} <= trainer.state.log_history[0].keys()


def on_two_ranks(deepspeed):
    from moe_train.engines.zero.private import prepare_start

    settings = {"gradient_accumulation_steps": 2}
    if deepspeed:
        prepare_start()
        zero = {"zero_optimization": {"stage": deepspeed, "reduce_bucket_size": 2000}}
        sizes = dict.fromkeys(["train_batch_size", "gradient_accumulation_steps"], "auto")
        settings |= {"deepspeed": zero | sizes | {"zero_allow_untested_optimizer": True}}
    model, callback = tiny_model("balance.bias_rate=0.25"), moe_train.RoutingCallback()
    train(model, callback, **settings)
    return callback.result.routing.counts.tolist(), model.model.layers[0].mlp.gate.selection_bias


@pytest.mark.parametrize("deepspeed", sampled([(0,), (2,), (3,)], [(0,)]))
def test_two_ranks_count_the_global_batch_and_move_the_bias_alike(deepspeed):
    expected = direct_count(tiny_model())
    (counts, bias), other = run_ranks(2, on_two_ranks, deepspeed)
    assert counts == other[0] == expected
    assert bias.any()
    assert torch.equal(bias, other[1])


def test_under_peft_no_state_moves_that_the_adapter_would_lack():
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(tiny_model("balance.bias_rate=0.25"), lora)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    train(model, moe_train.RoutingCallback(), label_names=["labels"])
    assert_close(dict(model.named_buffers()), before, tolerance=0)
    with pytest.raises(ValueError, match="drop bias_rate"):
        train(model, moe_train.RoutingCallback(0.1), label_names=["labels"])


def test_a_model_with_the_global_scope_balances_by_sequence_in_its_own_loss():
    with pytest.warns(UserWarning, match="using sequence"):
        loss = tiny_model("balance.scope=global")(**BATCH).loss
    assert loss == tiny_model()(**BATCH).loss


def test_in_training_mode_our_model_keeps_its_tuple_and_compiles_whole():
    model = tiny_model()
    loss, _ = model(**BATCH, return_dict=False, use_cache=False)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(**BATCH).loss, loss)
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(**BATCH).loss.backward()


def test_trl_loads_our_model_from_its_folder():
    register_auto_classes()
    tiny_model().save_pretrained("saved")
    assert_close(weights_of(create_model_from_path("saved")), weights_of(tiny_model()))


def _masked(model, rows):
    return model.model(input_ids=rows["input_ids"], attention_mask=rows["attention_mask"])[0]


def _in_halves_beside_a_reference(model, rows):
    halves = [{name: tensor[[n]] for name, tensor in rows.items()} for n in range(2)]
    hidden = torch.cat([_masked(model, half) for half in halves])
    with torch.no_grad():
        reference = model.model(input_ids=rows["input_ids"].flip(1))[0]
    return hidden - reference


def _with_a_square_mask(model, rows):
    mask = rows["attention_mask"].bool()
    causal = torch.ones(mask.shape[1], mask.shape[1]).tril().bool()
    return model.model(rows["input_ids"], causal & mask[:, None, None])[0]


@pytest.mark.parametrize("inside_the_model", [True, False])
@pytest.mark.parametrize("hidden", [_masked, _in_halves_beside_a_reference, _with_a_square_mask])
def test_padding_is_left_out_when_a_trainer_calls_the_backbone(hidden, inside_the_model):
    model, callback = MODELS["mixtral"](), moe_train.RoutingCallback(diag_steps=1)
    expected = direct_count(model)

    def loss(rows):
        return hidden(model, rows).square().mean()

    class Calling(Trainer):
        def compute_loss(self, model, inputs, **_):
            if not inside_the_model:
                return loss(inputs)
            with patch.object(model, "forward", lambda: loss(inputs)):
                return model()

    rows = [{name: tensor[n] for name, tensor in BATCH.items()} for n in range(8)]
    Calling(model, TrainingArguments(**ONE_STEP), train_dataset=rows, callbacks=[callback]).train()
    assert callback.result.routing.counts.tolist() == expected
