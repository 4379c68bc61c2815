"""The small types that cross packages.

R sequences of L positions, T = R * L tokens, E experts, K slots per token, M routed layers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from moe_train.sequence_parts import Part

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
IGNORE = -100
NOTHING: Mapping[str, Tensor] = {}


@dataclass(frozen=True, eq=False)  # no tuple, so that `Batch.map` passes it by
class _Documents:
    positions: Tensor  # that they were found in
    bounds: Tensor


class AttentionBlock(NamedTuple):
    """B documents, padded to Q queries and K keys by repeating their last."""

    queries: Tensor  # [B, Q] distinct tokens
    positions: Tensor  # [B, Q] of each query among its document's keys
    keys: Tensor  # [B, K] distinct tokens


class Sharing(NamedTuple):
    """The N distinct tokens of a batch whose documents begin alike, without its padding.

    D documents have tokens that no earlier one has. Those come last in them, and are their queries.
    """

    places: Tensor  # [N] where each first occurs in the flattened batch
    sources: Tensor  # [T] which of them each of the batch's tokens is; 0 on padding
    query_bounds: Tensor  # [D + 1] in int32: where each document's queries start, and N
    keys: Tensor  # all of each document's tokens, end to end
    key_bounds: Tensor  # [D + 1] in int32: where each document starts in `keys`, and their end
    longest: int  # of the documents
    blocks: tuple[AttentionBlock, ...]  # the same documents, for an attention that takes a mask
    block_places: Tensor  # [N] where each is among the blocks' queries, flattened and joined

    def to(self, device: torch.device) -> "Sharing":
        moved: Sharing = tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), self)
        return moved

    def distinct(self, by_token: Tensor) -> Tensor:
        """Return [1, N] the distinct tokens' entries in a tensor [R, L]."""
        return by_token.flatten().index_select(0, self.places)[None]


@dataclass(frozen=True, eq=False)
class _SharingMark:
    found_in: tuple[Tensor, ...]  # the batch's ids, positions, validity and any routes
    sharing: Sharing


class Batch(NamedTuple):
    """Packed sequences. The first four fields are [R, L]."""

    input_ids: Tensor
    targets: Tensor  # what each position should predict, or IGNORE
    position_ids: Tensor  # restart at 0 with each document, and where padding starts or ends
    valid: Tensor  # False on padding
    keys: Tensor  # [R] each row's number in its source, from which its masks and noise follow
    features: Mapping[str, Tensor] = NOTHING  # [R, ...] further arguments of the model
    answers: Mapping[str, Tensor] = NOTHING  # [R, ...] for the objective alone
    documents: _Documents | None = None  # found on the host, on the batch's way to a GPU
    routes: Tensor | None = None  # [R, L, M, K] the experts that each token must take, or -1
    part: Part | None = None  # under sequence parallelism: which positions of its rows these are
    sharing_mark: _SharingMark | None = None  # from `share_prefixes`; read it as `sharing`

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: Batch = tree_map_only(Tensor, change, self)
        return changed

    def to(self, device: torch.device) -> "Batch":
        moved = self.map(lambda tensor: tensor.to(device, non_blocking=True))
        if sharing := self.sharing:
            moved = moved.with_sharing(sharing.to(device))
        if moved.position_ids.is_cpu or not self.position_ids.is_cpu:
            return moved
        bounds = self.document_bounds().to(device, non_blocking=True)
        return moved._replace(documents=_Documents(moved.position_ids, bounds))

    @property
    def sharing(self) -> Sharing | None:
        """Its distinct tokens, if they were marked, and no token has been changed or cut since."""
        mark = self.sharing_mark
        now = self._token_fields()
        if mark is None or self.features or len(now) > len(mark.found_in):
            return None
        return mark.sharing if all(map(Tensor.is_set_to, now, mark.found_in)) else None

    def with_sharing(self, sharing: Sharing | None) -> "Batch":
        """Return the batch with those distinct tokens. With None, a model computes all of them."""
        mark = None if sharing is None else _SharingMark(self._token_fields(), sharing)
        return self._replace(sharing_mark=mark)

    def _token_fields(self) -> tuple[Tensor, ...]:
        fields = self.input_ids, self.position_ids, self.valid
        return fields if self.routes is None else (*fields, self.routes)

    def part_for(self, group: ProcessGroup) -> "Batch":
        """This rank's positions, of every tensor that has an entry for each."""
        part = Part(group, self.position_ids, self.document_bounds())
        return self.at_positions(part.columns)._replace(part=part)

    def at_positions(self, columns: slice) -> "Batch":
        """Return those positions of every tensor that has an entry for each."""

        def cut(tensor: Tensor) -> Tensor:
            by_position = tensor.shape[:2] == self.valid.shape
            return tensor[:, columns].contiguous() if by_position else tensor

        return self.map(cut)._replace(documents=None)

    def document_bounds(self) -> Tensor:
        """[D + 1] in int32: where each document starts in the flattened batch, and its end.

        If the positions were made or changed on a GPU, this waits for it.
        """
        if self.documents and self.documents.positions.is_set_to(self.position_ids):
            return self.documents.bounds
        starts = self.position_ids.diff(prepend=self.position_ids[:, :1]) != 1
        return torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


