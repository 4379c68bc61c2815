"""The sampler on the simulated GPU."""

from itertools import pairwise

import pytest
import torch

import moe_train
from moe_train.models.generation import Sampling
from moe_train.sampling.records import Prompt
from moe_train.sampling.sampler import sample
from tests.support import families
from tests.support.cuda.ledger import recording
from tests.support.cuda.ranks import on_gpu
from tests.support.layouts import sampled
from tests.support.sampling import CPU, ids_by_key, mixed_prompts

SAMPLING = Sampling(8, CPU, min_new_tokens=4, stop_ids=(256,), logprobs=True)


def written(folder, device):
    model = moe_train.load_model(folder).to(device)
    sampling = SAMPLING._replace(device=model.device)
    return ids_by_key(model, mixed_prompts((6, 2, 4)), sampling, slots=3)


def waits_of_steps(folder):
    """Return the waits in each of three eager steps, and then of one that is replayed."""
    model = moe_train.load_model(folder).to("cuda", torch.bfloat16)
    has_routes = hasattr(model.config, "num_experts_per_tok")
    sampling = Sampling(30, model.device, 30, stop_ids=(256,), logprobs=True, routes=has_routes)
    prompts = [Prompt(0, [1, 2, 3], max_new_tokens=2), Prompt(1, [4], samples=3)]
    totals = []
    with recording() as ledger:

        def note(row, number, _):
            if (row, number) == (1, 0):
                totals.append(ledger.waits.total())

        list(sample(model, prompts, sampling, slots=4, on_token=note))
    waits = [after - before for before, after in pairwise(totals)]
    return [*waits[:3], waits[-1]]


FAMILIES = [(name,) for name in ("granitemoe", "gpt_oss", "deepseek_v3")]


@pytest.mark.parametrize("family", sampled(FAMILIES, FAMILIES[:1]))
def test_a_decoding_step_waits_once(family):
    assert on_gpu(waits_of_steps, families.saved(family)) == [1, 1, 1, 1]


@pytest.mark.matrix
def test_a_gpu_draws_the_cpus_tokens_in_fp32():
    folder = families.saved("mistral")
    assert on_gpu(written, folder, "cuda") == written(folder, "cpu")
