"""GPUs differ in their timings and their rounding, and the ranks must still act as one."""

import os
from datetime import timedelta

import pytest
import torch
from transformers import LogitsProcessorList

import moe_train
from moe_train.models import isolation
from moe_train.training import expert_selection
from moe_train_kernels import experts, selection
from tests.support.cuda.ranks import on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.families import saved
from tests.support.layouts import sampled, train_here

ONE_STEP = "train.steps=1"


def rank():
    return int(os.environ["RANK"])


def backends_that_ran(faults, *overrides):
    """The first rank times `grouped` as the faster, and the second `triton`."""
    faster, used, load = ["grouped", "triton"][rank()], set(), experts.load_backend
    selection.check_backends = lambda *_: {"triton": None, "grouped": faults[rank()]}
    selection._seconds = lambda backend, _: not backend.__name__.endswith(faster)
    # Triton's interpreter is slow, and only the name matters.
    experts.load_backend = lambda name, *rest: used.add(name) or load("grouped", *rest)
    train_here("ddp", None, *overrides)
    return used


@pytest.mark.parametrize(
    ("faults", "expected"),
    sampled(cases := [((None, None), "grouped"), ((None, "it is wrong"), "triton")], cases[:1]),
)
def test_all_take_the_first_ranks_fastest_kernel_that_all_can_run(faults, expected, small):
    assert on_gpus(2, backends_that_ran, faults, *small, ONE_STEP) == [{expected}] * 2


def train_with_a_near_tie(*overrides):
    selection._candidates = lambda *_: ["grouped"]  # for the survey: Triton's interpreter is slow
    expert_selection.fewest = lambda *_: [1 + rank()]
    return train_here("ddp", None, *overrides)


@pytest.mark.matrix
def test_all_train_the_experts_that_the_first_rank_selects(tuning):
    overrides = *tuning, f"model.pretrained={saved('mixtral')}", "train.select_experts=0.3"
    folder, _ = on_gpus(2, train_with_a_near_tie, *overrides, GROUPED, ONE_STEP)
    config = moe_train.load_config(folder / "config.yaml")
    assert config.train.selected_experts == {0: [1], 1: [1]}


def train_where_one_probe_leaks(*overrides):
    isolation._leaks = lambda *_: rank() == 1
    return recorded_run("ddp", None, *overrides).output


@pytest.mark.matrix
def test_all_regroup_their_documents_if_one_ranks_probe_leaks(tuning):
    overrides = *tuning, f"model.pretrained={saved('mixtral')}", GROUPED, "train.steps=4"
    output, _ = on_gpus(2, train_where_one_probe_leaks, *overrides)
    assert "sequence of its own" in " ".join(output.split())


class EndingApart(moe_train.Callback):
    """Generates a text that ends after two tokens on the first rank, and five on the second."""

    def on_end(self, run):
        def end_on_time(ids, scores):
            scores[:, 0] = 1e9 if ids.shape[1] == (2, 5)[rank()] else -1e9
            return scores

        with run.model() as model:
            EndingApart.length = model.generate(
                torch.ones(1, 1, dtype=torch.int64, device="cuda"),
                logits_processor=LogitsProcessorList([end_on_time]),
                max_new_tokens=8,
                eos_token_id=0,
                do_sample=False,
            ).shape[1]


def generated_length(layout, *overrides):
    train_here(layout, None, *overrides, f"train.callbacks=[{__name__}:EndingApart]")
    return EndingApart.length


@pytest.mark.parametrize("layout", sampled([("zero3",), ("fsdp",), ("zero2+ep2",)], [("zero3",)]))
def test_a_rank_whose_text_has_ended_goes_on_serving_the_others(layout, small):
    overrides = *small, GROUPED, ONE_STEP, "run.timeout=60"
    assert on_gpus(2, generated_length, layout, *overrides) == [3, 6]


def timeouts_of_groups(layout, *overrides):
    from tests.support.cuda import nccl

    train_here(layout, None, *overrides)
    return nccl.timeouts


@pytest.mark.parametrize(
    "layout", sampled([("zero2+ep2+sp2",), ("fsdp+ep2",)], [("zero2+ep2+sp2",)])
)
def test_every_process_group_waits_as_long_as_the_run_says(layout, small):
    overrides = *small, GROUPED, ONE_STEP, "run.timeout=7200"
    for timeouts in on_gpus(2, timeouts_of_groups, layout, *overrides):
        assert len(timeouts) > 1
        assert set(timeouts) == {timedelta(seconds=7210)}  # the watchdog has ten seconds' lead


def qlora_under_fsdp_on(version, *overrides):
    torch.__version__ = torch.torch_version.TorchVersion(version)
    train_here("fsdp", None, *overrides)


def test_qlora_under_the_fsdp_of_torch_2_11_is_refused_by_name(tuning):
    overrides = *tuning, f"model.pretrained={saved('mixtral')}", GROUPED
    overrides += "model.quantize=int8", "train.lora.rank=2"
    with pytest.raises(AssertionError, match=r"UserError: FSDP2 in torch 2\.11.*model\.quantize"):
        on_gpus(2, qlora_under_fsdp_on, "2.11.0+cu130", *overrides)
