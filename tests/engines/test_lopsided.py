"""Routing that leaves ranks and experts idle, on engines as the trainer starts them."""

import math
import os
from functools import partial

import pytest
import torch

from moe_train.config.named_layouts import WITHOUT_EXPERT_PARALLEL
from moe_train.data.packing import as_batch
from moe_train.engines.distributed.ranks import join_ranks
from moe_train.engines.factory import start_engine
from moe_train.models import builder as building
from moe_train.models.initial_weights import initialize
from moe_train.models.moe.routed_layer import path_routers
from moe_train.objectives.causal import Causal
from moe_train.optim.optimizers import make_optimizer
from moe_train.training.precision import LossScale
from moe_train.training.step import run_step, step_settings
from tests.support.layouts import sampled
from tests.support.models import VOCABULARY, assert_close, ragged_batch, split
from tests.support.ranks import run_ranks
from tests.support.workloads import workload_on

OVERRIDES = (
    "model={hidden_size: 16, layers: 2, heads: 2, init_std: 0.2, moe: {experts: 4}}",
    "optim={name: sgd, lr: 0.1, warmup_steps: 0}",
    "train={batch_size: 8, precision: fp32, clip: 0.3, component_clip: {experts: 0.01}}",
)


def start(layout, *overrides):
    workload = workload_on(
        layout, None, (*OVERRIDES, *overrides), int(os.environ.get("WORLD_SIZE", 1))
    )
    model = building.empty_model(building.backbone_config(workload.config, VOCABULARY))
    with join_ranks(workload.layout, 60) as ranks:
        return workload.config, start_engine(
            model, partial(make_optimizer, workload.config.optim), workload, ranks
        )


def assemble(ranks):
    whole = {}
    for name, shape, start, values in (shard for shards in ranks for shard in shards):
        whole.setdefault(name, torch.full(shape, math.nan)).view(-1)[start:][: len(values)] = values
    return whole


def rigged_steps(layout):
    """Low token ids go to experts 0 and 1, and high ones to 2 and 3."""
    config, engine = start(layout)
    rigged = dict(building.build_model(config, VOCABULARY).state_dict())
    rigged["model.embed_tokens.weight"][:, 0] = torch.tensor([8.0, -8.0]).repeat_interleave(25)
    for block in (0, 1):
        rigged[f"model.layers.{block}.mlp.gate.weight"][:, 0] = torch.tensor([1, 1, -1, -1])
    for name, _, first, values in engine.weights():
        values.copy_(rigged[name].view(-1)[first:][: len(values)])
    engine.publish_weights()

    results, ranks = [], engine.ranks
    # Each rank its own experts; the other rank's; all on the first rank's; then with a NaN.
    for step, halves in enumerate([(0, 25), (25, 0), (0, 0), (0, 0), (25, 25)], 1):
        batch = ragged_batch(step)
        batch["input_ids"] = (
            batch["input_ids"] % 25 + torch.tensor(halves).repeat_interleave(4)[:, None]
        )
        factor = math.nan if step == 4 and ranks.rank == ranks.size - 1 else 1
        with engine.model.model.norm.register_forward_hook(lambda _, __, out, by=factor: out * by):
            own = [as_batch(split(batch, ranks.size)[ranks.rank])]
            results.append(
                run_step(
                    engine,
                    Causal(config, engine.model.config),
                    own,
                    step_settings(config, step, 9, engine, LossScale()),
                )
            )
    return results, [shard._replace(values=shard.values.clone()) for shard in engine.weights()]


