import pytest

from moe_train import UserError
from moe_train.config.deepspeed_file import BUNDLED
from moe_train.config.layout import launched_layout
from moe_train.training.request import read_request
from tests.support.workloads import workload_on


@pytest.fixture
def environment(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [
        ("ddp+ep2", 2, "needs DeepSpeed or FSDP2; add --deepspeed zero2, or override it with"),
        ("ddp+sp3", 3, r"sequence_parallel=3 must divide model.heads \(4\)"),
        ("zero3+ep2+sp4", 2, r"sequence_parallel=4 must divide the number of ranks \(2\)"),
        ("zero2+ep3", 3, r"must divide model.moe.experts \(16\)"),
        ("zero2+ep4", 2, r"must divide the number of ranks \(2\)"),
        ("zero7", 2, "unknown layout zero7; choose from ddp"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_alternative(layout, ranks, message):
    with pytest.raises(UserError, match=message):
        workload_on(layout, None, (), ranks)


def test_fsdp_and_deepspeed_together_are_refused():
    with pytest.raises(UserError, match="choose one"):
        read_request(None, (), launched_layout("zero2", fsdp=True)).workload()


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE"])
def test_processes_that_nothing_joins_are_an_error_not_separate_runs(variable, environment):
    environment(**{variable: 4})
    with pytest.raises(UserError, match=f"{variable} .*4.*torchrun"):
        launched_layout(None, fsdp=False)


def test_accelerates_deepspeed_options_become_a_deepspeed_file(environment):
    environment(
        ACCELERATE_USE_DEEPSPEED="true",
        ACCELERATE_DEEPSPEED_ZERO_STAGE=1,
        ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE="cpu",
        ACCELERATE_GRADIENT_ACCUMULATION_STEPS=4,
        ACCELERATE_GRADIENT_CLIPPING=0.5,
    )
    workload = read_request(None, (), launched_layout(None, fsdp=False)).draft
    assert workload.layout.describe(workload.config) == "DeepSpeed ZeRO-1 with optimizer offload"
    assert (workload.batching.accumulation, workload.config.train.clip) == (4, 0.5)
    environment(ACCELERATE_DEEPSPEED_CONFIG_FILE=BUNDLED["zero3"])
    with pytest.raises(UserError, match=r"stage to 1, but .*zero3.json says 3"):
        launched_layout(None, fsdp=False)
