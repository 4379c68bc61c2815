"""The `model.connections` section."""

from typing import Literal, Self

from pydantic import model_validator

from moe_train.config.fields import Fraction, NonNegative, Positive, Section, Size, Text

_FOR_LAYERS = {"mixing", "mixer_size"}


class ConnectionsConfig(Section):
    kind: Literal["none", "layers", "heads"] = "none"
    """Learn which `layers` feed each layer, or which `heads` of a frozen model feed which."""
    mixing: Literal["head", "stream"] = "head"
    """For `layers`: mix for each head, or more cheaply once for each of Q, K and V."""
    mixer_size: Size = 32
    """For `layers`: inner width of the MLP that corrects each token's weights."""
    predictor: Literal["encoder", "static"] = "encoder"
    """For `heads`, like the keys below: `encoder` predicts gates for each sequence, and `static` \
learns one set."""
    encoder: Text = "sentence-transformers/all-MiniLM-L6-v2"
    """The frozen sentence encoder: a hub id or a folder."""
    prefix: Size = 32
    """How many of a sequence's first tokens the predictor reads. The loss leaves them out."""
    predictor_size: Size = 256
    """Inner width of the predictor's MLP."""
    rank: Size = 32
    """Rank of the predicted matrix of gate logits."""
    init_logit: float = 15.0
    """Added to every logit, so that the gates start open."""
    input_norm: Literal["none", "gate_mean", "rms_post", "ln_post", "rms_pre"] = "none"
    """The normalisation of the gated sum of head outputs that a head reads."""
    cascade: Positive | None = 5.0
    """How sharply a head's outgoing gates close when its incoming ones do. `null` is off."""
    temperature: tuple[Positive, Positive] = (5.0, 0.2)
    """The gates' temperature at the first and the last step, with a cosine between them."""
    sparsity: NonNegative = 1.0
    """Weight of the mean gate in the loss."""
    sparsity_warmup: Fraction = 0.2
    """Fraction of the steps over which `sparsity` rises from 0."""

    @property
    def unscored(self) -> int:
        """Tokens at the start of a row."""
        return self.prefix if self.kind == "heads" else 0

    @property
    def encoder_in_use(self) -> bool:
        return self.kind == "heads" and self.predictor == "encoder"

    def summary(self, heads: int) -> str | None:
        """Describe them in a line, for a model with that many heads in all."""
        if self.kind == "layers":
            return f"each {self.mixing} mixes all earlier layers"
        if self.kind == "heads":
            source = self.encoder if self.encoder_in_use else "a static table"
            return (
                f"gates between {heads} heads, from {source}; scored after {self.prefix} tokens; "
                f"input norm {self.input_norm}"
            )
        return None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.kind == "none" and "kind" in self.model_fields_set:
            return self  # turned off on purpose
        for key in sorted(self.model_fields_set - {"kind"}):
            kind = "layers" if key in _FOR_LAYERS else "heads"
            if self.kind != kind and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"model.connections.{key} has no effect without model.connections.kind={kind}"
                )
        return self
