"""The part of `moe_train.evaluate` that scores a model's own answers with a reward."""

import logging
from collections.abc import Sequence
from pathlib import Path

from moe_train.config.data import SourceConfig
from moe_train.data.listing import with_validation_splits
from moe_train.data.sources import find_source
from moe_train.inference.author import Author
from moe_train.inference.data import RunData
from moe_train.inference.options import Drawing
from moe_train.progress import row_progress
from moe_train.sampling.rewards.quiz import LEAST_NEW_TOKENS, Quiz
from moe_train.sampling.rewards.weighted import WeightedReward
from moe_train.sampling.rows import RowEncoder
from moe_train.tracking.answers import write_answers

logger = logging.getLogger(__name__)

GREEDY = Drawing(LEAST_NEW_TOKENS, min_new_tokens=0, temperature=0.0, top_p=1.0, seed=0)


def open_quiz(
    author: Author,
    encoder: RowEncoder,
    reward: WeightedReward,
    paths: Sequence[str] | None,
    limit: int | None,
    max_new_tokens: int | None,
) -> Quiz:
    """Read the rows of those paths or, without any, those that the run's own reward would get."""
    if paths is None:
        run_data = RunData(author.source)
        rows = run_data.validation_prompts(encoder, limit or author.config.eval.reward_limit)
        max_new_tokens = max_new_tokens or run_data.config.reward_max_new_tokens
    else:
        given = {path: SourceConfig(path=[path]) for path in paths}
        data = with_validation_splits(author.data.model_copy(update={"val": given}))
        sources = [find_source(source, data) for source in (data.val or {}).values()]
        rows = list(encoder.rows(author.questions(sources, limit)))
        encoder.warn_of_remarks(", ".join(paths))
    return Quiz(rows, reward, author.tokenizer, author.writer, max_new_tokens)


def reward_metrics(author: Author, quiz: Quiz, out: Path | None) -> dict[str, float]:
    """Have the model answer the quiz. `out` gets the answers, also if the reward fails."""
    replies = []
    with (
        author.loaded() as (runner, _),
        runner.computing(),
        row_progress("answering", len(quiz.rows)) as advance,
    ):
        for reply in quiz.replies(runner.model, runner.device):
            replies.append(reply)
            advance(1)
    answers, metrics, failure = quiz.score(replies)
    if out:
        write_answers(out, answers)
    if failure:
        raise failure
    for caveat in quiz.caveats(answers, "--max-new-tokens"):
        logger.warning("%s", caveat)
    return metrics
