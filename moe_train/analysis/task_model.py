"""Our subclasses of lm-eval's model and task manager. Importing this needs lm-eval."""

import copy
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.tokenizer import boundary_ids, with_start
from moe_train.models.rope import longest_sequence


class TaskModel(HFLM):
    """A model as lm-eval calls it. With `chat`, prompts go through the chat template."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,
        batch_size: int,
        chat: bool,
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
