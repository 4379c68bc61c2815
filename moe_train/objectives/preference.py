"""Direct preference optimization. A batch's documents alternate: chosen, rejected, chosen, ..."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import PreTrainedConfig, PreTrainedModel

from moe_train.config.schema import Config
from moe_train.data.packing import documents_in, one_to_a_row
from moe_train.models.architectures import architecture_of
from moe_train.models.finetune.lora import adapters_rewound
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.models.readout import Logits
from moe_train.objectives.comparing import Comparing, scored_tokens
from moe_train.objectives.objective import Outcome
from moe_train.records import IGNORE, Batch


class DPO(Comparing):
    @classmethod
    def rewinds_adapters(cls, config: Config, backbone: PreTrainedConfig) -> bool:
        changes_base = config.train.unfreeze or config.balance.bias_rate or config.model.dropout
        has_state = architecture_of(backbone).is_ours  # in its routers
        return bool(config.train.lora.rank) and not (changes_base or has_state)

    def prepare(self, batch: Batch) -> Batch:
        """Put one document in each sequence where they cannot share. The step would part pairs."""
        if self.trained is None or isolation_of(self.trained) is not Isolation.SEQUENCES:
            return batch
        apart = one_to_a_row(list(documents_in(batch))) if batch.valid.any() else batch
        return apart._replace(answers={"in_order": apart.keys})

    def count(self, batch: Batch) -> Tensor:
        return _starts(batch).sum() // 2

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        beta = self.config.objective.beta
        tokens = scored_tokens(batch)
        targets = batch.targets.flatten()[tokens]
        documents = (_starts(batch).cumsum(0)[tokens] - 1).clamp_min(0)

        def loss_of(logits: Tensor, chunk: slice) -> Tensor:
            return cross_entropy(logits, targets[chunk], ignore_index=IGNORE, reduction="none")

        reference = self._reference(model, batch, tokens)
        policy = Logits.of(model, batch, tokens)
        with torch.no_grad():
            gains = reference.loss(loss_of)[1].double() - policy.loss(loss_of)[1]
        most = batch.valid.numel() // 2 + 1  # pairs, since counting them would wait for a GPU
        rewards = beta * gains.new_zeros(2 * most).index_add_(0, documents, gains)
        chosen, rejected = rewards.view(most, 2).T
        margins = chosen - rejected
        is_pair = torch.arange(most, device=gains.device) < self.count(batch)
        loss = -logsigmoid(margins).where(is_pair, 0).sum().float()
        if torch.is_grad_enabled():
            # The gradient is that of a weighted cross-entropy, which goes through in chunks too.
            slopes = beta * (-margins).sigmoid()
            weights = torch.stack([slopes, -slopes], 1).flatten()[documents].float()
            weighted, _ = policy.loss(lambda logits, chunk: weights[chunk] * loss_of(logits, chunk))
            loss = loss + (weighted - weighted.detach())
        tallies = {
            "chosen": chosen,
            "rejected": rejected,
            "margin": margins,
            "accuracy": margins > 0,
        }
        return Outcome(loss, {f"reward_{name}": each.sum() for name, each in tallies.items()})

    def _reference(self, model: PreTrainedModel, batch: Batch, tokens: Tensor | slice) -> Logits:
        if self.frozen is not None:
            return self.frozen_logits(model, batch, tokens)
        with torch.no_grad(), adapters_rewound(model):
            logits = Logits.of(model, batch, tokens)
        torch.clear_autocast_cache()  # its copies of the adapters have no gradient
        return logits


def _starts(batch: Batch) -> Tensor:
    """Return a mask [T] of each document's first token."""
    return ((batch.position_ids == 0) & batch.valid).flatten()
