"""Does a router matter? Replaces its logits with ones that know less, and measures the loss."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from moe_train.objectives.score import Score, total_of
from moe_train.records import Batch
from moe_train.routing.connections import LayerMixer
from moe_train.routing.context import Tokens
from moe_train.routing.noise import keyed_uniform
from moe_train.routing.router import Router

WAYS = ("token", "position", "other_row", "shuffle", "mean")

Chooser = Router | LayerMixer
_Call = tuple[Chooser, int]  # and the depth of its pass
_Rewrite = Callable[[_Call, Tokens, Tensor], Tensor]  # a call's logits -> those that it uses
_Recording = dict[_Call, tuple[Tokens, Tensor]]


def substitution_scores(
    routers: Sequence[Chooser],
    score: Callable[[Batch], Score],
    fitting: Sequence[Batch],
    batches: Iterable[Batch],
) -> dict[str, Score]:
    """For the `learned` routes and each of `WAYS`, summed over the batches.

    The tables are fitted on `fitting`, whose first batch also supplies the other rows.
    """
    tables: dict[_Call, _Tables] = defaultdict(_Tables)
    for batch in reversed(fitting):
        others, _ = _record(routers, score, batch)
        for call, (tokens, logits) in others.items():
            tables[call].add(tokens, logits)

    def from_table(way: str, call: _Call, tokens: Tokens, own: Tensor) -> Tensor:
        return tables[call].look_up(way, tokens) if call in tables else own

    other_row = partial(_other_row, fitting[0].valid.sum(1))
    totals: dict[str, Score] = {}
    for number, batch in enumerate(batches):
        own, learned = _record(routers, score, batch)
        rewrites: dict[str, _Rewrite] = {way: partial(from_table, way) for way in WAYS}
        rewrites["other_row"] = partial(_borrow, others, other_row)
        rewrites["shuffle"] = partial(_borrow, own, partial(_shuffled, batch.valid, number))
        scores = {"learned": learned}
        for way, rewrite in rewrites.items():
            with _rewriting(routers, rewrite):
                scores[way] = score(batch)
        for way, each in scores.items():
            totals[way] = total_of([each, totals[way]]) if way in totals else each
    return totals


class _Tables:
    """A call's mean logits: by token id, by position in the document, and over all tokens."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # [keys, E + 1]; the last column counts

    def add(self, tokens: Tokens, logits: Tensor) -> None:
        counted = torch.nn.functional.pad(logits, (0, 1), value=1)
        for way in ("token", "position", "mean"):
            keys = _keys(way, tokens)
            sums = self._covering(self._sums.get(way, counted[:0]), keys)
            self._sums[way] = sums.index_add_(0, keys, counted)

    def look_up(self, way: str, tokens: Tokens) -> Tensor:
        """A key that was never seen gets the mean of all."""
        keys = _keys(way, tokens)
        sums = self._covering(self._sums[way], keys)[keys]
        sums = sums.where(sums[:, -1:] > 0, self._sums["mean"])
        return sums[:, :-1] / sums[:, -1:]

    @staticmethod
    def _covering(sums: Tensor, keys: Tensor) -> Tensor:
        missing = int(keys.max()) + 1 - len(sums) if len(keys) else 0
        return torch.nn.functional.pad(sums, (0, 0, 0, missing)) if missing > 0 else sums


def _keys(way: str, tokens: Tokens) -> Tensor:
    return {"token": tokens.ids, "position": tokens.positions, "mean": tokens.ids * 0}[way]


def _borrow(
    recording: _Recording,
    donors: Callable[[Tokens], Tokens],
    call: _Call,
    tokens: Tokens,
    own: Tensor,
) -> Tensor:
    """Each donor's logits or, if it took a path without this call, the next recorded token's."""
    if call not in recording:
        return own
    recorded, logits = recording[call]
    return logits[torch.searchsorted(recorded.numbers(), donors(tokens).numbers()) % len(logits)]


def _other_row(lengths: Tensor, tokens: Tokens) -> Tokens:
    rows = tokens.rows % len(lengths)
    return tokens._replace(rows=rows, columns=tokens.columns % lengths[rows].clamp_min(1))


def _shuffled(valid: Tensor, key: int, tokens: Tokens) -> Tokens:
    rows = torch.arange(len(valid), device=valid.device)
    order = keyed_uniform(valid.shape[1], rows, key).where(valid, 2).argsort(1)  # padding last
    return tokens._replace(columns=order[tokens.rows, tokens.columns])


def _record(
    routers: Sequence[Chooser], score: Callable[[Batch], Score], batch: Batch
) -> tuple[_Recording, Score]:
    recording = {}

    def note(call: _Call, tokens: Tokens, logits: Tensor) -> Tensor:
        if len(valid := tokens.valid.nonzero()[:, 0]):
            recording[call] = tokens.take(valid, tokens.depth), logits[valid]
        return logits

    with _rewriting(routers, note):
        return recording, score(batch)


@contextmanager
def _rewriting(routers: Sequence[Chooser], rewrite: _Rewrite) -> Iterator[None]:
    def hook(router: Chooser, logits: Tensor, tokens: Tokens) -> Tensor:
        return rewrite((router, tokens.depth), tokens, logits)

    with ExitStack() as stack:
        for router in routers:
            stack.enter_context(router.logits_tap.hooked(partial(hook, router)))
        yield
