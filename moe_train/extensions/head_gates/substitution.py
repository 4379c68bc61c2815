"""The substitution test for gated heads: does the graph between them depend on its sequence?"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.extensions.head_gates.graph import HeadGraph
from moe_train.objectives.score import Score, total_of
from moe_train.records import Batch


def substitution_tests(model: PreTrainedModel) -> dict[str, Callable[..., dict[str, Score]]]:
    return {"connections": partial(graph_substitution_scores, model.model.graph)}


@torch.no_grad()
def graph_substitution_scores(
    graph: HeadGraph,
    score: Callable[[Batch], Score],
    fitting: Sequence[Batch],
    batches: Iterable[Batch],
) -> dict[str, Score]:
    """Score the `learned` graphs, those of other sequences, and the mean of those ones' logits.

    A graph has no token or position of its own, so the other ways do not apply.
    """
    others = graph.logits(fitting[0].input_ids)
    total = torch.stack([graph.logits(batch.input_ids).sum(0) for batch in fitting]).sum(0)
    mean = total / sum(len(batch.valid) for batch in fitting)
    ways: dict[str, Callable[[Tensor], Tensor]] = {
        "learned": lambda logits: logits,
        "other_row": lambda logits: others[torch.arange(len(logits)) % len(others)],
        "mean": mean.expand_as,
    }
    scores: dict[str, list[Score]] = {way: [] for way in ways}
    for batch in batches:
        for way, substitute in ways.items():
            with graph.logits_tap.hooked(substitute):
                scores[way].append(score(batch))
    return {way: total_of(by_batch) for way, by_batch in scores.items()}