class RoutingRecord(NamedTuple):
    """One router's decisions."""

    indices: Tensor  # [T, K]; E marks an empty slot
    weights: Tensor  # [T, K]
    logits: Tensor  # [T, E], fp32
    probabilities: Tensor  # [T, E], fp32, summing to 1


class Penalty(NamedTuple):
    """An auxiliary loss."""

    name: str
    value: Tensor  # summed over the batch's tokens
    weight: Tensor | float


class RoutingStats(NamedTuple):
    """What the routers did with one global batch."""

    layers: tuple[int, ...]  # the M block numbers
    counts: Tensor  # [M, E] tokens that each expert took
    entropy: Tensor  # [M] mean entropy of a token's probabilities, in nats
    dropped: Tensor  # [M] fraction of the routers' choices that reached no expert
    grad_norms: Tensor  # [M, E], before clipping
    logit_size: Tensor  # [M] the root mean square of the routers' logits
    groups: dict[str, "RoutingStats"]  # the same for each expert group, if there are any
    sizes: tuple[int, ...] = ()  # each layer's experts, if those differ. Zeros fill up to E

    @property
    def experts(self) -> Tensor:
        """[M]."""
        return torch.tensor(self.sizes or [self.counts.shape[1]] * len(self.layers))


class PathStats(NamedTuple):
    """Where one global batch's tokens went, over all M layers."""

    shares: dict[str, float]  # by path
    cost: float  # the mean, where the `expert` path costs 1
    complexity: float  # the cost that the probabilities expect, over the largest
    confidence: float  # the mean of the largest probability
    price: float  # that the step used


class StepResult(NamedTuple):
    """One training step. Every value is for the global batch, and the same on every rank."""

    loss: float  # the objective alone, per scored token
    aux: dict[str, float]  # each auxiliary loss unweighted, and their weighted "total"
    tokens: int  # without padding
    lr: float
    applied: bool  # False if the loss or a gradient was not finite
    grad_norms: dict[str, float]  # by component, and "total"
    clipped_norms: dict[str, float]
    routing: RoutingStats | None  # None for a dense model
    paths: PathStats | None
    block_norms: dict[tuple[int | None, str], float]  # by block, or None outside all, and component
    figures: dict[str, float]  # the objective's own, by their metric names
    dtype: torch.dtype = torch.float32  # that the forward passes computed in
    exchange: Mapping[str, float] = {}  # expert parallelism's figures, by their metric names

    @property
    def may_overflow(self) -> bool:
        """Whether a gradient that is not finite only means that fp16 is finding its loss scale."""
        return self.dtype == torch.float16 and math.isfinite(self.loss)


class Shard(NamedTuple):
    """A run of a named tensor's flattened elements: the part that one rank holds."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: Tensor  # a 1-D view, so writing to it changes the original


class LazyTensor(NamedTuple):
    """One that is read a run of its first dimension at a time, and so is never held whole."""

    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]
