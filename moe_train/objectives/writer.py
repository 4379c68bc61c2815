"""How a kind of model spells a text, and how one writes if not token by token."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.tokenizer import (
    boundary_ids,
    encode,
    special_spellings,
    start_ids,
    uses_special_tokens,
)
from moe_train.errors import UserError
from moe_train.models.generation import Sampling
from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import NoText


class Writer:
    """Turns texts into a model's tokens, and back. The sampler draws the tokens."""

    def ids_of(
        self, tokenizer: PreTrainedTokenizerBase, text: str, keep_special: bool = False
    ) -> list[int]:
        """Return the tokens of a training document that begins with the text."""
        keep_special = keep_special or uses_special_tokens(text, special_spellings(tokenizer))
        [ids] = encode(tokenizer, [text], keep_special)
        start = start_ids(tokenizer)
        if not (keep_special and ids[:1] == start):
            ids = start + ids
        return ids or [boundary_ids(tokenizer)[0]]

    def text_of(self, tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
        return str(
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )


class WindowWriter(Writer):
    """An objective whose model writes a window at a time, and so may outrun its positions."""

    def extend(self, model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
        """Return the prompt and `max_new_tokens` more, drawn with torch's generator."""
        raise NotImplementedError

    def write(self, model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
        """Return the tokens that follow the prompt. They depend on the seed, and on no state."""
        with (
            torch.random.fork_rng([sampling.device] if sampling.device.type == "cuda" else []),
            torch.no_grad(),
        ):
            torch.manual_seed(sampling.seed)
            return self.extend(model, prompt, sampling)[len(prompt) :]


def writer_of(objective: Objective) -> Writer:
    if isinstance(objective, NoText):
        raise UserError(objective.cannot_write)
    return objective if isinstance(objective, Writer) else Writer()