@pytest.mark.parametrize(
    "layout",
    [
        "zero2",
        "zero3+ep2",
        *(
            pytest.param(name, marks=pytest.mark.matrix)
            for name in (
                "ddp",
                "fsdp",
                "zero1",
                "zero3",
                "fsdp+ep2",
                "zero0+ep2",
                "zero2+ep2",
                "zero3_offload+ep2",
                "zero1+ep2",
                "zero2_offload+ep2",
            )
        ),
    ],
)
def test_ranks_with_disjoint_or_no_experts_match_one_process(layout):
    expected, weights = rigged_steps("single")
    assert [result.applied for result in expected] == [True, True, True, False, True]
    assert not expected[2].routing.counts[:, 2:].any()
    assert expected[0].grad_norms["experts"] > 0.01
    ranks = run_ranks(2, rigged_steps, layout)
    assert_close(assemble(shards for _, shards in ranks), assemble([weights]))
    for results, _ in ranks:
        assert [result.applied for result in results] == [True, True, True, False, True]
        for step in (0, 1, 2, 4):
            assert_close(results[step].routing.grad_norms, expected[step].routing.grad_norms)


def steps_on_rigged_paths(layout):
    """In each step, the two halves of the batch each take one path and no other."""
    config, engine = start(layout, "model.paths.enabled=true", "model.moe.shared_experts=1")
    initialize(engine.model, engine.weights(), config)
    engine.publish_weights()
    ranks, results = engine.ranks, []
    for step, halves in enumerate([(0, 4), (3, 1), (0, 0), (1, 2)], 1):
        paths = torch.tensor(halves).repeat_interleave(4 * 12).chunk(ranks.size)[ranks.rank]
        for router in path_routers(engine.model):
            router.choose = lambda _, paths=paths: paths[:, None]
        own = [as_batch(split(ragged_batch(step), ranks.size)[ranks.rank])]
        results.append(
            run_step(
                engine,
                Causal(config, engine.model.config),
                own,
                step_settings(config, step, 9, engine, LossScale()),
            )
        )
    return results, [shard._replace(values=shard.values.clone()) for shard in engine.weights()]


@pytest.mark.parametrize(
    "layout",
    sampled(
        [(name,) for name in (*WITHOUT_EXPERT_PARALLEL, "zero2+ep2", "zero3+ep2", "fsdp+ep2")],
        [("zero3",), ("zero2+ep2",)],
    ),
)
def test_ranks_that_send_no_token_down_some_paths_match_one_process(layout):
    expected, weights = steps_on_rigged_paths("single")
    assert (expected[2].paths.cost, expected[2].grad_norms["experts"]) == (0, 0)
    ranks = run_ranks(2, steps_on_rigged_paths, layout)
    assert_close(assemble(shards for _, shards in ranks), assemble([weights]))
    assert_close([r.grad_norms for r in ranks[1][0]], [r.grad_norms for r in expected])


def initial_state(layout):
    """This rank's initial shards, and the most weights that it had in memory while building."""
    held, swap = [], torch.utils.swap_tensors

    def counting_swap(parameter, memory):
        swap(parameter, memory)
        parameters.append(parameter)
        local = [getattr(p, "_local_tensor", p) for p in parameters]
        shards = [p.ds_tensor for p in parameters if hasattr(p, "ds_tensor")]
        held.append(sum(tensor.numel() for tensor in local + shards))

    parameters, torch.utils.swap_tensors = [], counting_swap
    config, engine = start(layout)
    initialize(engine.model, engine.weights(), config)
    return [shard._replace(values=shard.values.clone()) for shard in engine.weights()], max(held)


@pytest.mark.parametrize("layout", ["zero3", "fsdp", "zero0+ep2", "zero3+ep2"])
def test_no_rank_builds_the_whole_model_and_together_they_build_the_same_one(layout):
    expected = dict(building.build_model(start("single")[0], VOCABULARY).named_parameters())
    ranks = run_ranks(2, initial_state, layout)
    whole = assemble(shards for shards, _ in ranks)
    assert_close(whole, expected, 0)
    first, second = whole["model.layers.0.mlp.experts.down_proj"].chunk(2)
    assert not torch.equal(first, second)
    total = sum(parameter.numel() for parameter in expected.values())
    assert all(0.45 * total < most < 0.7 * total for _, most in ranks)
