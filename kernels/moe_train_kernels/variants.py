"""What an expert computes and how its weights are stored, as data that every back end reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

ACTIVATIONS = "silu", "gelu", "gelu_tanh", "relu", "relu2"  # numbered so in native/variants.h


@dataclass(frozen=True)
class Variant:
    """An expert is `down(activation(gate) * (up + up_offset))`. The defaults give SwiGLU.

    Attributes:
        activation: one of `ACTIVATIONS`.
        alpha: SiLU becomes `x * sigmoid(alpha * x)`.
        limit: the gate is clamped from above, and `up` on both sides. 0 for none.
        clamps_after: the gate is clamped after its activation, not before.
        gate_cap: SiLU's factor `x` becomes `cap * tanh(x / cap)`. 0 for none.
        up_cap: likewise for `up`, after its clamp.
        up_offset: added to `up` last.
        gated: otherwise the first matrix has n outputs, and the expert is `down(activation(x))`.
        interleaved: the first matrix's outputs alternate between gate and up.
        transposed: both matrices are stored [E, in, out].
        biased: both matrices have a bias, [E, out].
    """

    activation: str = "silu"
    alpha: float = 1.0
    limit: float = 0.0
    clamps_after: bool = False
    gate_cap: float = 0.0
    up_cap: float = 0.0
    up_offset: float = 0.0
    gated: bool = True
    interleaved: bool = False
    transposed: bool = False
    biased: bool = False

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"the activation must be in {ACTIVATIONS}, not {self.activation!r}")
        if self.alpha <= 0 or min(self.limit, self.gate_cap, self.up_cap) < 0:
            raise ValueError(f"alpha must be positive, and no limit or cap negative: {self}")
        if self.activation != "silu" and (self.alpha != 1 or self.gate_cap):
            raise ValueError(f"alpha and gate_cap are for silu, not {self.activation}")
        if not self.gated and (self.interleaved or self.up_cap or self.up_offset):
            raise ValueError("interleaved, up_cap and up_offset are for gated experts")

    @property
    def matrices(self) -> tuple[str, str]:
        """As transformers names them. A bias has its matrix's name and `_bias`."""
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"

    def numbers(self) -> list[float]:
        """The fields in order, for a `torch.library` op and for C++, which take no records."""
        name, *others = (getattr(self, field) for field in self.__match_args__)
        return [float(number) for number in (ACTIVATIONS.index(name), *others)]

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Variant":
        """The inverse of `numbers`."""
        kinds = (type(getattr(cls, field)) for field in cls.__match_args__[1:])
        others: list[Any] = [kind(x) for kind, x in zip(kinds, numbers[1:], strict=True)]
        return cls(ACTIVATIONS[int(numbers[0])], *others)


SWIGLU = Variant()
