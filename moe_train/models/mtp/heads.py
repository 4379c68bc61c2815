"""The MTP heads of a model: how its config asks for them, and the module that holds them.

Head k takes the hidden state that predicts one token, with that token's embedding, and predicts the
token after it. transformers keeps the heads in a model of their own, `MtpModel`. A run makes them a
child of the main model, so that engines, adapters and checkpoints take them for further blocks.
"""

import copy
import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import MtpLayerHC, MtpModel

from moe_train.errors import UserError, first_line, first_that_holds
from moe_train.models.hf.families import WITHOUT_HEADS

# The name of the heads in a model, and of their `HeadCounts` in its config.
HEADS = "mtp_heads"


class HeadCounts(NamedTuple):
    total: int = 0
    new: int = 0  # the last ones, which a fine-tune has added, and so trains in full


def head_counts(config: PreTrainedConfig) -> HeadCounts:
    return HeadCounts(**getattr(config, HEADS, {}))


def set_head_counts(config: PreTrainedConfig, counts: HeadCounts) -> None:
    """Have a config ask for those heads. With none, it is a plain config again."""
    vars(config).pop(HEADS, None)
    if counts.total:
        setattr(config, HEADS, counts._asdict())


def stated_heads(config: PreTrainedConfig) -> int:
    """Return how many heads a published config speaks of. Its files need not have them."""
    text = config.get_text_config()
    keys = "num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers"
    return next(filter(None, (getattr(text, key, None) for key in keys)), 0)


def declare_heads(config: PreTrainedConfig) -> dict[str, Any]:
    """Replace a config's `HeadCounts` with transformers' own keys, and return those."""
    count = head_counts(config).total
    set_head_counts(config, HeadCounts())
    text = config.get_text_config()
    text.num_mtp_layers = count
    declared: dict[str, Any] = {text.attribute_map.get("num_mtp_layers", "num_mtp_layers"): count}
    for key in ("layer_types", "mlp_layer_types"):
        of_blocks = getattr(text, key, None)
        of_heads = list(getattr(text, f"mtp_{key}", None) or ())
        if of_blocks and len(of_heads) != count:
            usual = "full_attention" if "full_attention" in of_blocks else of_blocks[-1]
            declared[f"mtp_{key}"] = (of_heads + [usual] * count)[:count]
            setattr(text, f"mtp_{key}", declared[f"mtp_{key}"])
    return declared


class Heads(nn.Module):
    """The layers of an `MtpModel`, under the numbers that follow the last block's."""

    def __init__(self, model: PreTrainedModel) -> None:
        """Build the heads that the model's config asks for."""
        super().__init__()
        self.counts = head_counts(model.config)
        self.first_number: int = model.config.get_text_config().num_hidden_layers
        config = copy.deepcopy(model.config)
        declare_heads(config)
        # Without the main model's embedding and output layer, which a transform may replace.
        stand_in = SimpleNamespace(
            config=config,
            get_decoder=model.get_decoder,
            get_input_embeddings=nn.Identity,
            lm_head=None,
        )
        mtp_model = MtpModel(stand_in, self.counts.total)
        self._mtp_model = (mtp_model,)  # in a tuple, or it would become a child of this module
        numbered = enumerate(mtp_model.layers, self.first_number)
        self.layers = nn.ModuleDict({str(number): layer for number, layer in numbered})
        self.shared_post_norm = getattr(mtp_model, "shared_post_norm", None)
        # ERNIE's files have one norm for the end of the model and of its head.
        self.shares_last_norm = bool(getattr(model, "_keys_shared_with_mtp", None))
        if self.shares_last_norm:
            for layer in mtp_model.layers:
                layer.post_norm = None
                layer.use_post_norm = False

    @property
    def mtp_model(self) -> Any:
        return self._mtp_model[0]

    @property
    def has_streams(self) -> bool:
        """Whether a head takes the residual streams of hyper-connections, before they are mixed."""
        return isinstance(self.mtp_model.layers[0], MtpLayerHC)

    def advance(
        self, depth: int, decoder: Any, embedded: Tensor, previous: Tensor, inputs: dict[str, Any]
    ) -> Tensor:
        """Return one head's hidden states [R, L, d].

        transformers counts a head's positions from its own tokens. RoPE sees only their
        differences, so these keep the main model's positions, which also mark the documents.

        Args:
            depth: of the head, from 0.
            decoder: the main model without its output layer.
            inputs: the main model's arguments that keep documents apart.
        """
        mtp_model = self.mtp_model
        mtp_model.config._attn_implementation = decoder.config._attn_implementation
        positions = inputs["position_ids"]
        if "attention_mask" not in inputs:
            inputs = inputs | mtp_model.create_masks_for_mtp_layer(depth, embedded, None, positions)
        rotation = None
        if mtp_model.rotary_emb is not None:
            kind = [mtp_model.config.layer_types[depth]] if mtp_model.has_per_layer_rope else []
            rotation = decoder.rotary_emb(embedded, positions, *kind)
        hidden: Tensor = mtp_model.layers[depth](
            embedded, previous, position_embeddings=rotation, cache=None, **inputs
        )
        last_norm = decoder.norm if self.shares_last_norm else self.shared_post_norm
        return last_norm(hidden) if last_norm else hidden


