"""Variable-length attention for any transformers model, and which models can take it.

Told where its documents start, it needs no mask, and skips the pairs that a mask would hide.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.utils import is_flash_attn_2_available
from transformers.utils.generic import is_flash_attention_requested

from moe_train.config.objective import FULL_ATTENTION
from moe_train.errors import UserError, first_that_holds
from moe_train.models.hf.delta_net import takes_bounds
from moe_train.models.hf.recomputed_attention import RECOMPUTED, attend_recomputed
from moe_train.models.hf.wrappers import causal_lm_of, text_model_of
from moe_train.models.shared_attention import (
    EAGER_IN_BLOCKS,
    attend_in_blocks,
    repeated,
    window_of,
)
from moe_train.records import Batch, Sharing
from moe_train.sequence_parts import Part
from moe_train_kernels import native
from moe_train_kernels.attention import native_attention
from moe_train_kernels.precision import product_dtype, sum_dtype
from moe_train_kernels.varlen import flash_attention, torch_attention

FLASH = "flash_attention_2"
# Its build imports torch, which pip's isolated build environment lacks.
INSTALL_FLASH = "pip install --no-build-isolation flash-attn"
NATIVE = "native"  # which only `auto` chooses, on a CPU
_WITH_SINKS = "native_with_sinks"  # where that cannot run, it is eager attention and not SDPA
# By `model.attention`, the best first.
KERNELS = {FLASH: flash_attention, "varlen": torch_attention}
# transformers would take any name with "flash" in it for one of its own.
_REGISTERED = {FLASH: "varlen_fa2", "varlen": "varlen", NATIVE: NATIVE, "sdpa": "sdpa_in_parts"}
_SWAPPABLE = {"sdpa", *_REGISTERED.values()}
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# Of all the families, which a test tries: one makes a mask of its own from the one that it is
# given, one ignores its window, and one drops our arguments.
_UNLIKE = {"doge", "moshi", "nemotron"}
BOUNDED: WeakSet[nn.Module] = WeakSet()  # those whose own recurrent kernels take boundaries
_SHARING: WeakSet[nn.Module] = WeakSet()  # the models that follow a batch's `sharing`
# What transformers' own attentions become, to take it.
_WITH_SHARING = {"sdpa": _REGISTERED["sdpa"], "eager": EAGER_IN_BLOCKS}
_CAN_SHARE = {*_SWAPPABLE, "eager", EAGER_IN_BLOCKS, RECOMPUTED, _WITH_SINKS}


def attention_in_use(model: PreTrainedModel) -> str:
    """As `model.attention` names it."""
    own: str = model.config._attn_implementation
    if own in (RECOMPUTED, EAGER_IN_BLOCKS):
        return "eager"
    if own == _WITH_SINKS:
        return NATIVE
    return next((name for name, registered in _REGISTERED.items() if registered == own), own)


def uses_transformers_flash(model: PreTrainedModel) -> bool:
    """Whether transformers runs the model's FlashAttention, which some families rename."""
    return bool(is_flash_attention_requested(model.config.get_text_config()))


def use_attention(model: PreTrainedModel, name: str) -> None:
    """`NATIVE`, one of `KERNELS`, or an `sdpa` that takes parts of sequences. It runs no check."""
    if name == FLASH and not is_flash_attn_2_available():
        raise UserError(f"model.attention={name} needs a GPU and flash-attn: {INSTALL_FLASH}")
    if name == NATIVE and suits_native_sinks(model):
        model.config._attn_implementation = _WITH_SINKS
    elif not (reason := misfit(model)):
        model.config._attn_implementation = _REGISTERED[name]
    elif name == FLASH and not _has_own_pattern(model):
        try:  # transformers' own use of it covers more families, and waits once in a pass
            model.set_attn_implementation(FLASH)
        except ValueError as error:
            raise UserError(f"model.attention={name} does not suit the model: {error}") from error
    else:
        raise UserError(f"model.attention={name} cannot serve {reason}; set model.attention=sdpa")


