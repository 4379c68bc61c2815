"""The substitution test: replaces a router's logits with ones that know less, and scores that."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train.objectives.score import Score, total_of
from moe_train.records import Batch
from moe_train.routing.connections import LayerMixer
from moe_train.routing.context import Tokens
from moe_train.routing.noise import keyed_uniform
from moe_train.routing.router import Router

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
    """Return the batches' total score with the `learned` routes, and with each substitute.

    The tables are fitted on `fitting`, whose first batch also supplies the other sequences.
    """
    tables: dict[_Call, _MeanLogits] = defaultdict(_MeanLogits)
    for batch in reversed(fitting):  # so that the first is recorded last
        other_sequences, _ = _record(routers, score, batch)
        for call, (tokens, logits) in other_sequences.items():
            tables[call].add(tokens, logits)

    def from_table(key: str, call: _Call, tokens: Tokens, logits: Tensor) -> Tensor:
        return tables[call].look_up(key, tokens) if call in tables else logits

    in_other_sequence = partial(_in_other_sequence, fitting[0].valid.sum(1))
    totals: dict[str, Score] = {}
    for number, batch in enumerate(batches):
        recording, learned = _record(routers, score, batch)
        rewrites: dict[str, _Rewrite] = {
            "token": partial(from_table, "token"),
            "position": partial(from_table, "position"),
            "other_row": partial(_borrow, other_sequences, in_other_sequence),
            "shuffle": partial(_borrow, recording, partial(_shuffled, batch.valid, number)),
            "mean": partial(from_table, "mean"),
        }
        scores = {"learned": learned}
        for name, rewrite in rewrites.items():
            with _rewriting(routers, rewrite):
                scores[name] = score(batch)
        for name, added in scores.items():
            totals[name] = total_of([added, totals[name]]) if name in totals else added
    return totals


class _MeanLogits:
    """A call's mean logits: by token id, by position in the document, and over all tokens."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # [rows, E + 1]; the last column counts

    def add(self, tokens: Tokens, logits: Tensor) -> None:
        counted = pad(logits, (0, 1), value=1)
        for key, rows in _table_rows(tokens).items():
            sums = _long_enough(self._sums.get(key, counted[:0]), rows)
            self._sums[key] = sums.index_add_(0, rows, counted)

    def look_up(self, key: str, tokens: Tokens) -> Tensor:
        """Return the tokens' means. An id or position that was never seen gets the mean of all."""
        rows = _table_rows(tokens)[key]
        sums = _long_enough(self._sums[key], rows)[rows]
        sums = sums.where(sums[:, -1:] > 0, self._sums["mean"])
        return sums[:, :-1] / sums[:, -1:]


def _table_rows(tokens: Tokens) -> dict[str, Tensor]:
    return {"token": tokens.ids, "position": tokens.positions, "mean": torch.zeros_like(tokens.ids)}


def _long_enough(table: Tensor, rows: Tensor) -> Tensor:
    missing = int(rows.max()) + 1 - len(table) if len(rows) else 0
    return pad(table, (0, 0, 0, missing)) if missing > 0 else table


def _borrow(
    recording: _Recording,
    donors_of: Callable[[Tokens], Tokens],
    call: _Call,
    tokens: Tokens,
    logits: Tensor,
) -> Tensor:
    """Return each donor's logits or, if its path skipped this call, the next recorded token's."""
    if call not in recording:
        return logits
    recorded_tokens, recorded_logits = recording[call]
    places = torch.searchsorted(recorded_tokens.numbers(), donors_of(tokens).numbers())
    return recorded_logits[places % len(recorded_logits)]


def _in_other_sequence(lengths: Tensor, tokens: Tokens) -> Tokens:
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
        valid = tokens.valid.nonzero()[:, 0]
        if len(valid):
            recording[call] = tokens.take(valid, tokens.depth), logits[valid]
        return logits

    with _rewriting(routers, note):
        learned = score(batch)
    return recording, learned


@contextmanager
def _rewriting(routers: Sequence[Chooser], rewrite: _Rewrite) -> Iterator[None]:
    def hook(router: Chooser, logits: Tensor, tokens: Tokens) -> Tensor:
        return rewrite((router, tokens.depth), tokens, logits)

    with ExitStack() as stack:
        for router in routers:
            stack.enter_context(router.logits_tap.hooked(partial(hook, router)))
        yield
