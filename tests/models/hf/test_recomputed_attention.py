"""gpt-oss's attention, computed again in backward, against its own eager attention."""

import torch
from transformers import AutoModelForCausalLM

from moe_train.models.attention import attention_in_use
from moe_train.models.hf.recomputed_attention import can_recompute_attention, recompute_attention
from tests.support.families import saved

LENGTH = 37


def gradients_and_saved_scores(model):
    ids = torch.arange(2 * LENGTH).view(2, LENGTH)
    scores = []

    def note(tensor):
        if tensor.shape[1:3] == (model.config.num_attention_heads, LENGTH):
            scores.extend([tensor] if tensor.shape[3] in (LENGTH, LENGTH + 1) else [])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    return torch.autograd.grad(loss, list(model.parameters())), scores


def test_it_keeps_no_scores_and_changes_no_gradient():
    model = AutoModelForCausalLM.from_pretrained(saved("gpt_oss")).train()
    expected, eager_scores = gradients_and_saved_scores(model)
    assert can_recompute_attention(model)
    recompute_attention(model)
    gradients, scores = gradients_and_saved_scores(model)
    assert eager_scores
    assert not scores
    assert all(map(torch.equal, gradients, expected))
    assert attention_in_use(model) == "eager"