def misfit(model: PreTrainedModel) -> str | None:
    """What the model has beyond causal attention, in a window or not."""
    return _misfit(model, _SWAPPABLE)


def suits_native_sinks(model: PreTrainedModel) -> bool:
    """Whether its only `misfit` is attention sinks, which the native kernel alone takes."""
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    return has_sinks and not _misfit(model, {"eager", _WITH_SINKS})


def _misfit(model: PreTrainedModel, replaceable: set[str]) -> str | None:
    # These families hand our arguments on, also from a multimodal wrapper, but do not declare it.
    is_hybrid = takes_bounds(model)
    config = model.config.get_text_config() if is_hybrid else model.config
    causal_part = text_model_of(model) if is_hybrid else model
    known_layers = _PLAIN_LAYERS | {"linear_attention"} if is_hybrid else _PLAIN_LAYERS
    passes_options = model._supports_flash_attn and (model._supports_attention_backend or is_hybrid)
    passes_options &= model._can_set_attn_implementation() and config.model_type not in _UNLIKE
    dropouts = ("attention_dropout", "attn_pdrop")
    return first_that_holds(
        {
            "attention that is not causal, or is gated": _has_own_pattern(model)
            or not all(getattr(module, "is_causal", True) for module in causal_part.modules()),
            "this family's attention": config._attn_implementation not in replaceable
            or not passes_options,
            "a model with parts other than text": config.get_text_config() is not config,
            "layers of other kinds": set(getattr(config, "layer_types", None) or ()) - known_layers,
            "capped attention scores": getattr(config, "attn_logit_softcapping", None),
            "attention dropout": any(getattr(config, key, 0) for key in dropouts),
        }
    )


def why_attention_cannot_share(model: PreTrainedModel) -> str | None:
    """Return what keeps its attention from taking a batch's distinct tokens alone."""
    text_model = text_model_of(causal_lm_of(model))
    config = text_model.config
    passes_options = text_model._supports_attention_backend and config.model_type not in _UNLIKE
    passes_options &= text_model._can_set_attn_implementation()
    is_causal = all(getattr(module, "is_causal", True) for module in text_model.modules())
    return first_that_holds(
        {
            "attention that is not causal, or is gated": _has_own_pattern(model) or not is_causal,
            "transformers' own attention kernel": config._attn_implementation not in _CAN_SHARE,
            # GPT-2 heeds that setting only while its attention is named `eager`.
            "this family's attention": not passes_options
            or getattr(config, "reorder_and_upcast_attn", False),
        }
    )


def use_shared_attention(model: PreTrainedModel) -> None:
    """Have a model follow each batch's `sharing`. Other batches get the results that they did.

    It lasts, since a checkpointed block runs again in backward, long after the model's call.
    """
    text_model = text_model_of(causal_lm_of(model))
    name = text_model.config._attn_implementation
    if not getattr(text_model, "takes_sharing", False):
        text_model.config._attn_implementation = _WITH_SHARING.get(name, name)
    _SHARING.add(model)


def sharing_for(model: PreTrainedModel, batch: Batch) -> Sharing | None:
    """Return the batch's distinct tokens, if the model is to compute only those."""
    return batch.sharing if model in _SHARING else None


def _has_own_pattern(model: PreTrainedModel) -> bool:
    sees_all = getattr(model.config, "objective", None) in FULL_ATTENTION
    return sees_all or getattr(model.base_model, "has_own_attention", False)