def add_heads(model: PreTrainedModel) -> Heads:
    """Give a model the heads that its config asks for, or refuse a family that cannot take them."""
    try:
        heads = Heads(model)
    except Exception as error:  # the family's own code, in a use that it may not be written for
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise refusal(model, f"transformers cannot build them ({cause})") from error
    if fault := _fault_of(heads):
        raise refusal(model, fault)
    model.add_module(HEADS, heads)
    return heads


def _fault_of(heads: Heads) -> str | None:
    """Return why transformers could not run the heads that it has built."""
    layer = heads.mtp_model.layers[0]
    kinds = set(getattr(heads.mtp_model.config, "layer_types", None) or ())
    of_block = inspect.signature(layer.mtp_block.forward).parameters
    return first_that_holds(
        {
            "transformers cannot run them": heads.mtp_model.config.model_type in WITHOUT_HEADS,
            "transformers would give them the gated norm of its last block; end the model with a "
            "block of attention": "gate" in inspect.signature(layer.hnorm.forward).parameters,
            "it has no block of plain attention for them": any(
                not kind.endswith("attention") or kind == "linear_attention"
                for kind in kinds - {"hybrid", "hybrid_sliding"}
            ),
            "its blocks take other arguments than transformers gives a head": any(
                parameter.default is parameter.empty
                and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                for name, parameter in list(of_block.items())[1:]
                if name not in ("position_embeddings", "attention_mask", "position_ids")
            ),
            "with hyper-connections transformers runs only one": (
                heads.has_streams and heads.counts.total > 1
            ),
        }
    )


def refusal(model: PreTrainedModel, reason: str) -> UserError:
    count = head_counts(model.config).total
    return UserError(f"{type(model).__name__} cannot take model.mtp={count} heads: {reason}")


def heads_of(model: nn.Module) -> Heads | None:
    heads = getattr(model, HEADS, None)
    return heads if isinstance(heads, Heads) else None


def head_layers(model: nn.Module) -> list[nn.Module]:
    """Return each head: its norms, its projection and its block."""
    heads = heads_of(model)
    return list(heads.layers.values()) if heads else []


def new_head_parameters(model: nn.Module) -> set[Tensor]:
    """Return the parameters of the heads that a fine-tune has added to its model."""
    heads = heads_of(model)
    if not (heads and heads.counts.new):
        return set()
    is_all_new = heads.counts.new == heads.counts.total
    modules = [heads] if is_all_new else head_layers(model)[-heads.counts.new :]
    return {parameter for module in modules for parameter in module.parameters()}


def is_of_heads(name: str) -> bool:
    """Return whether a tensor or a module, by its full name, is part of the heads."""
    return name.startswith(f"{HEADS}.")


def depth_of(name: str, config: PreTrainedConfig) -> int:
    """Return which head a tensor is of, from 0. What they all share counts as the first one's."""
    _, child, number, *_ = name.split(".")
    return int(number) - int(config.get_text_config().num_hidden_layers) if child == "layers" else 0
