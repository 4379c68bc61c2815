"""peft's adapters on tiny models, and what shows that `fuse` has taken effect."""

import re
from contextlib import contextmanager

import peft
import torch
from torch import nn

from moe_train.models.held_weights import gathered_shape
from moe_train_kernels import native

ON_OUR_OPS = {"experts_forward", "experts_backward", "rms_norm", "attention", "attention_backward"}


def lora_config(model, **settings):
    """On attention's and the dense layers' matrices, the routers and the experts."""
    linear = {
        re.escape(name.removesuffix(".base_layer"))
        for name, module in model.named_modules()
        if type(module) is nn.Linear and re.search(r"((?<!out)_proj|Wqkv)(\.base_layer)?$", name)
    }
    weights = {name.replace(".base_layer", ""): x for name, x in model.named_parameters()}
    stacks = {
        ".".join(name.split(".")[-2:])
        for name, weight in weights.items()
        if (len(gathered_shape(weight)) == 3 and ".experts." in name)
        or name.endswith("mlp.gate.weight")
    }
    targets = {
        "target_modules": "|".join(sorted(linear)) or None,
        "target_parameters": sorted(stacks) or None,
    }
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **targets, **settings})


def adapted(model, **settings):
    """With factors that are not zero, and the same at each call."""
    model = peft.get_peft_model(model, lora_config(model, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def gradients(model, batch):
    """By name, with the loss."""
    torch.manual_seed(0)
    model.zero_grad()
    loss = model.train()(**batch).loss
    loss.backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach(), **trained}


@contextmanager
def kernels_run():
    """Gives the names of the C++ kernels that run meanwhile."""
    names = set()
    with native.observed(lambda call: names.add(call.name)):
        yield names
