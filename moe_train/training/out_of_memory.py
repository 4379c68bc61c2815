"""What to change when a run has run out of memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from moe_train.config.workload import Workload

_TORCHS_WORDS = r"can't allocate memory|out of memory|bad_alloc"


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search(_TORCHS_WORDS, str(error)))


@contextmanager
def advising_on_memory(workload: Workload) -> Iterator[None]:
    """Add advice to an out-of-memory error, as a note, so that the error keeps its type."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            error.add_note(f"Try, in this order: {'; '.join(_remedies(workload))}.")
        raise


def _remedies(workload: Workload) -> list[str]:
    config = workload.config
    layout = workload.layout
    micro_batch_size = workload.batching.micro_batch_size
    offloads = layout.deepspeed and layout.deepspeed.offloads
    remedies = {
        f"a train.micro_batch_size below {micro_batch_size}": micro_batch_size > 1,
        "train.activation_checkpointing=true": not config.train.activation_checkpointing,
        "--deepspeed zero3 or --fsdp": layout.ranks > 1 and layout.stage < 3,
        "--deepspeed zero3_offload, on a GPU": not offloads,
        "train.lora.rank": config.model.pretrained and not config.train.lora.rank,
        "model.quantize=nf4": config.train.lora.rank and not config.model.quantize,
        f"a data.seq_len below {config.data.seq_len}": True,
        "more ranks, for which `moe-train plan` estimates the memory": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
