"""Learning from the model's own samples, on the simulated GPU in bf16."""

import pytest

from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.families import saved
from tests.support.layouts import sampled, train_here
from tests.support.prompts import grpo_settings, sampling_settings
from tests.support.runs import series

BF16 = GROUPED, "train.precision=bf16", "objective.updates=2"
LAYOUTS = "ddp", "fsdp", "zero1", "zero2", "zero3", "zero2+ep2", "fsdp+ep2"


def assert_learns_on_its_own_routes(run):
    assert set(series(run, "rl/route_mismatch").values()) == {0}
    assert 0 < max(series(run, "rl/mismatch_kl").values()) < 1e-3
    assert min(series(run, "grad/total").values()) > 0


@pytest.mark.parametrize("layout", sampled([(layout,) for layout in LAYOUTS], []))
def test_each_layout_samples_and_learns(layout):
    run, _ = on_gpus(2, train_here, layout, None, *grpo_settings(), *BF16)
    assert_learns_on_its_own_routes(run)


@pytest.mark.parametrize("job", sampled([("lora",), ("distill",)], [("lora",)]))
def test_one_gpu_shares_prompts_in_lora_and_in_distillation(job):
    own = *grpo_settings(), "train.lora.rank=2", "objective.kl=0.1"
    if job == "distill":
        teacher = f"name: distill, teacher: {saved('olmoe')}, on_policy: true, samples: 2"
        own = *sampling_settings(), f"objective={{{teacher}}}"
    run = on_gpu(recorded_run, "single", None, *own, *BF16)
    assert_learns_on_its_own_routes(run.dir)
    launched = {event.place.split(":")[0] for event in run.step.launches.elements()}
    assert "moe_train.models.shared_attention" in launched
