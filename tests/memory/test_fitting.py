"""The memory model's lower bound, the refusals, and `train.micro_batch_size: auto`."""

import re
import resource
import shutil
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.engines.distributed import capacity
from moe_train.engines.distributed.ranks import Ranks
from moe_train.memory import fitting
from moe_train.memory.device import Device
from moe_train.memory.estimate import MemoryModel
from moe_train.memory.fitting import fit_workload
from moe_train.memory.sizes import ModelSizes
from moe_train.training.out_of_memory import check_memory
from moe_train.training.plan import plan_model
from moe_train.training.request import read_request
from tests.support.workloads import workload_on

CPU, GB = torch.device("cpu"), 10**9
# A billion parameters, to within 0.1%, of which 99.9% are the experts'.
BILLION = "model={hidden_size: 256, layers: 1, moe: {experts: 100, expert_size: 13020}}"
HUNGRY = "data.seq_len=1024", "train={batch_size: 16, precision: fp32}"


def planned(layout, *overrides, ranks=4):
    request = read_request(None, ("train.precision=fp32", "data.vocab_size=257", *overrides))
    plan = plan_model(request.on_layout(layout, ranks))
    return plan, plan.empty_model(plan.config, None).model


def device(on_gpu):
    return Device("cuda" if on_gpu else "cpu")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out Linux's files for a machine, and for control groups by their paths."""

    def lay_out(memory, swap=0, groups="0::/\n", files=None):
        sizes = f"MemTotal: {memory // 1024} kB\nSwapTotal: {swap // 1024} kB\n"
        own = {f"cgroup/{name}": limit for name, limit in (files or {}).items()}
        for name, text in {"proc/meminfo": sizes, "proc/self/cgroup": groups, **own}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    monkeypatch.setattr(capacity, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path / "cgroup")
    return lay_out


@pytest.mark.parametrize(
    ("layout", "overrides", "on_gpu", "on_device", "offloaded"),
    [
        ("ddp", (), False, 4 + 4 + 8, 0),
        ("ddp", ("optim.name=sgd",), False, 4 + 4, 0),
        ("ddp", ("train.freeze=experts",), False, 4, 0),
        ("fsdp", (), False, 16 / 4, 0),
        ("zero0+ep4", (), False, 16 / 4, 0),
        ("zero2", ("train.precision=bf16",), True, 2 + 12 / 4, 0),
        ("zero2_offload", ("train.precision=bf16",), True, 2, 12 / 4),
        ("zero3_offload", (), False, 16 / 4, 0),
    ],
)
def test_the_bytes_for_each_parameter_are_the_textbooks(
    layout, overrides, on_gpu, on_device, offloaded
):
    plan, model = planned(layout, BILLION, *overrides)
    bound = MemoryModel(plan.workload, ModelSizes.of(model), device(on_gpu)).lower_bound()
    assert (bound.total / GB, bound.offloaded / GB) == pytest.approx(
        (on_device, offloaded), rel=0.01
    )


@pytest.mark.parametrize("settings", ["train.freeze=experts", "model.attention=eager"])
def test_a_run_that_plan_says_fits_is_never_refused(settings):
    sizes = ModelSizes.of(planned("ddp", settings)[1])
    layouts = "ddp", "fsdp", "zero0+ep2", "zero1", "zero2_offload", "zero3+ep4", "zero3_offload"
    for layout, precision, on_gpu in product(layouts, ("fp32", "bf16"), (False, True)):
        workload = workload_on(layout, None, (settings, f"train.precision={precision}"), 4)
        model = MemoryModel(workload, sizes, device(on_gpu))
        assert 0 < model.lower_bound().total <= model.estimate().total
        assert model.lower_bound().offloaded <= model.estimate().offloaded


def test_expert_parallelism_divides_no_state_of_weights_outside_the_experts():
    plan, model = planned("zero0+ep4", "train.freeze=experts")
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    memory = MemoryModel(plan.workload, ModelSizes.of(model), Device("cpu")).estimate()
    assert (memory.gradients, memory.optimizer) == (4 * trained, 8 * trained)


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        (["model.hidden_size=100000"], r"model.hidden_size \(100000\), model.layers \(4\)"),
        (["model.moe.expert_size=1e9"], r"model.moe.expert_size \(1000000000\)"),
        (["model.moe.shared_experts=1e6"], r"model.moe.shared_experts \(1000000\)"),
        (["model.heads=100000", "model.head_size=1024"], r"model.heads \(100000\)"),
        (["train={batch_size: 1e9, micro_batch_size: 1e9}"], r"size=\d+ \(in place of train"),
        (["data.seq_len=1e6", "model.attention=eager"], "model.attention=sdpa"),
    ],
)
def test_a_run_that_cannot_fit_is_told_which_keys_matter(machine, sizes, advice):
    machine(64 * GB)
    with pytest.raises(UserError, match=f"needs at least .* with swap, 64.0 GB.*{advice}"):
        moe_train.train(None, *sizes)


