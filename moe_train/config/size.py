"""The `size` section: from a depth or a FLOP budget to the numbers of the `fast` recipe."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field

from moe_train.config.data import DataConfig
from moe_train.config.fields import Fixed, Section, Size
from moe_train.config.model import ModelConfig
from moe_train.config.training import TrainConfig
from moe_train.config.tree import Tree

MOST_DEPTH = 64
_DEPTHS = range(2, MOST_DEPTH + 1)
_TOKENS_PER_PARAMETER = 20
# The run at which the recipe was tuned. The rest is scaled from it.
_WIDTH = 128
_TOKENS = 1e6
_BATCH_TOKENS = 2048
_LR = 7.8e-3
_INIT_STD = 0.04
# What a preset or a saved config may hold for another shape, or another way of balancing.
DROPPED_BY_SIZE = (
    *("model.kv_heads", "model.head_size", "model.mlp_size"),
    *("model.moe.groups", "model.moe.dense_layers", "model.moe.layers", "balance.bias_rate"),
)


class SizeConfig(Section):
    depth: Fixed[Annotated[Size, Field(le=MOST_DEPTH)] | None] = None
    """Train the `fast` recipe with this many layers. The widths, experts, vocabulary, sequence \
length, batch size, learning rate and tokens follow. Default: the depth that suits `flops`."""
    flops: Fixed[Annotated[float, Field(ge=1e9, le=1e27)] | None] = None
    """The training budget in FLOPs. Default: enough for 20 tokens per active parameter."""
    token_flops: Fixed[Size | None] = None
    """The FLOPs of training on one token. A run counts them and records them here, with \
`model.architecture` or a tokenizer other than `bpe`."""

    @property
    def is_set(self) -> bool:
        return bool(self.depth or self.flops)


class _Shape(NamedTuple):
    depth: int
    width: int
    head_size: int
    experts: int
    vocabulary: int
    length: int

    @classmethod
    def of(cls, depth: int) -> "_Shape":
        experts = min(64, max(16, _power_of_two(8 * depth)))
        width = 64 * depth
        vocabulary = min(65_536, _power_of_two(1024 * depth))
        length = _power_of_two(width)
        head_size = 64 if depth % 2 == 0 and depth > 2 else 32
        return cls(depth, width, head_size, experts, vocabulary, length)

    @property
    def top_k(self) -> int:
        return self.experts // 8

    @property
    def active(self) -> float:
        """The weights that a token is multiplied by: attention, experts, router and output."""
        block = (3 + 1.5 * (self.top_k + 1)) * self.width + self.experts
        return self.width * (self.depth * block + self.vocabulary)

    @property
    def flops_per_token(self) -> float:
        return 6 * (self.active + self.depth * self.width * self.length)

    @property
    def usual_flops(self) -> float:
        return _TOKENS_PER_PARAMETER * self.active * self.flops_per_token


def sized_settings(size: SizeConfig) -> Tree:
    """Return the recipe's settings for a `size` section that has at least one of its keys."""
    depth = _depth(size)
    shape = _Shape.of(depth)
    tokens = (size.flops or shape.usual_flops) / shape.flops_per_token
    rows = max(1, _power_of_two(_BATCH_TOKENS * math.sqrt(tokens / _TOKENS) / shape.length))
    steps = math.ceil(tokens / (rows * shape.length))
    # A longer run has a larger batch, and with that its best rate stays the same.
    lr = _LR * _WIDTH / shape.width
    std = _INIT_STD * math.sqrt(_WIDTH / shape.width)
    every = {"every": max(250, _rounded(steps / 20, 1))}
    return {
        "model": {
            "layers": depth,
            "hidden_size": shape.width,
            "heads": shape.width // shape.head_size,
            "init_std": _rounded(std),
            "init_scale": {"embedding": _rounded(1 / std)},
            "moe": {
                "experts": shape.experts,
                "top_k": shape.top_k,
                "expert_size": shape.width // 2,
            },
        },
        "data": {"vocab_size": shape.vocabulary, "seq_len": shape.length},
        "optim": {"lr": _rounded(lr), "warmup_ratio": 0.02},
        "train": {"batch_size": rows, "steps": steps},
        "eval": every,
        "checkpoint": every,
    }


def steps_for(size: SizeConfig, model: ModelConfig, data: DataConfig, train: TrainConfig) -> int:
    """Return the steps that spend the budget, also where other keys have changed the recipe."""
    if size.flops:
        cost = size.token_flops or own_token_flops(model, data.vocab_size, data.seq_len)
        tokens = size.flops / cost
    else:
        tokens = _TOKENS_PER_PARAMETER * _Shape.of(_depth(size)).active
    return math.ceil(tokens / (train.batch_size * data.seq_len))


def own_token_flops(model: ModelConfig, vocabulary: int, seq_len: int) -> int:
    """Return what training our own model on a token costs."""
    # An MTP head has a block, a projection of two inputs, and a use of the output matrix.
    blocks = model.layers + model.mtp
    routed = len(model.moe.routed_blocks(model.layers)) + model.mtp * bool(model.moe.experts)
    projections = 2 * (model.heads + model.kv_heads) * model.head_size * blocks
    projections += 2 * model.hidden_size * model.mtp
    experts = (3 * model.moe.active_size + model.moe.experts) * routed
    mlps = 3 * model.mlp_size * (blocks - routed)
    weights = model.hidden_size * (projections + experts + mlps + (1 + model.mtp) * vocabulary)
    scores = blocks * model.heads * model.head_size * seq_len
    return 6 * (weights + scores)


def _depth(size: SizeConfig) -> int:
    def distance(depth: int) -> float:
        return abs(math.log(_Shape.of(depth).usual_flops / (size.flops or 1)))

    return size.depth or min(_DEPTHS, key=distance)


def _power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(value)))


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")
