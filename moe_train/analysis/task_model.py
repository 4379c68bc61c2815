"""Our subclasses of lm-eval's model and task manager. Importing this needs lm-eval."""

import copy
import json
from collections import defaultdict
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.tasks import TaskManager
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.tokenizer import boundary_ids, with_start
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.generation import Sampling
from moe_train.models.rope import longest_sequence
from moe_train.sampling.rows import PromptRow
from moe_train.sampling.sampler import end_ids
from moe_train.sampling.texts import complete

_DRAWING_KEYS = {"until", "max_gen_toks", "min_new_tokens", "do_sample", "temperature", "top_p"}
# Values of transformers' other settings that leave a draw as it is.
_NEUTRAL = {"num_beams": 1, "top_k": 0, "repetition_penalty": 1}


class TaskModel(HFLM):
    """A model as lm-eval calls it. With `chat`, prompts go through the chat template."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,
        batch_size: int,
        chat: bool,
        lockstep: Ranks | None = None,
    ) -> None:
        super().__init__(
            model,
            "causal",
            tokenizer=with_start(copy.deepcopy(tokenizer)),
            batch_size=batch_size,
            max_length=longest_sequence(model.config),
            prefix_token_id=boundary_ids(tokenizer)[0],
            add_bos_token=False if chat else None,  # a template writes any start token itself
        )
        self.chat = chat
        self._device = device  # a sharded parameter's may be another
        self._lockstep = lockstep

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Answer through our sampler, with the requests of the same settings together."""
        groups: dict[str, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True, default=str)].append(number)
        answers: dict[int, str] = {}
        for numbers in groups.values():
            contexts = {number: requests[number].args[0] for number in numbers}
            answers |= self._answers(contexts, requests[numbers[0]].args[1])
        return [answers[number] for number in range(len(requests))]

    def _answers(self, contexts: dict[int, str], given: dict[str, Any]) -> dict[int, str]:
        settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        sampling = self._sampling(settings)
        until = [text for text in handle_stop_sequences(settings["until"], eos=None) if text]
        # A token has at least one byte. One more keeps a leading space from being dropped.
        lookback = 1 + max((len(text.encode()) for text in until), default=0)

        def has_stop_text(ids: list[int]) -> bool:
            ending = self.tok_decode(ids[-lookback:], skip_special_tokens=False)
            return any(text in ending for text in until)

        room = self.max_length - sampling.max_new_tokens
        rows = (
            PromptRow.of_ids(self._context_ids(context)[-room:], number)
            for number, context in contexts.items()
        )
        answers = {}
        for row, _, [completion] in complete(
            self.model, self.tokenizer, rows, sampling, stop=has_stop_text, ranks=self._lockstep
        ):
            text = self.tok_decode(completion.ids)
            answers[row.number] = postprocess_generated_text(text, until, None)
        return answers

    def _context_ids(self, context: str) -> list[int]:
        ids: list[int] = self.tok_encode(context)
        return ids or [self.prefix_token_id]

    def _sampling(self, settings: dict[str, Any]) -> Sampling:
        for key in sorted(settings.keys() - _DRAWING_KEYS):
            if settings[key] not in (None, _NEUTRAL.get(key)):
                raise ValueError(
                    f"{key} is not supported; the sampler takes {', '.join(sorted(_DRAWING_KEYS))}"
                )
        most_tokens = settings["max_gen_toks"]
        if not 0 < most_tokens < self.max_length:
            raise ValueError(
                f"max_gen_toks ({most_tokens}) must be at least 1, and less than the model's "
                f"longest sequence ({self.max_length})"
            )
        return Sampling(
            most_tokens,
            self._device,
            min_new_tokens=int(settings.get("min_new_tokens", 0)),
            temperature=float(settings.get("temperature", 1)) if settings["do_sample"] else 0,
            top_p=float(settings.get("top_p", 1)),
            stop_ids=(
                boundary_ids(self.tokenizer)[1],
                *end_ids(self.model, self.tokenizer, self.chat),
            ),
        )

    def loglikelihood_rolling(self, *args: Any, **options: Any) -> Any:
        """Score whole texts without the tokenizer's start token, since lm-eval adds its own."""
        self.add_bos_token: bool | None = False
        try:
            return super().loglikelihood_rolling(*args, **options)
        finally:
            self.add_bos_token = False if self.chat else None


class FewShotSafeManager(TaskManager):
    """Keeps a question out of its own solved examples.

    lm-eval does so only if the task names its test split as the examples' split, but it also draws
    them from there if the task has no other.
    """

    def load(self, task_list: Any) -> Any:
        loaded = super().load(task_list)
        for task in loaded["tasks"].values():
            config = task.config
            examples = getattr(task, "fewshot_cfg", None)
            if examples and examples.split is None and examples.samples is None:
                drawn_from = config.training_split or config.validation_split or config.test_split
                if drawn_from == config.test_split:
                    examples.split = drawn_from
        return loaded
