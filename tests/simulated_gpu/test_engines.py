"""Whole 16-bit runs on the simulated GPU, against one fp32 process on the CPU."""

import pytest
import torch

import moe_train
from moe_train.config.named_layouts import WITH_EXPERT_PARALLEL, WITHOUT_EXPERT_PARALLEL
from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.engines import wrap
from tests.support.families import saved
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.models import norm, ragged_batch, step_gradients, tiny_model, weights_of
from tests.support.runs import series

# Every expert is chosen, since rounding would flip a near tie and change the loss by more.
SETTINGS = "model={init_std: 0.1, moe: {top_k: 4}}", "optim.lr=0.01"
LAYOUTS = [*WITHOUT_EXPERT_PARALLEL, *(f"{name}+ep2" for name in WITH_EXPERT_PARALLEL)]
LAYOUTS += ["ddp+sp2", "fsdp+sp2", "zero3+ep2+sp2"]
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}


@pytest.fixture(scope="module")
def exact(small, tmp_path_factory):
    folder = train_on(
        "single", 1, None, *small, *SETTINGS, f"run.dir={tmp_path_factory.mktemp('x')}"
    )
    losses = series(folder, "train/loss")
    assert losses[1] - losses[5] > 0.5  # so that a run that does not learn stands out
    return folder


@pytest.mark.parametrize(
    ("layout", "precision"),
    sampled(
        [(layout, precision) for layout in LAYOUTS for precision in ROUNDING],
        [(layout, "bf16") for layout in ("ddp", "fsdp", "zero2", "zero3+ep2+sp2")]
        + [(layout, "fp16") for layout in ("ddp", "zero0", "zero3")],
    ),
)
def test_every_engine_takes_the_same_five_steps_within_rounding(layout, precision, small, exact):
    overrides = *small, *SETTINGS, GROUPED, f"train.precision={precision}"
    run, _ = on_gpus(2, recorded_run, layout, None, *overrides)
    for name, roundings in {"train/loss": 0.5, "grad/total": 8}.items():
        expected = pytest.approx(series(exact, name), rel=roundings * ROUNDING[precision])
        assert series(run.dir, name) == expected
    # Only the routers multiply in fp32: forward, and twice backward, in 2 layers and 2 passes.
    in_fp32 = sum(n for e, n in run.step.products.items() if e.operation == "torch.float32")
    assert in_fp32 == 12 * (2 if "+sp2" in layout else 1)  # which doubles a rank's passes
    # DeepSpeed has waits of its own, and expert parallelism needs the sizes of its exchange.
    own = [e for e in run.step.waits.elements() if not e.place.startswith("deepspeed")]
    if precision == "bf16" and "+ep" not in layout:  # in fp16, torch's grouped product waits
        assert [wait.in_pass for wait in own] == [False, False]
    if layout == "fsdp":
        collectives = {e.operation for e in run.step.launches if "_base" in e.operation}
        gathered = "torch.bfloat16" if precision == "bf16" else "torch.float16"
        assert collectives == {
            f"nccl _allgather_base {gathered}",
            "nccl _reduce_scatter_base torch.float32",
        }


@pytest.mark.parametrize(
    ("layout", "precision"),
    sampled([(n, p) for n in LAYOUTS for p in ROUNDING], [("zero1", "bf16")]),
)
def test_a_resumed_run_is_the_same_as_an_unbroken_one(layout, precision, small):
    overrides = *small, GROUPED, f"train.precision={precision}", "checkpoint={every: 2, keep: 5}"
    whole = on_gpus(2, recorded_run, layout, None, *overrides)[0].dir
    config = copy_until(whole, 2)
    resumed = on_gpus(2, recorded_run, layout, config, f"run.dir={config.parent}")[0].dir
    assert_same_run(resumed, whole, tolerance=0)


def first_step_of_own_engine(precision):
    """At ZeRO stage 0, where DeepSpeed neither scales the loss nor starts Adam at its start."""
    torch.distributed.init_process_group("nccl")
    model = tiny_model("model.moe.top_k=4", GROUPED)
    adam = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-12, weight_decay=0)
    scaling = {"initial_scale_power": 8} if precision == "fp16" else {}
    engine, *_ = wrap(
        model, {"stage": 0}, 1, optimizer=adam, **{precision: {"enabled": True, **scaling}}
    )
    before = weights_of(model)["lm_head.weight"].float()
    result = moe_train.train_step(engine, ragged_batch())
    return result.grad_norms, (model.lm_head.weight - before).abs().median().item()


@pytest.mark.parametrize("precision", sampled([(name,) for name in ROUNDING], [("fp16",)]))
def test_a_users_own_engine_without_zero_has_true_norms_and_a_true_first_step(precision):
    _, gradients = step_gradients(tiny_model("model.moe.top_k=4"), ragged_batch())
    norms, moved = on_gpu(first_step_of_own_engine, precision)
    assert norms["total"] == pytest.approx(norm(gradients.values()), rel=0.03)
    # Adam's first step moves each weight by the learning rate; its second would by 0.74 of that.
    assert moved == pytest.approx(1e-2, rel=0.05)


@pytest.mark.parametrize(
    ("layout", "form"),
    sampled(
        [
            (layout, form)
            for layout in ("ddp", "fsdp", "zero2", "zero3", "zero2+ep2")
            for form in ("null", "nf4", "int8")
        ],
        [("fsdp", "nf4")],
    ),
)
def test_lora_on_narrow_weights_takes_the_cpus_steps_and_adds_no_wait(layout, form, tuning):
    own = f"model.pretrained={saved('qwen3_moe', torch.bfloat16, wide=True)}", *tuning
    own += f"model.quantize={form}", "train.lora.rank=2", "optim.lr=0.01"
    exact = series(train_on("single", 1, None, *own, "train.precision=fp32"), "train/loss")
    run, _ = on_gpus(2, recorded_run, layout, None, *own, GROUPED, "train.precision=bf16")
    assert series(run.dir, "train/loss") == pytest.approx(exact, rel=2 * ROUNDING["bf16"])
    waits = [e for e in run.step.waits.elements() if not e.place.startswith("deepspeed")]
    assert "+ep" in layout or not [wait for wait in waits if wait.in_pass]
