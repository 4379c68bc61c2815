"""Accuracy by generation: a model answers some rows greedily, and a reward scores the answers."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.readers.rows import ANSWER
from moe_train.data.tokenizer import encode
from moe_train.data.validation_rows import HeldRow
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.models.generation import Sampling
from moe_train.objectives.writer import Writer
from moe_train.sampling.rewards.reward import Scores
from moe_train.sampling.rewards.weighted import WeightedReward
from moe_train.sampling.rows import Attempt, PromptRow, RowEncoder
from moe_train.sampling.texts import complete
from moe_train.tracking.answers import Answer

logger = logging.getLogger(__name__)

LEAST_NEW_TOKENS = 256


class Reply(NamedTuple):
    """What the model wrote for one row."""

    number: int  # of the row
    attempt: Attempt


class Results(NamedTuple):
    answers: list[Answer]
    metrics: dict[str, float]  # empty if the reward has failed
    failure: UserError | None = None


class Quiz:
    """Rows, numbered from 0, with the reward that scores a model's replies to them."""

    def __init__(
        self,
        rows: Sequence[PromptRow],
        reward: WeightedReward,
        tokenizer: PreTrainedTokenizerBase,
        writer: Writer,
        max_new_tokens: int | None = None,
    ) -> None:
        """Refuse rows that the reward cannot take, as far as that shows without a model."""
        if not rows:
            raise UserError("the data has no rows to answer")
        self.rows = rows
        self.reward = reward
        self.max_new_tokens = max_new_tokens or _room_for_answers(rows, tokenizer)
        self._tokenizer = tokenizer
        self._writer = writer
        reward.check([row.attempt() for row in rows])

    def replies(
        self,
        model: PreTrainedModel,
        device: torch.device,
        share: slice = slice(None),
        ranks: Ranks | None = None,
    ) -> Iterator[Reply]:
        """Yield the replies to a share of the rows. `ranks` is as for `sample`."""
        sampling = Sampling(self.max_new_tokens, device, temperature=0)
        completed = complete(
            model, self._tokenizer, self.rows[share], sampling, writer=self._writer, ranks=ranks
        )
        for each in completed:
            [attempt] = each.attempts()
            yield Reply(each.row.number, attempt)

    def score(self, replies: Iterable[Reply], step: int = 0, steps: int = 0) -> Results:
        """Return the results, in the rows' order. If the reward fails, they keep the answers."""
        attempts = [reply.attempt for reply in sorted(replies, key=lambda reply: reply.number)]
        try:
            scores = self.reward.score(attempts, step, steps)
        except UserError as error:
            return Results(Scores.none_for(attempts).answers(attempts), {}, error)
        answers = scores.answers(attempts)
        logged = {f"val/reward/{name}": fmean(values) for name, values in scores.metrics.items()}
        return Results(answers, _metrics_of(answers) | logged)

    def caveats(self, answers: Sequence[Answer], limit_name: str) -> Iterator[str]:
        """Yield what a reader of the mean reward must know. `limit_name` is the user's setting."""
        cut_off = [answer for answer in answers if answer.cut_off]
        if cut_off:
            limit = "the model's context"
            if any(answer.tokens == self.max_new_tokens for answer in cut_off):
                limit = f"{limit_name} ({self.max_new_tokens:,})"
            yield (
                f"{len(cut_off):,} of {len(answers):,} answers were cut off by {limit}, and are "
                "scored as they stood"
            )
        if unscored := sum(answer.reward is None for answer in answers):
            yield f"the reward gave None for {unscored:,} answer(s), which the mean leaves out"


def rows_to_ask(held: Iterable[HeldRow], encoder: RowEncoder, limit: int) -> list[PromptRow]:
    """Return the first of a run's validation rows that have a last answer to hold back.

    Training takes rows that cannot be asked, such as one with an empty prompt, so those are left
    out with a warning.
    """
    rows: list[PromptRow] = []
    faults = []
    for _, record, place, reader in held:
        try:
            [question] = reader.questions(iter([(record, place)]))
            if question.answer is None:
                raise UserError(f"{place}: it does not end with an answer to learn")
            rows.append(encoder.row(question, len(rows)))
        except UserError as error:
            faults.append(error)
        if len(rows) == limit:
            break
    if faults and not rows:
        raise UserError(f"no validation row can be asked for a reward; the first is {faults[0]}")
    if faults:
        logger.warning("%d validation row(s) get no reward, such as %s", len(faults), faults[0])
    return rows


def _room_for_answers(rows: Sequence[PromptRow], tokenizer: PreTrainedTokenizerBase) -> int:
    """Return twice the tokens of the longest answer, be it held back or given in a column."""
    longest = 0
    for row in rows:
        texts = [str(row.columns.get(ANSWER, "")), row.held_back]
        longest = max(longest, *map(len, encode(tokenizer, texts)))
    return max(LEAST_NEW_TOKENS, 2 * longest)


def _metrics_of(answers: Sequence[Answer]) -> dict[str, float]:
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    return {
        "val/reward": fmean(rewards) if rewards else math.nan,
        "val/answers": len(rewards),
        "val/answers_cut_off": fmean(answer.cut_off for answer in answers),
        "val/answer_tokens": fmean(answer.tokens for answer in answers),
    }
