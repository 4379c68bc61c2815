"""transformers' gated delta nets on our ops, against the same layers on their own code."""

import copy
import re
from functools import partialmethod
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import moe_train
from moe_train.models.hf import delta_net
from moe_train.models.hf.delta_net import DESIGNS, fuse_delta_nets, fused_delta_nets
from moe_train.models.isolation import Isolation, isolation_of
from tests.families.shrinking import shrunk
from tests.families.tiny import saved, stock
from tests.support.layouts import sampled
from tests.support.models import NO_LOSSES
from tests.support.runs import series

FAMILIES = "qwen3_5_moe", "qwen3_next", "olmo_hybrid", "qwen4_moe"
FAMILIES += "qwen3_5", "lara_mini", "qwen4", "qwen4_exp"
EACH_DESIGN = sampled([(name,) for name in FAMILIES], [(name,) for name in FAMILIES[:4]])
IDS = torch.arange(160).view(2, 80)
POSITIONS = torch.tensor([[*range(3), *range(77)], [*range(70), *range(10)]])
DOCUMENTS = IDS.flatten().split([3, 77, 70, 10])


def layers_of(family):
    """Return a layer with transformers' code, its copy with ours, and their config."""
    config = shrunk(transformers.CONFIG_MAPPING[family]).get_text_config()
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    [kind] = [getattr(module, name) for name in DESIGNS if hasattr(module, name)]
    torch.manual_seed(0)
    theirs = kind(config, 0)
    theirs.A_log.data.uniform_(-4, 0)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = copy.deepcopy(theirs)
    fuse_delta_nets(ours)
    assert fused_delta_nets(ours) == [ours]
    return theirs, ours, config


def test_every_gated_delta_net_of_transformers_has_a_design():
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    sources = (path.read_text(encoding="utf-8") for path in files)
    pattern = re.compile(r"^class (\w+GatedDeltaNet)\(", re.MULTILINE)
    assert {name for source in sources for name in pattern.findall(source)} == DESIGNS.keys()


@pytest.mark.parametrize("family", EACH_DESIGN)
def test_packed_documents_get_the_outputs_and_gradients_that_each_gets_alone(family):
    theirs, ours, config = layers_of(family)
    hidden, upstream = torch.randn(2, 2, 80, config.hidden_size)
    parts = hidden.requires_grad_().flatten(0, 1).split([3, 77, 70, 10])
    expected = torch.cat([theirs(part[None])[0] for part in parts]).view_as(hidden)
    actual = ours(hidden, document_bounds=torch.tensor([0, 3, 80, 150, 160], dtype=torch.int32))
    results = [
        (output, *torch.autograd.grad(output, [hidden, *layer.parameters()], upstream))
        for output, layer in ((actual, ours), (expected, theirs))
    ]
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("family", EACH_DESIGN)
@torch.no_grad()
def test_a_cache_takes_padded_prompts_and_steps_and_gives_tokens_back(family):
    *layers, config = layers_of(family)
    prompt, step, guesses, last = torch.randn(2, 9, config.hidden_size).split([2, 1, 4, 2], 1)
    results = []
    for layer in layers:
        cache = transformers.DynamicCache(config=config)
        outputs = [layer(prompt, cache, torch.tensor([[0, 1], [1, 1]])), layer(step, cache)]
        cache.activate_past_recording(recurrent_states_to_keep=3)
        outputs.append(layer(guesses, cache))
        cache.layers[0].crop(-3)
        outputs.append(layer(last, cache))
        results.append([*outputs, cache.get_recurrent_state(0), cache.layers[0].get_seq_length()])
    torch.testing.assert_close(*results)


def test_a_cache_of_packed_documents_is_refused():
    _, ours, config = layers_of("qwen3_next")
    bounds = torch.tensor([0, 2, 5], dtype=torch.int32)
    cache = transformers.DynamicCache(config=config)
    with pytest.raises(ValueError, match="use_cache=False"):
        ours(torch.ones(1, 5, config.hidden_size), cache, cu_seq_lens_q=bounds)


def test_a_layer_with_another_activation_keeps_its_own_code():
    theirs, _, _ = layers_of("qwen3_next")
    theirs.activation = "gelu"
    fuse_delta_nets(theirs)
    assert not fused_delta_nets(theirs)


def next_token_loss(model, batch):
    return model(**batch, labels=batch["input_ids"].where(batch["position_ids"] > 0, -100)).loss


@pytest.mark.parametrize("options", [{}, {"loss": next_token_loss}], ids=["ours", "own loss"])
def test_train_step_takes_packed_documents_in_one_pass(options):
    model = stock("qwen3_next", saved("qwen3_next"))
    with torch.no_grad():
        logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in DOCUMENTS])
    expected = cross_entropy(logits, torch.cat([ids[1:] for ids in DOCUMENTS])).item()
    shapes = []
    model.model.norm.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]))
    batch = {"input_ids": IDS, "position_ids": POSITIONS}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    result = moe_train.train_step(model, batch, optimizer, balance=NO_LOSSES, **options)
    assert result.loss == pytest.approx(expected, abs=1e-5)
    assert shapes[-1] == IDS.shape


def test_a_loaded_model_that_was_only_lent_the_ops_is_not_taken_to_have_them(corpus_file):
    model = moe_train.load_model(saved("qwen3_next"), merge=True)
    moe_train.evaluate(model, corpus_file, seq_len=64)
    assert not fused_delta_nets(model)
    assert isolation_of(model) is Isolation.SEQUENCES


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("qwen3_5_moe", "attention (native), delta rule (native)"), ("gpt_oss", "attention (native)")],
)
def test_a_run_keeps_its_documents_packed_on_the_native_kernels(family, kernels, tuning, capsys):
    moe_train.train(None, f"model.pretrained={saved(family)}", *tuning, "train.steps=1")
    summary = " ".join(capsys.readouterr().out.split())
    assert kernels in summary
    assert "documents packed" in summary


SETTINGS = [
    ("train.lora={rank: 2, targets: [all-linear]}",),
    ("train={lora: {rank: 2, targets: [all-linear]}, activation_checkpointing: true}",),
    ("train={lora: {rank: 2, targets: [all-linear]}}", "model={quantize: int8, offload: disk}"),
    ("train.compile=true",),
]


@pytest.mark.parametrize("settings", sampled([(own,) for own in SETTINGS], [(SETTINGS[1],)]))
def test_a_run_learns_as_on_transformers_own_layers(settings, tuning, monkeypatch):
    overrides = f"model.pretrained={saved('qwen3_next')}", *tuning, "data.seq_len=64"
    overrides += "optim={name: sgd, lr: 0.02}", "balance.load=0", "train.steps=3", *settings
    untuned = partialmethod(torch.nn.Module.compile, backend="aot_eager")  # Inductor takes minutes
    monkeypatch.setattr(torch.nn.Module, "compile", untuned)
    actual = moe_train.train(None, *overrides)
    monkeypatch.setattr(delta_net, "DESIGNS", {})
    expected = moe_train.train(None, *overrides, "train.compile=false", "run.dir=plain")
    for name in ("train/loss", "val/loss", "grad/other"):
        assert series(actual.dir, name) == pytest.approx(series(expected.dir, name), rel=1e-4)
