"""Accelerate's config files, turned into a rank's environment by Accelerate's own launcher code."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from accelerate.commands import launch

from moe_train import UserError
from moe_train.config.layout import launched_layout
from moe_train.training.request import read_request

FSDP = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}


def job_under(file, *overrides):
    return job_and_notes(file, *overrides)[0]


def job_and_notes(file, *overrides):
    file = {"distributed_type": "MULTI_GPU", "num_processes": 2, **file}
    Path("accelerate.yaml").write_text(yaml.safe_dump(file))
    arguments = launch.launch_command_parser().parse_args(["--config_file=accelerate.yaml", "x.py"])
    arguments.main_process_port, workloads = 0, []

    def plan(_):
        request = read_request(None, overrides, launched_layout(None, fsdp=False))
        workloads.append((request.draft, request.notes()))

    with patch.dict(os.environ), patch.object(launch, "_run_torchrun", plan):
        launch.launch_command(arguments)
    return workloads[0]


def deepspeed(file=None, **options):
    if file:
        Path("ds.json").write_text(json.dumps(file))
        options["deepspeed_config_file"] = "ds.json"
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": options}


def test_the_default_accumulation_of_1_leaves_micro_batching_automatic():
    file = deepspeed(zero_stage=2, gradient_accumulation_steps=1)
    assert job_under(file, "data.seq_len=4096").batching == (1, 2, 8, 1)
    assert job_under(file, "train.micro_batch_size=4").batching == (1, 4, 4, 1)


def test_with_a_files_micro_batch_it_still_decides_the_batch():
    file = deepspeed({"train_micro_batch_size_per_gpu": 3}, gradient_accumulation_steps=1)
    assert job_under(file).batching == (1, 3, 1, 1)


def test_its_options_fill_a_files_automatic_stage_and_offload():
    zero = {"stage": "auto", "offload_optimizer": {"device": "auto"}}
    file = deepspeed({"zero_optimization": zero}, zero_stage=3, offload_optimizer_device="cpu")
    workload = job_under(file)
    assert workload.layout.describe(workload.config) == "DeepSpeed ZeRO-3 with optimizer offload"


def test_its_precision_counts_as_a_setting():
    assert job_under({"mixed_precision": "bf16"}).config.train.precision == "bf16"
    with pytest.raises(UserError, match="--mixed_precision says bf16"):
        job_under({"mixed_precision": "bf16"}, "train.precision=fp32")


@pytest.mark.parametrize(
    ("asked", "precision", "note"),
    [("auto", "fp32", "pass --mixed_precision bf16"), ("bf16", "bf16", "bf16 overrides")],
)
def test_no_mixed_precision_replaces_auto_and_says_so(asked, precision, note):
    workload, [said] = job_and_notes({"mixed_precision": "no"}, f"train.precision={asked}")
    assert workload.config.train.precision == precision
    assert note in said


def test_dynamo_and_fsdps_checkpointing_reach_the_config():
    file = {
        **FSDP,
        "mixed_precision": "bf16",
        "dynamo_config": {"dynamo_backend": "INDUCTOR"},
        "fsdp_config": {"fsdp_version": 2, "fsdp_activation_checkpointing": True},
    }
    workload, notes = job_and_notes(file)
    assert workload.config.train.compile
    assert workload.config.train.activation_checkpointing
    assert notes == []


def test_options_that_only_tune_speed_are_named():
    file = {
        **FSDP,
        "dynamo_config": {"dynamo_backend": "INDUCTOR", "dynamo_mode": "max-autotune"},
        "parallelism_config": {"parallelism_config_dp_replicate_size": 2},
    }
    assert "dynamo_mode, parallelism_config_dp_replicate_size:" in job_and_notes(file)[1][-1]


def test_one_message_lists_every_refused_option():
    file = {
        **FSDP,
        "dynamo_config": {"dynamo_backend": "TVM"},
        "parallelism_config": {"parallelism_config_tp_size": 2, "parallelism_config_cp_size": 4},
    }
    with pytest.raises(UserError, match=r"(?s)3 settings.*is tvm.*tp_size is 2.*cp_size is 4"):
        job_under(file)
