"""A model as lm-eval calls it."""

import copy
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.tokenizer import boundary_ids, with_start
from moe_train.models.rope import longest_sequence


class TaskModel(HFLM):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,
        batch_size: int,
    ) -> None:
        super().__init__(
            model,
            "causal",
            tokenizer=with_start(copy.deepcopy(tokenizer)),
            batch_size=batch_size,
            max_length=longest_sequence(model.config),
            prefix_token_id=boundary_ids(tokenizer)[0],
        )
        self._device = device  # a sharded parameter's may be another

    def loglikelihood_rolling(self, *args: Any, **options: Any) -> Any:
        """lm-eval puts a start token there itself, and would score the tokenizer's as text."""
        self.add_bos_token: bool | None = False
        try:
            return super().loglikelihood_rolling(*args, **options)
        finally:
            self.add_bos_token = None
