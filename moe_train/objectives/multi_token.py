"""Next-token prediction, with heads that each predict one token further."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.mtp.predictions import predictions
from moe_train.models.readout import Head, logit_scale
from moe_train.objectives.causal import Causal
from moe_train.objectives.objective import Outcome, Tallies, mean_loss
from moe_train.records import IGNORE, Batch


class MultiToken(Causal):
    """Its loss has the value of the next token's, and the gradient of the heads' too.

    As in DeepSeek-V3, each head's summed loss is divided by the count of next tokens.
    """

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        main, *ahead = predictions(model, batch)
        output = Head.of(model)
        scale = logit_scale(model)
        assert scale is not None  # a model without one gets no heads
        loss = output.cross_entropy(scale * main.hidden.flatten(0, 1), main.targets.flatten())

        # transformers projects a head's states in this way, whatever the family does to its own.
        text = model.config.get_text_config()
        divisor = getattr(text, "logits_mup_width_multiplier", None) or 1
        size = min(output.vocab_size, getattr(text, "unpadded_vocab_size", 0) or output.vocab_size)
        output = output._replace(vocab_size=size)
        sums = torch.stack(
            [
                output.cross_entropy(hidden.flatten(0, 1) / divisor, targets.flatten())
                for hidden, targets in ahead
            ]
        )
        counts = torch.stack([(targets != IGNORE).sum() for _, targets in ahead])

        weighted = self.config.objective.mtp_weight * sums.mean()
        tallies = {"mtp_sums": sums.detach(), "mtp_counts": counts}
        return Outcome(loss + (weighted - weighted.detach()), tallies)

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        """Return the mean over the heads of the loss for each token that they scored."""
        sums = tallies["mtp_sums"]
        return {f"{prefix}/mtp_loss": mean_loss(sums, tallies["mtp_counts"]).item() / len(sums)}
