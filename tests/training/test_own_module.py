"""`train_step` on a module that is not transformers'."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

import moe_train
from moe_train.config.routing import MoEConfig
from moe_train.models.moe.layer import MoELayer
from tests.support.engines import LAYOUTS, wrap
from tests.support.families import saved, stock
from tests.support.layouts import sampled
from tests.support.models import (
    ALL_LOSSES,
    NO_LOSSES,
    assert_close,
    ragged_batch,
    step_gradients,
    tiny_model,
    weights_of,
)
from tests.support.own_models import Net, load_loss, router_logits
from tests.support.ranks import run_ranks

SIZES = [3, 1, 2, 2]  # of the micro-batches: two for each rank


def batch_with_extras(seed=0):
    return ragged_batch(seed) | {"shift": torch.linspace(-1, 1, 8)}


def unevenly(batch):
    parts = zip(*(tensor.split(SIZES) for tensor in batch.values()), strict=True)
    return [dict(zip(batch, part, strict=True)) for part in parts]


def own_loss(model, batch):
    logits = model(batch["input_ids"], batch["shift"])
    return cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])


@pytest.mark.parametrize("loss", [None, own_loss])
@pytest.mark.parametrize("reentrant", [None, False])
def test_uneven_accumulation_gives_plain_autograds_gradients(loss, reentrant):
    batch, plain = batch_with_extras(), Net()
    batch["labels"][3] = -100  # a whole micro-batch
    seen, valid = router_logits(b.ffn.gate for b in plain.blocks), batch["attention_mask"].bool()
    expected = own_loss(plain, batch)
    load = (load_loss(seen[0], valid, 2) + load_loss(seen[1], valid, 3)) / 2
    (expected + 0.3 * load).backward()

    balance = NO_LOSSES | {"load": 0.3}
    result, gradients = step_gradients(Net(reentrant), unevenly(batch), loss=loss, balance=balance)
    assert_close(gradients, {name: p.grad for name, p in plain.named_parameters()})
    assert (result.loss, result.aux["load"]) == pytest.approx((expected.item(), load.item()))
    assert set(result.grad_norms) == {
        "total",
        "embedding",
        "router",
        "experts",
        "norm",
        "output",
        "other",
    }
    assert result.routing.layers == (0, 1)
    for counts, logits, top_k in zip(result.routing.counts, seen, (2, 3), strict=True):
        direct = logits[valid.flatten()].topk(top_k).indices.flatten().bincount(minlength=6)
        assert counts.tolist() == direct.tolist()


def two_steps(model, optimizer, part):
    """One with the default loss, and one with the user's."""
    options = {"lr": 0.5, "clip": 0, "balance": ALL_LOSSES | {"bias_rate": 0.01}}
    return [
        moe_train.train_step(model, part(batch_with_extras(seed)), optimizer, loss, **options).loss
        for seed, loss in enumerate([None, own_loss])
    ]


def noisy_net():
    return Net(reentrant=False, noise=0.3, capacity_factor=1.2)


def on_two_ranks(layout):
    model = noisy_net()
    wrapped, optimizer, gather = wrap(model, LAYOUTS[layout], 2, model.blocks)
    first = 2 * dist.get_rank()
    return two_steps(wrapped, optimizer, lambda b: unevenly(b)[first : first + 2]), gather()


@pytest.mark.parametrize(
    "layout", sampled([(name,) for name in LAYOUTS], [("ddp",), ("fsdp",), ("zero2",), ("zero3",)])
)
def test_two_ranks_take_the_step_of_one_process(layout):
    model = noisy_net()
    losses = two_steps(model, torch.optim.SGD(model.parameters()), lambda batch: batch)
    for theirs, weights in run_ranks(2, on_two_ranks, layout):
        assert theirs == pytest.approx(losses, rel=1e-6)
        assert_close(weights, weights_of(model))


class Wrapping(Net):
    def __init__(self, wrapper):
        super().__init__()
        self.wrapper = wrapper

    def forward(self, ids):
        return self.wrapper(super().forward(ids))


@pytest.mark.parametrize(
    "wrapper", [lambda x: (x, None), lambda x: {"logits": x}, lambda x: SimpleNamespace(logits=x)]
)
def test_logits_may_come_in_a_tuple_or_by_name(wrapper):
    losses = (step_gradients(m, ragged_batch())[0].loss for m in (Wrapping(wrapper), Net()))
    assert len(set(losses)) == 1


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (lambda x: (x, x.mean()), "returns a loss"),
        (lambda x: (x.mean(), x), "returns a loss"),
        (lambda x: (x, [{"z": x.mean()}]), "returns a loss"),
        (lambda x: {"logits": x, "aux_loss": x.mean(2)}, "'aux_loss'"),
        (lambda x: SimpleNamespace(logits=x, loss=x.mean()), "'loss'"),
        (lambda x: x[:, -1:], "each position's logits"),
        (lambda x: {"scores": x}, "must return logits"),
    ],
)
def test_a_returned_loss_is_never_ignored(wrapper, message):
    with pytest.raises(ValueError, match=message):
        step_gradients(Wrapping(wrapper), ragged_batch())


