"""Packs the next step's batches while this step runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from moe_train.records import Batch


def prefetched(
    micro_batches: Callable[[int, int], list[Batch]], step: int, rank: int, device: torch.device
) -> Iterator[Callable[[], list[Batch]]]:
    """What gives the micro-batches of `step`, and of each later step. For a GPU they are pinned."""

    def load(number: int) -> list[Batch]:
        batches = micro_batches(number, rank)
        if device.type != "cuda":
            return batches
        with torch.cuda.device(device):  # or this thread would open a context on the first GPU
            return [batch.map(torch.Tensor.pin_memory) for batch in batches]

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(load, step)
        while True:
            step += 1
            current, coming = coming, pool.submit(load, step)
            yield current.result
