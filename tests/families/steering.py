"""Routes and steering in one family. The expected values are those of transformers' own models."""

import copy
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.moe.routed_layer import block_number
from moe_train.tools.prune.smaller import SmallerModel
from tests.families.tiny import auto_class, saved, stock, text_part
from tests.support.families import assert_same_logits, logits_of

IDS = torch.arange(40) * 7 % 251
_TOP_K = r'("(?:num_experts_per_tok(?:en)?|moe_k|moe_top_?k|top_k_experts)": )\d+'
# `prune` refuses these, or in JetMoE also cuts the attention's experts.
_CUT_BY_HAND = "deepseek_v4", "inkling_mm_model", "jetmoe", "longcat_flash", "zaya"
_EXPERT_COUNTS = 4, 5, 6  # with the choices that are no routed expert


def check_steering(family):
    """Check what `load_model` gives, and transformers' own model with all its modalities."""
    folder = saved(family)
    ours = moe_train.load_model(folder)
    theirs = auto_class(family).from_pretrained(folder, experts_implementation="eager")
    unsteered = logits_of(stock(family, folder))
    routes = moe_train.routes(ours, IDS)
    _check_routes(family, routes)
    with tempfile.TemporaryDirectory() as scratch:
        _check_top_k(family, (ours, theirs), Path(scratch, "edited"))
        _check_ablation(family, (ours, theirs), routes, Path(scratch, "pruned"))
    _check_bias(ours, routes)
    assert logits_of(text_part(theirs)).equal(unsteered)


def _check_routes(family, routes):
    """They are what transformers hands to its experts, or else follow from its routers' logits."""
    model = stock(family, saved(family))
    handed = {}

    def note(number, indices, weights):
        handed.setdefault(number, []).append((indices.where(weights != 0, -1), weights))

    def note_arguments(number, _, args, kwargs):
        note(number, *[*args, *kwargs.values()][1:3])

    def note_logits(number, router, _, output):
        largest, indices = output[-1].topk(router.top_k)
        note(number, indices, largest.sigmoid() if family == "llama4" else largest.softmax(1))

    for name, module in model.named_modules():
        number = block_number(name)
        if family in ("jetmoe", "llama4") and name.endswith(("mlp.router", "forward.router")):
            module.register_forward_hook(partial(note_logits, number))
        elif hasattr(module, "has_gate") or type(module).__name__ == "DbrxExperts":
            module.register_forward_pre_hook(partial(note_arguments, number), with_kwargs=True)
    with torch.no_grad():
        model(input_ids=IDS[None], use_cache=False)
    assert list(handed) == routes.layers
    for place, passes in enumerate(handed.values()):
        indices, weights = (torch.cat(field, 1) for field in zip(*passes, strict=True))
        expected = _by_expert(indices, weights)
        actual = _by_expert(routes.indices[:, place], routes.weights[:, place])
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def _by_expert(indices, weights):
    return torch.zeros(len(IDS), 5).scatter_add_(1, indices + 1, weights)


def _check_top_k(family, models, folder):
    """The logits are those of a model whose config has that number."""
    if family in ("phimoe", "zaya"):
        with pytest.raises(moe_train.UserError, match="always chooses"):
            moe_train.steering(models[0], experts_per_token=3).__enter__()
        return
    top_k = 1 if family == "deepseek_v4" else 3
    edited = _with_top_k(family, top_k, folder)
    for model in models:
        with moe_train.steering(model, experts_per_token=top_k):
            assert_same_logits(text_part(model), edited, 1e-4)


def _with_top_k(family, top_k, folder):
    shutil.copytree(saved(family), folder)
    if family == "jetmoe":  # whose config's number also sets that of the attention heads
        model = stock(family, folder)
        for layer in model.model.layers:
            layer.mlp.router.top_k = top_k
        return model
    path = folder / "config.json"
    settings, edits = re.subn(_TOP_K, rf"\g<1>{top_k}", path.read_text())
    assert edits
    path.write_text(settings)
    tensors = load_file(folder / "model.safetensors")
    tables = {key: x[:, :top_k].contiguous() for key, x in tensors.items() if "tid2eid" in key}
    save_file(tensors | tables, folder / "model.safetensors", {"format": "pt"})
    return stock(family, folder)


def _check_ablation(family, models, routes, folder):
    """The logits are those of the model without each layer's busiest expert."""
    busiest = {
        number: int((routes.indices[:, place].flatten() + 1).bincount(minlength=5)[1:].argmax())
        for place, number in enumerate(routes.layers)
    }
    if family in _CUT_BY_HAND:
        busiest = {max(busiest): busiest[max(busiest)]}
        pruned = _without_expert_in_last_layer(family, *busiest.values())
    else:
        kept = {number: _all_but(expert, 4) for number, expert in busiest.items()}
        folder.mkdir()
        SmallerModel(TransformersSource(str(saved(family))), 0.75, False).write(folder, kept)
        pruned = stock(family, folder)
    for model in models:
        with moe_train.steering(model, ablate={number: [x] for number, x in busiest.items()}):
            assert_same_logits(text_part(model), pruned, 1e-4)


def _without_expert_in_last_layer(family, expert):
    model = stock(family, saved(family))
    modules = (module for name, module in model.named_modules() if "attention" not in name)
    *_, block = (module for module in modules if {"gate", "router"} & module._modules.keys())
    for module in block.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.ndim and len(tensor) in _EXPERT_COUNTS:
                tensor.data = tensor.data[_all_but(expert, len(tensor))]
        if hasattr(module, "config"):
            module.config = copy.deepcopy(module.config)
        for owner in [module, *filter(None, [getattr(module, "config", None)])]:
            for name, value in vars(owner).items():
                if re.search("experts$|classes$", name) and value in _EXPERT_COUNTS:
                    vars(owner)[name] = value - 1
    return model


def _all_but(expert, experts):
    return torch.tensor([other for other in range(experts) if other != expert])


def _check_bias(model, routes):
    """A bias brings an expert more tokens, and its opposite fewer."""
    last = routes.layers[-1]
    loads = []
    for bias in (-30, 30):
        steered = moe_train.routes(model, IDS, steer={last: {1: bias}})
        loads.append(int((steered.indices[:, -1] == 1).sum()))
    assert loads[0] < len(IDS) / 2 < loads[1]
