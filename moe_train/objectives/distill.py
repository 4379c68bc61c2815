"""Distillation: the KL divergence from a frozen teacher's next-token distribution."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from moe_train.models.readout import Logits
from moe_train.objectives.comparing import Comparing, scored_tokens
from moe_train.objectives.objective import Outcome
from moe_train.records import IGNORE, Batch


class Distill(Comparing):
    is_tokenwise = True

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        settings = self.config.objective
        tokens = scored_tokens(batch)
        targets = batch.targets.flatten()[tokens]
        teacher = self.frozen_logits(model, batch, tokens).reader()
        parts = torch.zeros(2, device=targets.device)

        def loss_of(logits: Tensor, chunk: slice) -> Tensor:
            teacher_logits = teacher(chunk)
            width = min(logits.shape[1], teacher_logits.shape[1])  # either may be padded
            width = min(width, self.shared_tokens or width)
            log_student = (logits[:, :width] / settings.temperature).log_softmax(1)
            log_teacher = (teacher_logits[:, :width] / settings.temperature).log_softmax(1)
            kl = (log_teacher.exp() * (log_teacher - log_student)).sum(1)
            kl = kl.where(targets[chunk] != IGNORE, 0)
            plain = logits if settings.lm_share else logits.detach()
            lm_loss = cross_entropy(plain, targets[chunk], ignore_index=IGNORE, reduction="none")
            parts.add_(torch.stack([kl.sum(), lm_loss.sum()]).detach())
            return (1 - settings.lm_share) * kl + settings.lm_share * lm_loss

        loss, _ = Logits.of(model, batch, tokens).loss(loss_of)
        return Outcome(loss, {"kl": parts[0], "lm_loss": parts[1]})
