"""What the feed-forward slot is not given, and what it has no way to return."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from moe_train.records import RoutingRecord, Sharing

PATHS = -1  # stands for a layer's path router, where a group's number would

_autograd = ModuleTracker()  # which knows whether a backward pass is running


class Tokens(NamedTuple):
    """What a router may know of its T tokens, beside their hidden states. Tensors are [T]."""

    ids: Tensor  # -1 where the model was given embeddings
    positions: Tensor  # within the document
    valid: Tensor  # False on padding
    rows: Tensor  # within the micro-batch
    columns: Tensor  # within the row
    first_row: Tensor | None = None  # [], of the micro-batch in the step. None outside a step
    depth: int = 0  # passes that these tokens have made through the layer already
    has_ids: bool = True  # so that nobody need wait for the device to see a -1
    copies: "Copies | None" = None  # where these are only a batch's distinct tokens

    @classmethod
    def of(
        cls,
        ids: Tensor,
        positions: Tensor,
        valid: Tensor,
        first_row: Tensor | None = None,
        has_ids: bool = True,
    ) -> "Tokens":
        """From [R, L] tensors."""
        places = (torch.arange(size, device=ids.device) for size in ids.shape)
        fields = ids, positions, valid, *torch.meshgrid(*places, indexing="ij")
        ids, positions, valid, rows, columns = (field.flatten() for field in fields)
        return cls(ids, positions, valid, rows, columns, first_row, has_ids=has_ids)

    @classmethod
    def unknown(cls, rows: int, length: int, device: torch.device) -> "Tokens":
        """Of which only the number is known."""
        positions = torch.arange(length, device=device).expand(rows, length)
        return cls.of(torch.full_like(positions, -1), positions, positions >= 0, has_ids=False)

    def take(self, index: Tensor, depth: int) -> "Tokens":
        ids, positions, valid, rows, columns = (field[index] for field in self[:5])
        return Tokens(ids, positions, valid, rows, columns, self.first_row, depth, self.has_ids)

    def distinct(self, sharing: Sharing) -> "Tokens":
        """Return those that a model computes, each in the row and column of its first copy."""
        return self.take(sharing.places, self.depth)._replace(copies=Copies(self, sharing.sources))

    def numbers(self) -> Tensor:
        """Rising, and the same for a token however its global batch is split."""
        rows = self.rows if self.first_row is None else self.first_row + self.rows
        return rows << 32 | self.columns


class Copies(NamedTuple):
    """All of a batch's tokens, of which a model computes the distinct ones."""

    tokens: Tokens
    sources: Tensor  # [T] the distinct token that each is a copy of; any on padding


class Decision(NamedTuple):
    """One call of one router."""

    tokens: Tokens
    record: RoutingRecord  # with padding's slots empty
    taken: Tensor  # the record's indices, less those over an expert's capacity

    def for_all_copies(self) -> "Decision":
        """Return the decision as it would be, had no token been shared."""
        if self.tokens.copies is None:
            return self
        tokens, sources = self.tokens.copies
        indices, weights, logits, probabilities = (x.index_select(0, sources) for x in self.record)
        indices = indices.where(tokens.valid[:, None], logits.shape[1])
        # Every choice is taken, since a model that limits its experts' capacity shares nothing.
        return Decision(tokens, RoutingRecord(indices, weights, logits, probabilities), indices)


class RoutingContext:
    """Collects one layer's decisions on one micro-batch.

    A decision replaces the one before it, and a layer that is recomputed counts nothing twice. A
    layer never names itself here, so that one compiled graph serves them all.
    """

    def __init__(self, every_call: bool = False) -> None:
        """With `every_call`, each decision counts as a new pass, and replaces none."""
        self._every_call = every_call
        self.decisions: dict[tuple[int, int], Decision] = {}  # by group and pass
        self.differentiable = False

    def note(self, group: int, decision: Decision, further: bool = False) -> None:
        """A `further` decision is a new pass. Passes with gradients displace those without."""
        if torch.is_grad_enabled() and not self.differentiable:
            self.decisions, self.differentiable = {}, True
        if torch.is_grad_enabled() != self.differentiable:
            return
        key = group, len(self.decisions) if further or self._every_call else decision.tokens.depth
        # A recomputed decision would keep its block's activations until backward has ended.
        if torch.compiler.is_compiling() or not (_autograd.is_bw and key in self.decisions):
            self.decisions[key] = decision

    def pooled(self, group: int) -> Decision:
        """A router's passes, end to end."""
        return joined([decision for (own, _), decision in self.decisions.items() if own == group])


def joined(decisions: Sequence[Decision]) -> Decision:
    """End to end."""
    if len(decisions) == 1:
        return decisions[0]
    tokens, records, taken = zip(*decisions, strict=True)
    ids, positions, valid, rows, columns = map(torch.cat, [*zip(*tokens, strict=True)][:5])
    record = RoutingRecord(*map(torch.cat, zip(*records, strict=True)))
    all_taken = all(decision.taken is decision.record.indices for decision in decisions)
    return Decision(
        Tokens(ids, positions, valid, rows, columns, tokens[0].first_row),
        record,
        record.indices if all_taken else torch.cat(taken),
    )
