"""Runs into which a fault has been planted."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from moe_train.data import sampler
from moe_train.data.packing import pack
from moe_train.routing.router import Router
from moe_train.training import trainer


@contextmanager
def collapsing(layer, from_step, until=None):
    """That layer's router comes to favour experts 1 and 2, whatever the token."""
    steps, run_step = [], trainer.run_step

    def rigged(engine, *arguments):
        steps.append(1)
        router = engine.model.model.layers[layer].mlp.gate
        pull = 8.0 * torch.isin(torch.arange(router.experts), torch.tensor([1, 2]))
        pull *= from_step <= len(steps) <= (until or len(steps))
        router.project = lambda *inputs: Router.project(router, *inputs) + pull
        return run_step(engine, *arguments)

    with patch.object(trainer, "run_step", rigged):
        yield


@contextmanager
def planted(numbers):
    """The training rows of these numbers are noise, in every epoch."""

    def packing(rows, seq_len):
        batch = pack(rows, seq_len)
        for index, (store, number) in enumerate(rows):
            if store.info.name == "0" and number in numbers:
                noise = torch.randint(
                    200, (seq_len + 1,), generator=torch.Generator().manual_seed(number)
                )
                batch.input_ids[index], batch.targets[index] = noise[:-1], noise[1:]
        return batch

    with patch.object(sampler, "pack", packing):
        yield


class Scripted:
    """Stands in for a row's generator."""

    def __init__(self, **draws):
        self.draws = draws

    def __getattr__(self, name):
        return lambda *_, **__: np.array(self.draws[name])
