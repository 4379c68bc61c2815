"""Continues a text: token by token, unless the objective is a `Writer` with a way of its own."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.tokenizer import boundary_ids, encode, start_ids
from moe_train.errors import UserError
from moe_train.models.generation import Sampling, extend_causally
from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import NoText


class Writer:
    in_windows = False  # so that a text may be longer than a sequence

    def extend(self, model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
        """Return the prompt and more, drawn with torch's generator."""
        return extend_causally(model, prompt, sampling)

    def ids_of(self, tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
        ids = start_ids(tokenizer) + encode(tokenizer, [prompt])[0]
        return ids or [boundary_ids(tokenizer)[0]]

    def text_of(self, tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
        return str(
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def write(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        sampling: Sampling,
    ) -> str:
        """Return the text that follows the prompt."""
        with (
            torch.random.fork_rng([sampling.device] if sampling.device.type == "cuda" else []),
            torch.no_grad(),
        ):
            torch.manual_seed(sampling.seed)
            extended = self.extend(model, prompt, sampling)
        # Decoded together, since a tokenizer may drop the space that begins a text.
        return self.text_of(tokenizer, extended)[len(self.text_of(tokenizer, prompt)) :]


def writer_of(objective: Objective) -> Writer:
    if isinstance(objective, NoText):
        raise UserError(objective.cannot_write)
    return objective if isinstance(objective, Writer) else Writer()
