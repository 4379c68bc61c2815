"""Direct preference optimization. A batch's documents alternate: chosen, rejected, chosen, ..."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import PreTrainedModel

from moe_train.data.packing import documents_in, one_to_a_row
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.models.readout import Logits
from moe_train.models.shared_prefixes import share_prefixes
from moe_train.objectives.comparing import Anchored, scored_tokens
from moe_train.objectives.logprobs import Logprobs
from moe_train.objectives.objective import Outcome
from moe_train.records import Batch

_TIE = 1e-5  # a smaller margin is only the rounding of two passes


class DPO(Anchored):
    def prepare(self, batch: Batch) -> Batch:
        """Mark each pair's prompt as shared, and keep the step from parting the pair."""
        if self.trained is None:
            return batch
        if isolation_of(self.trained) is Isolation.SEQUENCES:
            apart = one_to_a_row(list(documents_in(batch))) if batch.valid.any() else batch
            batch = apart._replace(answers={"in_order": apart.keys})
        return share_prefixes(self.trained, batch)

    def count(self, batch: Batch) -> Tensor:
        return _starts(batch).sum() // 2

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        beta = self.config.objective.beta
        tokens = scored_tokens(batch)
        targets = batch.targets.flatten()[tokens]
        documents = (_starts(batch).cumsum(0)[tokens] - 1).clamp_min(0)
        reference = self.starting_logprobs(model, batch, tokens)
        policy = Logprobs(Logits.of(model, batch, tokens), targets)
        gains = policy.values.double() - reference
        most = batch.valid.numel() // 2 + 1  # pairs, since counting them would wait for a GPU
        rewards = beta * gains.new_zeros(2 * most).index_add(0, documents, gains)
        chosen, rejected = rewards.view(most, 2).T
        margins = chosen - rejected
        is_pair = torch.arange(most, device=gains.device) < self.count(batch)
        loss = -logsigmoid(margins).where(is_pair, 0).sum().float()
        tallies = {
            "chosen": chosen,
            "rejected": rejected,
            "margin": margins,
            "accuracy": margins > _TIE,
        }
        totals = {f"reward_{name}": each.detach().sum() for name, each in tallies.items()}
        return Outcome(policy.attach(loss), totals)


def _starts(batch: Batch) -> Tensor:
    """Return a mask [T] of each document's first token."""
    return ((batch.position_ids == 0) & batch.valid).flatten()
