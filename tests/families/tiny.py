"""Finds every MoE family of the installed transformers, and saves it tiny, as the hub has it."""

import functools
import os
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from moe_train.data.tokenizer import named_tokenizer
from tests.families.shrinking import shrunk

_HAS_EXPERTS = re.compile(r"^class \w*(Experts|MoE|Moe(Block|MLP)|SparseMoe)\w*\(nn", re.MULTILINE)


@functools.cache
def _has_experts(model_type):
    module = model_type_to_module_name(model_type)
    files = (Path(transformers.__file__).parent / "models" / module).glob("modeling_*.py")
    return any(_HAS_EXPERTS.search(path.read_text(encoding="utf-8")) for path in files)


def _wraps_experts(model_type):
    """Whether its default text model is another family's MoE."""
    if "text_config" not in CONFIG_MAPPING[model_type].sub_configs:
        return False
    try:
        return _has_experts(CONFIG_MAPPING[model_type]().get_text_config().model_type)
    except (ImportError, ValueError):  # its vision part needs another package
        return False


@functools.cache
def families():
    """A `model_type` for each, which is the wrapper's if it has one."""
    wrappers = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    found = [name for name in wrappers if _has_experts(name) or _wraps_experts(name)]
    found += filter(_has_experts, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    by_module = {}
    for name in sorted(found, key=lambda name: (name not in wrappers, len(name))):
        by_module.setdefault(model_type_to_module_name(name), name)
    return sorted(by_module.values())


def is_wrapper(family):
    return family in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES


def auto_class(family):
    if is_wrapper(family):
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


@functools.cache
def saved(family):
    """Its folder, with the byte tokenizer. Tests must copy it before they change it."""
    config = shrunk(CONFIG_MAPPING[family])
    with torch.device("meta"):
        size = auto_class(family).from_config(shrunk(type(config))).num_parameters()
    if size > 2e7:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(family).from_config(config, dtype=torch.float32)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.match(
                r"talker\..*\.mlp\.(experts|gate)\.", name
            ):  # transformers leaves them unset
                tensor.zero_()
            # Or a lost tensor of zeros or ones would go unseen.
            if tensor.is_floating_point() and (tensor.requires_grad or not tensor.any()):
                tensor += 0.05 * torch.randn_like(tensor)
            elif tensor.ndim == 2 and not tensor.any():  # a table of each token's experts
                tensor += torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]]
    folder = Path(os.environ["MOE_TRAIN_CACHE"], "tiny", family)
    model.save_pretrained(folder)
    named_tokenizer("bytes").save_pretrained(folder)
    return folder


def stock(family, folder):
    """As transformers loads it, down to the part that takes text."""
    options = {"experts_implementation": "eager", "dtype": torch.float32}
    model = auto_class(family).from_pretrained(folder, **options)
    return text_part(model)


def text_part(model):
    """Omni models take no text alone."""
    return (
        model
        if model.get_output_embeddings() is not None
        else next(
            getattr(model, name) for name in ("thinker", "language_model") if hasattr(model, name)
        )
    )