def head_size(model: PreTrainedModel) -> int:
    """Of the queries and keys."""
    config = model.config.get_text_config()
    sizes = (getattr(config, key, None) for key in ("qk_head_dim", "head_dim"))
    return int(next(filter(None, sizes), config.hidden_size // config.num_attention_heads))


def packed_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """The model's arguments that keep the batch's documents apart."""
    ids, positions = batch.input_ids, batch.position_ids
    if sharing := sharing_for(model, batch):
        return {
            "input_ids": sharing.distinct(ids),
            "position_ids": sharing.distinct(positions),
            "attention_mask": ids.new_empty(0, 0, 0, 0),
            "use_cache": False,
            "sharing": sharing,
        }
    if needs_one_sequence(model):
        ids, positions = ids.reshape(1, -1), positions.reshape(1, -1)
    # Positions that restart do that, but only with no attention mask and no cache.
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    if part := batch.part:
        inputs |= {"sequence_part": part, "attention_mask": ids.new_empty(0, 0, 0, 0)}
        inputs["bounds"] = part.bounds if _can_run(model, part.positions) else None
    elif _can_run(model, ids):
        inputs["bounds"] = batch.document_bounds()
        torch._dynamo.maybe_mark_dynamic(inputs["bounds"], 0)
        # transformers passes a mask of four dimensions on as it is, and so builds none.
        inputs["attention_mask"] = ids.new_empty(0, 0, 0, 0)
    return inputs | boundary_inputs(model, batch)


def needs_one_sequence(model: PreTrainedModel) -> bool:
    """Whether the model's kernels look for documents only in a batch of one sequence."""
    return uses_transformers_flash(model) or model in BOUNDED


def boundary_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """The arguments that tell recurrent layers and transformers' kernels where documents start."""
    inputs: dict[str, Any] = {}
    if takes_bounds(model):
        inputs["document_bounds"] = batch.document_bounds()
        torch._dynamo.maybe_mark_dynamic(inputs["document_bounds"], 0)
    if uses_transformers_flash(model) and model._supports_attention_backend:
        inputs |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], batch.document_bounds())
        inputs |= dict.fromkeys(["max_length_q", "max_length_k"], batch.input_ids.shape[1])
        inputs["deterministic"] = torch.are_deterministic_algorithms_enabled()
    if model in BOUNDED:
        inputs["seq_idx"] = ((batch.position_ids.reshape(1, -1) == 0).cumsum(1) - 1).int()
        inputs |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], batch.document_bounds())
    return inputs


def _can_run(model: PreTrainedModel, ids: Tensor) -> bool:
    name = model.config._attn_implementation
    if name in (NATIVE, _WITH_SINKS):
        return takes_native(model.config, len(ids))
    if name not in map(_REGISTERED.get, KERNELS) or not ids.is_cuda:
        return False
    return product_dtype(model.get_input_embeddings().weight).itemsize == 2


def takes_native(config: PreTrainedConfig, rows: int) -> bool:
    """Its threads each take a row's key head, so it needs enough of those."""
    config = config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return bool(rows * heads >= torch.get_num_threads())


