"""LoRA on a real MoE that compressed-tensors has quantised, experts and all."""

import shutil

import pytest

import moe_train
from moe_train.loading.opening import open_source
from tests.support import quantized
from tests.support.peft_peer import Peer
from tests.support.published import dequantized
from tests.support.runs import series

pytestmark = [pytest.mark.real, pytest.mark.timeout(7200)]

JOB = (
    "model.pretrained=int4",
    "train={lora: {rank: 8}, batch_size: 2, steps: 4, precision: fp32}",
    "data={seq_len: 128, val_max_bytes: 2000}",
    "optim={lr: 0.0005, warmup_steps: 1}",
    "log={mlflow: false, report: false, sample_tokens: 0}",
    "dynamics.enabled=false",
)


def test_int4_starts_at_transformers_loss_and_learns(downloaded, corpus_file, tmp_path):
    quantized.as_compressed(downloaded, "int4", "W4A16", group_size=32)
    assert open_source("int4").encoding("model.layers.0.block_sparse_moe.experts.down_proj")
    job = *JOB, f"data.train={corpus_file}"
    losses = series(moe_train.train(None, *job).dir, "val/loss")

    # transformers takes no scales for Granite's stacks, so the library decompresses the files.
    base = dequantized(quantized.decompressed("int4", "plain"))
    expected = Peer(*job, base=base).validation_loss()
    print(f"transformers: {expected:.6f}; by step: {losses}")
    assert losses[0] == pytest.approx(expected, abs=1e-4)
    assert losses[4] < losses[0] - 0.1
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep
