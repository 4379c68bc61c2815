"""Distillation: the KL divergence between a frozen teacher's next-token distribution and ours."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss
from transformers import PreTrainedModel

from moe_train.models.readout import Logits
from moe_train.objectives.comparing import Comparing, scored_tokens
from moe_train.objectives.objective import Outcome
from moe_train.objectives.on_policy import OnPolicy, by_position
from moe_train.records import IGNORE, Batch


class _Terms(NamedTuple):
    """What is known of each of T tokens, without gradients."""

    kl: Tensor
    lm_loss: Tensor
    logprobs: Tensor  # of its target, at the temperature


class Distill(Comparing):
    is_tokenwise = True

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        tokens = scored_tokens(batch)
        teacher = self.frozen_logits(model, batch, tokens)
        student = Logits.of(model, batch, tokens)
        loss, terms = self._divergence(student, teacher, batch.targets.flatten()[tokens])
        return Outcome(loss, {"kl": terms.kl.sum(), "lm_loss": terms.lm_loss.sum()})

    def _divergence(
        self, student: Logits, teacher: Logits, targets: Tensor
    ) -> tuple[Tensor, _Terms]:
        settings = self.config.objective
        read_teacher = teacher.reader()
        terms = _Terms(*torch.zeros(3, len(targets), device=targets.device))

        def loss_of(logits: Tensor, chunk: slice) -> Tensor:
            teacher_logits = read_teacher(chunk)
            width = min(logits.shape[1], teacher_logits.shape[1])  # either may be padded
            width = min(width, self.shared_tokens or width)
            log_student = (logits[:, :width] / settings.temperature).log_softmax(1)
            log_teacher = (teacher_logits[:, :width] / settings.temperature).log_softmax(1)
            if settings.divergence == "reverse":
                kl = (log_student.exp() * (log_student - log_teacher)).sum(1)
            else:
                kl = (log_teacher.exp() * (log_teacher - log_student)).sum(1)
            kl = kl.where(targets[chunk] != IGNORE, 0)
            plain = logits if settings.lm_share else logits.detach()
            lm_loss = cross_entropy(plain, targets[chunk], ignore_index=IGNORE, reduction="none")
            terms.kl[chunk] = kl.detach()
            terms.lm_loss[chunk] = lm_loss.detach()
            known = targets[chunk].clamp_max(width - 1)  # a student may draw a row of its padding
            terms.logprobs[chunk] = -nll_loss(log_student.detach(), known, reduction="none")
            return (1 - settings.lm_share) * kl + settings.lm_share * lm_loss

        loss, _ = student.loss(loss_of)
        return loss, terms


class OnPolicyDistill(OnPolicy, Distill):
    """The teacher corrects the student on the student's own text."""

    is_tokenwise = False

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        tokens = scored_tokens(batch)
        teacher = self.frozen_logits(model, self._for_teacher(batch), tokens)
        student, of_routes = self.policy_logits(model, batch, tokens)
        loss, terms = self._divergence(student, teacher, batch.targets.flatten()[tokens])
        of_logprobs = self.compare_with_sampler(batch, by_position(terms.logprobs, tokens, batch))
        return Outcome(loss, {"kl": terms.kl.sum(), **of_routes, **of_logprobs})

    def _for_teacher(self, batch: Batch) -> Batch:
        """Replace the ids that the teacher lacks. A student may draw a row of its own padding."""
        assert self.frozen is not None
        known = self.frozen.config.get_text_config().vocab_size
        if self.backbone.get_text_config().vocab_size <= known:
            return batch
        return batch._replace(input_ids=batch.input_ids.clamp_max(known - 1))