def _attend(
    kernel: Callable[..., Tensor],
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    bounds: Tensor | None = None,
    sequence_part: Part | None = None,
    sharing: Sharing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[R, heads, L, size] -> [R, L, heads, size]. Without `bounds`, as in generation: SDPA."""
    if sharing is not None:
        return attend_shared(module, (queries, keys, values), sharing, options), None
    if bounds is None and not sequence_part:
        sdpa: Any = sdpa_attention_forward(module, queries, keys, values, attention_mask, **options)
        return sdpa[0], None
    value_size, scale = values.shape[3], _scale_of(queries, options)
    dtype = product_dtype(values)
    window = window_of(module, options)
    heads = [x.transpose(1, 2).to(dtype) for x in _of_one_size(queries, keys, values)]
    heads = sequence_part.by_heads(*heads) if sequence_part else heads
    rows, length = heads[0].shape[:2]
    if bounds is None and sequence_part:
        mixed = _masked(heads, sequence_part.positions, scale, window)
    else:
        mixed = kernel(*(x.flatten(0, 1) for x in heads), bounds, length, scale, window)
        mixed = mixed.unflatten(0, (rows, length))
    mixed = mixed[..., :value_size]
    return sequence_part.by_positions(mixed) if sequence_part else mixed, None


def _scale_of(queries: Tensor, options: dict[str, Any]) -> float:
    return float(options.get("scaling") or queries.shape[-1] ** -0.5)


def _of_one_size(*heads: Tensor) -> list[Tensor]:
    """Pad heads with zeros for the kernels. In latent attention, the values are the smaller."""
    size = max(x.shape[-1] for x in heads)
    return [x if x.shape[-1] == size else pad(x, (0, size - x.shape[-1])) for x in heads]


def _attend_with_sinks(
    module: nn.Module, *tensors: Any, s_aux: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Like `_attend`. Without `bounds` or `sharing`, as in generation: the family's own."""
    kernel = partial(native_attention, sinks=s_aux)
    if sharing := options.get("sharing"):
        return _attend_distinct(kernel, module, tensors[:3], sharing, options), None
    if options.get("bounds") is None:
        return attend_recomputed(module, *tensors, s_aux=s_aux, **options)
    return _attend(kernel, module, *tensors, **options)


def attend_shared(
    module: nn.Module,
    heads: tuple[Tensor, Tensor, Tensor],
    sharing: Sharing,
    options: dict[str, Any],
) -> Tensor:
    """Attend from a batch's distinct tokens, on the best kernel that suits the layer.

    Args:
        heads: the queries, keys and values, each [1, heads, N, size].

    Returns:
        [1, N, heads, size].
    """
    if (kernel := _kernel_for_sharing(module, heads[2])) is None:
        return attend_in_blocks(sdpa_attention_forward, module, heads, sharing, options)
    return _attend_distinct(kernel, module, heads, sharing, options)


def _attend_distinct(
    kernel: Callable[..., Tensor],
    module: nn.Module,
    heads: tuple[Tensor, ...],
    sharing: Sharing,
    options: dict[str, Any],
) -> Tensor:
    value_size, scale = heads[2].shape[3], _scale_of(heads[0], options)
    queries, keys, values = (x[0].transpose(0, 1) for x in _of_one_size(*heads))
    window = window_of(module, options)
    dtype = product_dtype(values)
    keys, values = (repeated(x, sharing.keys).to(dtype) for x in (keys, values))
    sizes = sharing.key_bounds, sharing.longest, scale, window
    mixed = kernel(queries.to(dtype), keys, values, *sizes, query_bounds=sharing.query_bounds)
    return mixed[None, ..., :value_size]


def _kernel_for_sharing(module: Any, values: Tensor) -> Callable[..., Tensor] | None:
    """Return None for SDPA."""
    name = module.config._attn_implementation
    if name in (NATIVE, "sdpa"):  # our own model keeps that name when it takes the native kernel
        is_served = native.serves(values.new_empty(0, dtype=sum_dtype(values)))
        return native_attention if is_served else None
    if not values.is_cuda or product_dtype(values).itemsize != 2:
        return None
    return next((kernel for own, kernel in KERNELS.items() if _REGISTERED[own] == name), None)


def _masked(
    heads: list[Tensor], positions: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """SDPA within documents, on queries, keys and values [R, L, heads, size]."""
    seen = visible_keys(positions, window)
    queries, keys, values = (x.transpose(1, 2) for x in heads)
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    mixed = scaled_dot_product_attention(queries, keys, values, seen[:, None], scale=scale)
    return mixed.transpose(1, 2)


def visible_keys(positions: Tensor, window: int | None) -> Tensor:
    """Return [R, L, L]: which keys each query sees, from its position in its document, [R, L]."""
    columns = torch.arange(positions.shape[1], device=positions.device)
    earliest = columns - (positions.clamp_max(window - 1) if window else positions)
    return (columns >= earliest[..., None]) & (columns <= columns[:, None])


for _name, _registered in _REGISTERED.items():
    AttentionInterface.register(_registered, partial(_attend, KERNELS.get(_name, native_attention)))
    AttentionMaskInterface.register(_registered, sdpa_mask)
AttentionInterface.register(_WITH_SINKS, _attend_with_sinks)
AttentionMaskInterface.register(_WITH_SINKS, eager_mask)
