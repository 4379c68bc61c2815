"""Does the graph between heads depend on its row? The substitution test, for a row's one choice."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from moe_train.extensions.head_gates.graph import HeadGraph
from moe_train.objectives.score import Score, total_of
from moe_train.records import Batch


@torch.no_grad()
def graph_substitution_scores(
    graph: HeadGraph,
    score: Callable[[Batch], Score],
    fitting: Sequence[Batch],
    batches: Iterable[Batch],
) -> dict[str, Score]:
    """For the `learned` graphs, those of other rows, and the mean of those rows' logits.

    A graph has no token or position of its own, so the other ways do not apply.
    """
    others = graph.logits(fitting[0].input_ids)
    total = torch.stack([graph.logits(batch.input_ids).sum(0) for batch in fitting]).sum(0)
    mean = total / sum(len(batch.valid) for batch in fitting)
    ways: dict[str, Callable[[Tensor], Tensor]] = {
        "learned": lambda own: own,
        "other_row": lambda own: others[torch.arange(len(own)) % len(others)],
        "mean": mean.expand_as,
    }
    scores: dict[str, list[Score]] = {way: [] for way in ways}
    for batch in batches:
        for way, logits in ways.items():
            with graph.logits_tap.hooked(logits):
                scores[way].append(score(batch))
    return {way: total_of(own) for way, own in scores.items()}
