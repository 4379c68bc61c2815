"""What a LoRA run's saves take from the device."""

from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import moe_train
from moe_train.checkpoint import frozen_files, slices
from moe_train.checkpoint.shared_files import describe_shared
from moe_train.checkpoint.writer import Save
from moe_train.loading.transformers_source import TransformersSource
from tests.support.cuda.ranks import on_gpu
from tests.support.families import assert_same_logits, saved, stock

FILE_BYTES = 10_000  # less than the embedding has


class HostCopies(TorchFunctionMode):
    """Adds up the bytes that leave the device."""

    total = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.to, torch.Tensor.cpu) and args[0].is_cuda and result.is_cpu:
            self.total += result.nbytes
        return result


def watched_saves(*overrides):
    """Return the run, the bytes that each save copied, and how often frozen files were read."""
    finish, copied = Save.finish, []

    def counting(save, original):
        with HostCopies() as copies:
            finish(save, original)
        copied.append(copies.total)

    with (
        patch.object(Save, "finish", counting),
        patch.object(TransformersSource, "origin_of", return_value=None),  # so that it saves them
        patch.object(slices, "FILE_BYTES", FILE_BYTES),
        patch.object(frozen_files, "describe_shared", wraps=describe_shared) as checksum,
    ):
        return moe_train.train(None, *overrides).dir, copied, checksum.call_count


def test_frozen_weights_leave_the_device_in_bounded_pieces_and_only_for_the_first_save(tuning):
    base = saved("mixtral")
    lora = "train={lora: {rank: 1}, steps: 3, expert_kernel: torch}", "optim.lr=0"
    saves = "checkpoint={every: 1, keep: 3}", "train.callbacks=[moe_train:Callback]"
    run, copied, checksums = on_gpu(
        watched_saves, *tuning, f"model.pretrained={base}", *lora, *saves
    )
    last = run / "checkpoints/step-000003"
    sizes = {
        path.name: sum(tensor.nbytes for tensor in load_file(path).values())
        for path in last.glob("*.safetensors")
    }
    frozen = [size for name, size in sizes.items() if name.startswith("frozen-")]
    assert max(sizes.values()) <= FILE_BYTES < sum(frozen)
    changing = sum(sizes.values()) - sum(frozen)
    assert copied[0] >= changing + sum(frozen)
    assert copied[1:] == [changing, changing]
    assert checksums == len(frozen)
    for path in run.glob("checkpoints/*/frozen-*"):
        path.unlink()
    on_gpu(moe_train.load_tokenizer, last)  # opening it repairs them, on the device
    assert_same_logits(moe_train.load_model(last), stock(base))
