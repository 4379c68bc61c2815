"""Whole runs, for a rank that has the simulated device."""

import io
import os
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

import moe_train
from moe_train.training.trainer import Trainer
from tests.support.cuda.ledger import Ledger, recording
from tests.support.layouts import train_here

# Triton's interpreter takes seconds for what this takes milliseconds.
GROUPED = "train.expert_kernel=grouped"


class Recorded(NamedTuple):
    dir: Path
    output: str
    step: Ledger  # of all between the third step's start and the fourth's
    peak: int  # bytes, in that step


def recorded_run(layout, source, *overrides):
    take_step, seen = Trainer._take_step, []

    def step(trainer):  # a callback of ours would add a wait of its own on several ranks
        if trainer.step == 3:  # DDP rebuilds its buckets in the second
            torch.cuda.reset_peak_memory_stats()
            seen.append(third_step.enter_context(recording()))
        elif trainer.step == 4:
            third_step.close()
            seen.append(torch.cuda.max_memory_allocated())
        return take_step(trainer)

    with (
        ExitStack() as third_step,
        patch.object(Trainer, "_take_step", step),
        redirect_stdout(io.StringIO()) as output,
    ):
        return Recorded(train_here(layout, source, *overrides), output.getvalue(), *seen)


def measured_and_planned(layout, *overrides):
    """Return the bytes at a step's peak, and what `plan` says of them."""
    from tests.support.cuda.interpreter import without_arithmetic  # which imports Triton

    with without_arithmetic():
        peak = recorded_run(layout, None, *overrides).peak
    ranks = int(os.environ["WORLD_SIZE"])
    return peak, moe_train.plan(None, *overrides, ranks=ranks).memory[layout].total
