"""The host must run ahead of the device, whatever the model."""

import pytest

from moe_train.config.seams import ROUTERS
from tests.support import families
from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.layouts import sampled, train_on
from tests.support.runs import series

SHORT = "train={steps: 4, batch_size: 2, micro_batch_size: 2}"
FEATURES = {
    **{router: f"model.moe.router={router}" for router in ROUTERS.built_in},
    "triton in bf16": "train.expert_kernel=triton",
    "triton in fp16": "train={expert_kernel: triton, precision: fp16}",
    "every loss": "balance={importance: 0.1, entropy: 0.1, bias_rate: 0.01, scope: global}",
    "capacity": "model.moe={capacity_factor: 1.0, shared_experts: 1}",
    "checkpointing": "train.activation_checkpointing=true",
    "connections": "model.connections.kind=layers",
    "muon": "optim.name=muon",
}


def assert_one_wait(run):
    assert [(wait.operation, wait.in_pass) for wait in run.step.waits.elements()] == [
        ("copy_", False)
    ]


@pytest.mark.parametrize(
    "feature",
    sampled([(name,) for name in FEATURES], [("triton in bf16",), ("every loss",), ("muon",)]),
)
def test_a_step_waits_once_and_never_inside_a_pass(feature, small):
    run = on_gpu(recorded_run, "single", None, *small, SHORT, GROUPED, FEATURES[feature])
    assert_one_wait(run)
    in_fp32 = {e.place.split(":")[0] for e in run.step.products if e.operation == "torch.float32"}
    assert in_fp32 <= {"moe_train.routing.router", "autograd"}


@pytest.mark.parametrize(
    "family",
    sampled(
        [(name,) for name in (*families.MOE, *families.UPCYCLED)], [("gpt_oss",), ("mistral",)]
    ),
)
def test_a_transformers_family_gives_the_cpus_losses(family, tuning):
    overrides = *tuning, SHORT, f"model.pretrained={families.saved(family)}", "optim.lr=1e-4"
    exact = train_on("single", 1, None, *overrides)
    run = on_gpu(recorded_run, "single", None, *overrides, GROUPED, "run.dir=gpu")
    assert series(run.dir, "train/loss") == pytest.approx(series(exact, "train/loss"), rel=2**-8)
    if family != "gpt_oss":  # its sinks need transformers' own attention, and so a mask
        assert "attention (varlen)" in run.output
        assert_one_wait(run)


def test_more_layers_add_no_launch_to_the_auxiliary_losses_or_the_gradient_norms(small):
    def launches(layers):
        run = on_gpu(recorded_run, "single", None, *small, SHORT, GROUPED, f"model.layers={layers}")
        modules = "routing.balance", "routing.usage", "diagnostics", "training.clipping"
        places = (event.place.removeprefix("moe_train.") for event in run.step.launches.elements())
        return sum(place.startswith(modules) for place in places)

    assert 0 < launches(2) == launches(4)


def test_the_exchange_waits_once_a_layer_and_not_again_in_a_recomputation(small):
    own = "train.activation_checkpointing=true", "model.layers=3"
    run, _ = on_gpus(2, recorded_run, "fsdp+ep2+sp2", None, *small, SHORT, GROUPED, *own)
    places = [wait.place.split(":")[0] for wait in run.step.waits.elements() if wait.in_pass]
    assert places == ["moe_train.engines.distributed.exchange"] * 3
