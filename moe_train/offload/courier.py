"""`cpu` and `disk` beside a GPU: brings each layer's experts over while the one before computes.

Layers take turns in two buffers on the device. All copies run on one side stream, and events order
them both ways: a copy waits for the last op that read its buffer, and an op waits for the last copy
into it. A thread queues the copies, so that reading files never holds up the ops' launches.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from moe_train.offload.host_weights import Arena, HeldForm, HostWeight
from moe_train.offload.pages import Pages, start_readers
from moe_train_kernels.matrices import Lent, Matrix

Layer = Mapping[str, HostWeight]  # an MoE layer's stacks, by name

# Up to this many slots for each expert, so many are idle that it pays to wait for the router.
_FEW_SLOTS = 2
_STAGING_BYTES = 2**26


class _Buffer:
    """Room on the device for one layer's stacks."""

    def __init__(self, size: int, device: torch.device, side: torch.cuda.Stream) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.memory.record_stream(side)  # so that it is not reused before the last copy has ended
        self.layer: int | None = None
        self.experts: set[int] = set()  # of that layer, which are there or on their way
        self.deliveries: list[Future[Any]] = []  # each gives the event after its copies
        self.last_delivery = side.record_event()
        self.note_use()  # by whatever had this memory before

    def note_use(self) -> None:
        """Keep any further copy behind all that is now queued on the current stream."""
        self.last_use = torch.cuda.current_stream(self.memory.device).record_event()

    def await_deliveries(self) -> None:
        """Keep the current stream behind all copies so far. The host waits only to queue them."""
        for delivery in self.deliveries:
            self.last_delivery = delivery.result()
        self.deliveries.clear()
        torch.cuda.current_stream(self.memory.device).wait_event(self.last_delivery)


class Courier:
    def __init__(self, layers: Sequence[Layer], device: torch.device, from_files: bool) -> None:
        """Make the buffers. Unless the stacks come `from_files`, each is one page-locked tensor."""
        self.device = device
        self._layers = layers
        self._side = torch.cuda.Stream(device)
        self._autograd = ModuleTracker()  # which knows whether a backward pass is running
        self._staging = _Staging(layers) if from_files else None
        self._thread = ThreadPoolExecutor(
            1, "moe-train-courier", initializer=torch.cuda.set_device, initargs=(device,)
        )
        self._last_busy = _Busy(None, [])

        arenas = [Arena({name: x.form for name, x in layer.items()}) for layer in layers]
        size = max(arena.size for arena in arenas)
        buffers = [_Buffer(size, device, self._side) for _ in layers[:2]]
        self._buffers = [buffers[number % 2] for number in range(len(layers))]
        self._rows = [
            arena.views_of(buffer.memory)
            for arena, buffer in zip(arenas, self._buffers, strict=True)
        ]

    @contextmanager
    def lending(self, number: int, name: str, busy: Tensor | None, slots: int) -> Iterator[Tensor]:
        """Give a stack of that layer on the device, with at least its busy experts."""
        everyone = self._experts_of(number)
        if busy is not None and slots <= _FEW_SLOTS * len(everyone):
            self._send(number, self._numbers_of(busy))
        else:
            self._send(number, everyone)
            following = number - 1 if self._autograd.is_bw else number + 1
            if 0 <= following < len(self._layers):
                self._send(following, self._experts_of(following))
        buffer = self._buffers[number]
        buffer.await_deliveries()
        try:
            yield self._rows[number][name]
        finally:
            buffer.note_use()

    def _experts_of(self, number: int) -> range:
        return range(next(iter(self._layers[number].values())).form.shape[0])

    def _numbers_of(self, busy: Tensor) -> list[int]:
        """Return the busy experts. This waits for the device, once for both of a layer's stacks."""
        if busy is not self._last_busy.flags:
            flags = busy.cpu().tolist()
            self._last_busy = _Busy(busy, [expert for expert, flag in enumerate(flags) if flag])
        return self._last_busy.experts

    def _send(self, number: int, experts: Sequence[int]) -> None:
        """Have those of a layer's experts brought over that its buffer lacks."""
        buffer = self._buffers[number]
        if buffer.layer != number:
            buffer.layer = number
            buffer.experts.clear()
        if missing := [expert for expert in experts if expert not in buffer.experts]:
            buffer.experts.update(missing)
            delivery = self._thread.submit(self._deliver, number, missing, buffer.last_use)
            buffer.deliveries.append(delivery)

    def _deliver(self, number: int, experts: list[int], last_use: Any) -> Any:
        """Queue the copies behind an event, and return the event that follows them."""
        rows = self._rows[number]
        with torch.cuda.stream(self._side), torch.inference_mode():
            self._side.wait_event(last_use)
            if self._staging:
                self._staging.copy(number, experts, rows)
            else:
                for name, stack in self._layers[number].items():
                    assert isinstance(stack.values, Tensor)
                    for run in _runs(experts, len(experts)):
                        rows[name][run].copy_(stack.values[run], non_blocking=True)
            return self._side.record_event()


class _Busy(NamedTuple):
    flags: Tensor | None
    experts: list[int]


class _Staging:
    """Two pieces of page-locked memory. One is filled from the files while the other is copied."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        readers = start_readers()
        self._pages = [Pages(readers, stacks=list(layer.values())) for layer in layers]
        forms = [stack.form for layer in layers for stack in layer.values()]
        largest_stack = max(form.nbytes for form in forms)
        largest_expert = max(form.nbytes // form.shape[0] for form in forms)
        self._size = max(largest_expert, min(largest_stack, _STAGING_BYTES))
        pieces = [torch.empty(self._size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        self._turns = cycle((piece, torch.cuda.Event(blocking=True)) for piece in pieces)

    def copy(self, number: int, experts: list[int], rows: Mapping[str, Tensor]) -> None:
        """Queue the copies of a layer's experts into their rows, on the current stream."""
        self._pages[number].fetch(experts)
        for name, stack in self._layers[number].items():
            expert_bytes = stack.form.nbytes // stack.form.shape[0]
            for run in _runs(experts, self._size // expert_bytes):
                piece, copied = next(self._turns)
                copied.synchronize()
                form = stack.form._replace(shape=tuple(rows[name][run].shape))
                staged = form.view_of(piece)
                for expert, into in enumerate(staged, run.start):
                    stack.pack(expert, into)
                rows[name][run].copy_(staged, non_blocking=True)
                copied.record()
        self._pages[number].release()


def _runs(experts: Sequence[int], longest: int) -> Iterator[slice]:
    """Yield ascending numbers as runs of consecutive ones."""
    for _, pairs in groupby(enumerate(experts), key=lambda pair: pair[1] - pair[0]):
        run = [expert for _, expert in pairs]
        for start in run[::longest]:
            yield slice(start, min(start + longest, run[-1] + 1))


class CarriedStack(Lent):
    """A stack that a courier brings to the device."""

    def __init__(self, courier: Courier, layer: int, name: str, form: HeldForm) -> None:
        self.shape = form.weight_shape
        self.device = courier.device
        self._courier = courier
        self._layer = layer
        self._name = name
        self._form = form

    @contextmanager
    def borrow(self, busy: Tensor | None, slots: int = 0) -> Iterator[Matrix]:
        with self._courier.lending(self._layer, self._name, busy, slots) as rows:
            yield self._form.matrix_of(rows)
