"""Validation for a run that samples: the model first writes the text that it is then scored on."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.schema import Config
from moe_train.data.store import Piece, Store
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.generation import Sampling
from moe_train.records import IGNORE
from moe_train.sampling.texts import complete
from moe_train.training.on_policy.prompts import PromptStore, first_prompts, prompt_stores


class _WrittenStore(Store):
    """Prompts with a completion each, of which only the completion is scored."""

    def __init__(self, prompts: PromptStore, pieces: Sequence[Piece]) -> None:
        super().__init__(Path(), prompts.info)
        self._pieces = pieces

    def row_count(self, seq_len: int) -> int:
        return len(self._pieces)

    def row(self, number: int, seq_len: int) -> list[Piece]:
        return list(self._pieces[number : number + 1])


def written_stores(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stores: Mapping[str, Store],
    config: Config,
    ranks: Ranks,
    lockstep: Ranks | None = None,
) -> dict[str, Store]:
    """Return each store's first prompts, as the model completes them. Every rank gets them all.

    The draws are the same in every validation, and in every run.
    """
    settings = config.objective
    sampling = Sampling(settings.max_new_tokens, ranks.device, 0, settings.temperature, top_p=1.0)

    def own_pieces(store: PromptStore) -> list[tuple[int, Piece]]:
        rows = first_prompts([store], config.eval.reward_limit)[ranks.rank :: ranks.size]
        completed = complete(model, tokenizer, rows, sampling, ranks=lockstep)
        return [(row.number, _piece_of(row.ids, each.ids)) for row, _, [each] in completed]

    def written(store: PromptStore) -> Store:
        pieces = dict(chain(*ranks.on_each(lambda: own_pieces(store))))
        return _WrittenStore(store, [pieces[number] for number in sorted(pieces)])

    return dict(zip(stores, map(written, prompt_stores(stores)), strict=True))


def _piece_of(prompt: list[int], completion: list[int]) -> Piece:
    unscored = [IGNORE] * (len(prompt) - 1)
    return Piece(np.array(prompt + completion[:-1]), np.array(unscored + completion))