V1, V2 = "4:memory:/job/step\n0::/", "0::/job/step"


@pytest.mark.parametrize(
    ("memory", "swap", "groups", "files", "fits"),
    [
        (17, 0, V2, {"job/memory.max": "max"}, True),
        (15, 0, V2, {}, False),
        (15, 2, V2, {}, True),
        (99, 0, V2, {"job/memory.max": 15 * GB}, False),
        (99, 2, V2, {"job/memory.max": 15 * GB}, True),
        (99, 2, V2, {"job/memory.max": 15 * GB, "job/memory.swap.max": 0}, False),
        (99, 0, V2, {"other/memory.max": GB}, True),
        (99, 0, V1, {"memory/memory.limit_in_bytes": 15 * GB}, False),
        (99, 2, V1, {"memory/job/step/memory.limit_in_bytes": 15 * GB}, True),
        (99, 2, V1, {"memory/job/step/memory.memsw.limit_in_bytes": 15 * GB}, False),
    ],
)
def test_swap_and_control_groups_count(machine, memory, swap, groups, files, fits):
    machine(memory * GB, swap * GB, groups, files)
    assert (min(capacity.machine_memory(), capacity.process_memory()) > 16 * GB) == fits


def test_the_ranks_of_one_machine_share_it_but_a_gpu_holds_only_its_own(machine, monkeypatch):
    machine(10 * GB)
    plan, model = planned("fsdp", BILLION)
    check_memory(plan, plan.workload, model, CPU)  # one rank on each of four machines
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UserError, match=r"at least 16\.0 GB of memory, but this machine has"):
        check_memory(plan, plan.workload, model, CPU)
    gpu = SimpleNamespace(total_memory=5 * GB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    check_memory(plan, plan.workload, model, torch.device("cuda"))
    gpu.total_memory = 3 * GB
    with pytest.raises(UserError, match=r"at least 4\.0 GB of memory, but the GPU has 3\.0"):
        check_memory(plan, plan.workload, model, torch.device("cuda"))


def test_a_finished_run_is_not_refused_where_it_would_not_fit(machine, finished_run):
    machine(1024)
    copy = shutil.copytree(finished_run.dir, Path("copy"))
    assert moe_train.train(copy).step == finished_run.step
    with pytest.raises(UserError, match="needs at least"):
        moe_train.train(copy, "train.steps=7")


def test_an_allocation_that_fails_all_the_same_is_no_traceback(quick, monkeypatch, capsys):
    monkeypatch.setattr("moe_train.training.trainer.run_step", lambda *_: torch.empty(2**58))
    assert main(["train", *quick]) == 1
    cause, advice = capsys.readouterr().err.splitlines()[-2:]
    assert cause.startswith("moe-train: error: out of memory: ")
    assert re.fullmatch(r"Try train.micro_batch_size=[12]\.", advice)


def test_ulimit_counts_too(machine):
    machine(10**6 * GB)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1000 * GB, before[1]))
    try:
        assert capacity.process_memory() == 1000 * GB
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("tokenizer", ["bpe", "bytes"])
def test_training_refuses_it_before_the_data_is_read(machine, tokenizer):
    machine(64 * GB)
    Path("broken.jsonl").write_text("{")
    data = f"data={{train: broken.jsonl, tokenizer: {tokenizer}}}"
    with pytest.raises(UserError, match="needs at least"):
        moe_train.train(None, "model.hidden_size=100000", data)


def auto_micro_batch(ranks=1):
    plan, model = planned("ddp", *HUNGRY, ranks=ranks)
    return fit_workload(plan.workload, model, Ranks(CPU)).batching.micro_batch_size


@pytest.mark.parametrize("bound", ["machine", "container", "two ranks"])
def test_auto_on_a_cpu_stays_within_half_of_a_ranks_physical_memory(bound, machine, monkeypatch):
    machine(1000 * GB)
    assert auto_micro_batch() == 8  # 8,192 tokens
    needed = moe_train.plan(
        None, *HUNGRY, "data.vocab_size=257", "train.micro_batch_size=4", ranks=1
    )
    enough = 2 * needed.memory["single"].total
    for memory, expected in {enough + 2**20: 4, enough - 2**20: 2, GB // 10: 1}.items():
        if bound == "container":
            machine(1000 * GB, swap=1000 * GB, files={"memory.max": memory})
        elif bound == "two ranks":
            monkeypatch.setattr(fitting, "ranks_on_this_machine", lambda: 2)
            machine(2 * memory)
        else:
            machine(memory, swap=1000 * GB)
        assert auto_micro_batch(2 if bound == "two ranks" else 1) == expected
