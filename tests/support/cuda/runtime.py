"""`torch.cuda`. A test may change `properties`, and `memory.capacity`."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.support.cuda.backend import memory, resize_storage
from tests.support.cuda.ledger import note_wait
from tests.support.cuda.tensors import CPU, GPU


class _Properties(SimpleNamespace):
    total_memory = property(lambda _: memory.capacity)


properties = _Properties(
    name="Simulated GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 * 1024,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


def _nothing(*_, **__):
    pass


class Event:
    __init__ = record = wait = _nothing

    def synchronize(self):
        note_wait("Event.synchronize")

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0


class Stream(torch.Stream):
    __init__ = wait_stream = wait_event = _nothing

    def __new__(cls, *_, **__):
        return super().__new__(cls, device=GPU)

    def synchronize(self):
        note_wait("Stream.synchronize")

    def record_event(self, event=None):
        return event or Event()


class Generator(torch.Generator):
    """The CPU's, which remembers the device that it was made for."""

    _on_device = {}  # noqa: RUF012  (they are kept alive, so that no address is used twice)
    __init__ = _nothing

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device).type == "cuda":
            cls._on_device[generator._cdata] = generator
        return generator

    @classmethod
    def is_on_device(cls, generator):
        return generator._cdata in cls._on_device

    @property
    def device(self):
        return GPU if self.is_on_device(self) else CPU


class _Scope(nullcontext):
    def __init__(self, *_):
        super().__init__()


class _Runtime:
    """CUDA's runtime, as far as it page-locks memory that it did not allocate."""

    def __init__(self):
        self.page_locked = {}  # sizes, by address

    def cudaHostRegister(self, address, size, _):
        self.page_locked[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.page_locked[address]
        return 0


def _reset_peak():
    memory.peak = memory.used


def install():
    stream = Stream()
    runtime = _Runtime()
    answers = {
        "is_available": lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != "",
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "current_stream": lambda: stream,
        "default_stream": lambda: stream,
        "get_device_properties": lambda: properties,
        "get_device_name": lambda: properties.name,
        "get_device_capability": lambda: (properties.major, properties.minor),
        "is_bf16_supported": lambda: properties.major >= 8,
        "get_rng_state": lambda: torch.zeros(16, dtype=torch.uint8),
        "synchronize": lambda: note_wait("synchronize"),
        "mem_get_info": lambda: (memory.capacity - memory.used, memory.capacity),
        "memory_allocated": lambda: memory.used,
        "memory_reserved": lambda: memory.used,
        "max_memory_allocated": lambda: memory.peak,
        "max_memory_reserved": lambda: memory.peak,
        "reset_peak_memory_stats": _reset_peak,
        "memory_stats": dict,
        "cudart": lambda: runtime,
    }
    idle = "init _lazy_init set_device set_stream empty_cache manual_seed manual_seed_all"
    answers |= dict.fromkeys([*idle.split(), "set_rng_state"], _nothing)
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer())
    vars(torch.cuda).update(Stream=Stream, Event=Event, stream=_Scope, device=_Scope)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch.Generator = Generator
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
    on_cpu = torch.UntypedStorage.resize_

    def resize(storage, size):
        (resize_storage if storage.is_cuda else on_cpu)(storage, size)
        return storage

    torch.UntypedStorage.resize_ = resize
