import pytest
import torch

from moe_train.analysis.substitution import substitution_scores
from moe_train.config.routing import MoEConfig
from moe_train.data.packing import as_batch
from moe_train.objectives.score import Score
from moe_train.routing.context import Tokens
from moe_train.routing.router import Router


def test_each_way_supplies_the_logits_that_it_names():
    router, seen = Router(1, MoEConfig(experts=1)), []
    router.weight.data.fill_(1)

    def score(batch):
        """A token's logit is its id, and a hundred times its position."""
        tokens = Tokens.of(batch.input_ids, batch.position_ids, batch.valid)
        logits = router((tokens.ids + 100.0 * tokens.positions)[:, None], tokens).logits
        seen.append(logits[tokens.valid, 0].tolist())
        return Score(*torch.ones(6))

    fitting = as_batch({"input_ids": torch.tensor([[1, 2, 3, 4, 5], [2, 1, 3, 8, 6]])})
    mask = torch.tensor([[1, 1, 1, 1, 0]])
    batch = as_batch({"input_ids": torch.tensor([[2, 3, 9, 1, 0]]), "attention_mask": mask})
    substitution_scores([router], score, [fitting], [batch])
    _, learned, token, position, other_row, shuffle, mean = seen
    assert learned == [2, 103, 209, 301]
    assert token == [52, 203, 203.5, 51]  # 9 was never seen
    assert position == [1.5, 101.5, 203, 306]
    assert other_row == [1, 102, 203, 304]
    assert sorted(shuffle) == learned != shuffle
    assert mean == pytest.approx([203.5] * 4)
    score(batch)
    assert seen[-1] == learned
