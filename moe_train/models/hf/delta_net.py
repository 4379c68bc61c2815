"""Runs transformers' gated delta nets on our ops, which keep packed documents apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers import Cache, PreTrainedModel

from moe_train.patching import attach
from moe_train_kernels.delta_rule import Heads, continue_delta_rule, gated_delta_rule
from moe_train_kernels.gated_norm import ACTIVATIONS, gated_rms_norm
from moe_train_kernels.precision import product_dtype, sum_dtype
from moe_train_kernels.short_convolution import short_convolution


class Projected(NamedTuple):
    """What a layer's input matrices make of its input. Each is [R, L, ...]."""

    mixed: Tensor  # the queries, keys and values, side by side
    gates: Tensor  # of the output's norm
    write_logits: Tensor
    decay_logits: Tensor


def _project_qwen3_5(layer: Any, hidden: Tensor) -> Projected:
    matrices = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    return Projected(*(project(hidden) for project in matrices))


def _project_qwen3_next(layer: Any, hidden: Tensor) -> Projected:
    """Its two matrices have their outputs ordered by key head."""
    fused = layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    *parts, gates, write_logits, decay_logits = layer.fix_query_key_value_ordering(*fused)
    mixed = torch.cat([part.flatten(2) for part in parts], -1)
    return Projected(mixed, gates, write_logits, decay_logits)


def _project_olmo(layer: Any, hidden: Tensor) -> Projected:
    parts = [project(hidden) for project in (layer.q_proj, layer.k_proj, layer.v_proj)]
    others = (project(hidden) for project in (layer.g_proj, layer.b_proj, layer.a_proj))
    return Projected(torch.cat(parts, -1), *others)


class Design(NamedTuple):
    """How a family arranges the parts that all gated delta nets have."""

    project: Callable[[Any, Tensor], Projected] = _project_qwen3_5
    norm: str = "norm"
    output: str = "out_proj"


# By class.
DESIGNS = {
    "LaraMiniGatedDeltaNet": Design(),
    "OlmoHybridGatedDeltaNet": Design(_project_olmo, "o_norm", "o_proj"),
    "Qwen3NextGatedDeltaNet": Design(_project_qwen3_next),
    "Qwen3_5GatedDeltaNet": Design(),
    "Qwen3_5MoeGatedDeltaNet": Design(),
    "Qwen4ExpTextGatedDeltaNet": Design(),
    "Qwen4MoeTextGatedDeltaNet": Design(),
    "Qwen4TextGatedDeltaNet": Design(),
}


def fuse_delta_nets(model: nn.Module) -> None:
    """Put each gated delta net on our ops, if they compute the same. Its modules all stay."""
    for layer in model.modules():
        if (design := _design_of(layer)) is None:
            continue
        norm: Any = layer.get_submodule(design.norm)
        is_plain = "forward" not in vars(layer) and "forward" not in vars(norm)
        if is_plain and layer.activation == "silu" and norm.activation in ACTIVATIONS:
            attach(layer, forward=_forward, design=design)
            attach(norm, forward=_norm_forward)


def _design_of(module: nn.Module) -> Design | None:
    """Return None also for a class of the same name that has come with a model's files."""
    kind = type(module)
    return DESIGNS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None


def fused_delta_nets(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if getattr(m.forward, "__func__", None) is _forward]


def takes_bounds(model: PreTrainedModel) -> bool:
    """Return whether the model has recurrent layers, and all of them are fused delta nets."""
    kinds = list(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if "linear_attention" not in kinds:
        return False
    layers = fused_delta_nets(model)
    convolutions = sum(isinstance(module, nn.Conv1d) for module in model.modules())
    return kinds.count("linear_attention") <= len(layers) == convolutions


def heads_of(layer: Any) -> Heads:
    return Heads(layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)


def _forward(
    layer: Any,
    hidden_states: Tensor,
    cache: Cache | None = None,
    attention_mask: Tensor | None = None,
    document_bounds: Tensor | None = None,
    **options: Any,
) -> Any:
    """[R, L, d] -> [R, L, d]. The mask [R, L] is of padding, and the bounds are a `Batch`'s."""
    design: Design = layer.design
    if document_bounds is None:  # as transformers' collators give them
        document_bounds = options.get("cu_seq_lens_q")
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    hidden_states = hidden_states.to(product_dtype(hidden_states))  # once for all matrices
    mixed, gates, write_logits, decay_logits = design.project(layer, hidden_states)

    wide = sum_dtype(mixed)
    betas = write_logits.to(wide).sigmoid()
    if getattr(layer, "allow_neg_eigval", False):
        betas = 2 * betas
    log_decays = -layer.A_log.to(wide).exp() * softplus(decay_logits.to(wide) + layer.dt_bias)

    taps = layer.conv1d.weight.squeeze(1)
    if cache is None:
        mixed = short_convolution(mixed, taps, document_bounds)
        output = gated_delta_rule(mixed, log_decays, betas, heads_of(layer), document_bounds)
    elif document_bounds is None or len(document_bounds) == len(mixed) + 1:
        output = _continue_cache(layer, cache, mixed, taps, log_decays, betas)
    else:
        raise ValueError("a cache cannot hold packed documents; pass use_cache=False")
    output = getattr(layer, design.norm)(output, gates.reshape(output.shape))
    return getattr(layer, design.output)(output.flatten(2))


def _continue_cache(
    layer: Any, cache: Cache, mixed: Tensor, taps: Tensor, log_decays: Tensor, betas: Tensor
) -> Tensor:
    """Convolve and read tokens that follow those in the cache, and add them to it."""
    number = layer.layer_idx
    length = mixed.shape[1]
    states = cache.get_recurrent_state(number)
    with_earlier = cache.update_conv_state(mixed.mT, number, conv_kernel_size=taps.shape[1]).mT
    mixed = short_convolution(with_earlier, taps)[:, -length:]

    # Speculative decoding may take the last tokens back, and so needs the state before each.
    undoable = min(cache.get_recurrent_states_to_keep(number), length - 1)
    sizes = [length - undoable] + [1] * undoable
    outputs, history = [], []
    parts = mixed.split(sizes, 1), log_decays.split(sizes, 1), betas.split(sizes, 1)
    for part in zip(*parts, strict=True):
        output, states = continue_delta_rule(*part, heads_of(layer), states)
        outputs.append(output)
        history.append(states)
    cache.update_recurrent_state(history, number)
    return torch.cat(outputs, 1) if undoable else outputs[0]


def _norm_forward(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return gated_rms_norm(hidden_states, gate, norm.weight, norm.variance_epsilon, norm.activation)