def test_a_transformers_models_own_auxiliary_loss_is_not_dropped_unsaid():
    model = stock(saved("mixtral"))
    model.config.output_router_logits = True
    with pytest.warns(UserWarning, match="takes the place of the model's own auxiliary loss"):
        step_gradients(model, ragged_batch())
    with pytest.raises(ValueError, match="would add a second"):
        step_gradients(model, ragged_batch(), loss=lambda m, batch: m(**batch).loss)
    expected = model(**ragged_batch()).loss.item()
    options = {"loss": lambda m, batch: m(**batch).loss, "balance": {"load": 0}}
    assert step_gradients(model, ragged_batch(), **options)[0].loss == pytest.approx(expected)


@pytest.mark.parametrize("extra", [0, 0.01])
def test_a_subclass_trains_unless_its_loss_is_more_than_the_cross_entropy(extra):
    plain = stock(saved("mixtral"))

    class Subclass(type(plain)):
        def forward(self, input_ids, labels=None, **options):
            output = super().forward(input_ids, labels=labels, **options)
            if labels is not None:
                output.loss = output.loss + extra * output.logits.square().mean()
            return output

    model = Subclass.from_pretrained(saved("mixtral"))
    if extra:
        with pytest.raises(ValueError, match="Subclass has a loss of its own"):
            step_gradients(model, ragged_batch())
        return
    expected = plain(**ragged_batch()).loss.item()
    for _ in range(2):  # with the labels, and then without
        assert step_gradients(model, ragged_batch())[0].loss == pytest.approx(expected)


def test_without_a_count_ignored_targets_weigh_nothing():
    def loss(model, batch):
        return cross_entropy(model(batch["input_ids"]).mT, batch["targets"], ignore_index=-1)

    ragged = ragged_batch()
    batch = {"input_ids": ragged["input_ids"], "targets": ragged["labels"].clamp_min(-1)}
    result, _ = step_gradients(Net(), unevenly(batch), loss=loss)
    assert result.loss == pytest.approx(loss(Net(), batch).item())


def test_a_parallel_wrapper_that_is_not_outermost_is_refused():
    with pytest.raises(TypeError, match="the DataParallel in this model"):
        step_gradients(torch.compile(nn.DataParallel(Net()), backend="eager"), ragged_batch())


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (Net, {"label": torch.zeros(8, 12)}, "a batch has label"),
        (Net, {"position_ids": torch.zeros(8, 12).long()}, "takes no position_ids"),
        (Net, {"attention_mask": ragged_batch()["attention_mask"].flip(1)}, "pad on the right"),
        (lambda: Net(reentrant=True), {}, "use_reentrant=False"),
    ],
)
def test_what_would_train_wrongly_is_refused(model, change, message):
    with pytest.raises(ValueError, match=message):
        step_gradients(model(), ragged_batch() | change)


def test_a_layer_that_runs_twice_counts_both_passes():
    layer = moe_train.MoE(8, 4)
    model = nn.Sequential(nn.Embedding(50, 8), layer, layer, nn.Linear(8, 50))
    result, _ = step_gradients(model, ragged_batch())
    assert result.routing.counts.sum() == 2 * 2 * result.tokens


def test_a_classifier_weighs_its_micro_batches_by_their_sequences_or_by_a_count():
    def classify(model, batch):
        return cross_entropy(model(batch["input_ids"])[:, 0], batch["labels"], label_smoothing=0.1)

    batch = ragged_batch() | {"labels": torch.arange(8)}
    whole = step_gradients(Net(), batch, loss=classify)[1]
    assert_close(step_gradients(Net(), unevenly(batch), loss=classify)[1], whole)
    evenly = step_gradients(Net(), unevenly(batch), loss=classify, count=lambda _: 1)[0]
    means = [classify(Net(), part).item() for part in unevenly(batch)]
    assert evenly.loss == pytest.approx(sum(means) / 4)


def test_our_models_own_loss_gets_the_auxiliary_losses_once():
    own = step_gradients(tiny_model(), ragged_batch(), loss=lambda m, batch: m(**batch).loss)
    assert_close(own[1], step_gradients(tiny_model(), ragged_batch())[1])


def test_an_optimizer_from_before_a_layer_was_swapped_in_is_refused():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    model.blocks[0].ffn = moe_train.MoE(model.blocks[0].ffn.hidden_size)
    with pytest.raises(ValueError, match=r"such as blocks\.0\.ffn"):
        moe_train.train_step(model, ragged_batch(), optimizer)


def build_under_zero_init():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=settings):
        with pytest.raises(moe_train.UserError, match=r"outside deepspeed\.zero\.Init"):
            moe_train.MoE(8)
        return MoELayer(8, MoEConfig(experts=8, expert_size=4)).stack.down_proj.ds_shape


@pytest.mark.matrix
def test_under_zero_init_our_models_layer_builds_and_the_drop_in_is_refused():
    assert run_ranks(2, build_under_zero_init) == [(8, 8, 4)] * 2
