"""Makes a model's attention see, in each slot, only the keys that the slot's sequence has."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from moe_train.models.attention import misfit, uses_transformers_flash
from moe_train.sampling.forward import Forward
from moe_train.sampling.slot_cache import MASK_NAMES, SlotCache, SlotLayer
from moe_train_kernels import native
from moe_train_kernels.attention import slot_attention

_NATIVE = "native_in_slots"


class SlotAttention:
    """Plain attention on a CPU takes our kernel, which needs no mask and reads no unused place."""

    def __init__(self, forward: Forward) -> None:
        self._config = forward.config
        self._is_plain = not misfit(forward.model)
        self._name: str = self._config._attn_implementation
        if uses_transformers_flash(forward.model):  # which takes no mask of ours
            self._name = "sdpa" if forward.model._supports_sdpa else "eager"

    @contextmanager
    def stepping(self, cache: SlotCache, positions: Tensor) -> Iterator[dict[str, Any]]:
        """Surround a decoding step, and yield the model's arguments for it."""
        cache.begin_step(positions)
        keys = [layer.keys for layer in cache.attention_layers]
        if self._is_plain and native.serves(*keys, dtypes=native.PRODUCT_DTYPES):
            # transformers passes a mask of four dimensions on as it is, and so builds none.
            no_mask = positions.new_empty(0, 0, 0, 0)
            with _implementation(self._config, _NATIVE):
                yield {"attention_mask": no_mask, "slot_lengths": positions + 1}
        else:
            with _implementation(self._config, self._name):
                yield {"attention_mask": self._masks(cache, positions + 1)}

    def _masks(self, cache: SlotCache, lengths: Tensor) -> Any:
        """Return them ready-made, as transformers' `generate` does for a static cache."""
        layers = {
            "sliding_attention" if layer.is_sliding else "full_attention": layer
            for layer in cache.attention_layers
        }
        masks = {name: self._mask(layer, lengths) for name, layer in layers.items()}
        kinds = set(getattr(self._config, "layer_types", None) or ())
        if len(masks) == 1 and kinds <= masks.keys():
            return next(iter(masks.values()))
        return {kind: masks.get(name) for kind, name in MASK_NAMES.items()}

    def _mask(self, layer: SlotLayer, lengths: Tensor) -> Any:
        """Return the mask in the form that this kind of attention takes."""

        def is_seen(slot: Tensor, _: Tensor, __: Tensor, place: Tensor) -> Tensor:
            return place < lengths[slot]

        return ALL_MASK_ATTENTION_FUNCTIONS[self._name](
            batch_size=len(lengths),
            q_length=1,
            kv_length=layer.get_max_length(),
            mask_function=is_seen,
            allow_is_causal_skip=False,
            dtype=layer.keys.dtype,
            device=lengths.device,
        )


def _attend_natively(
    _: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor,
    slot_lengths: Tensor,
    scaling: float | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    scale = queries.shape[3] ** -0.5 if scaling is None else scaling
    return slot_attention(queries, keys.to(values.dtype), values, slot_lengths, scale), None


AttentionInterface.register(_NATIVE, _attend_natively)


@contextmanager
def _implementation(config: PreTrainedConfig, name: str) -> Iterator[None]:
    previous = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = previous
