"""Takes decoding steps, and replays them without their Python once that is shown to be right.

A step is a function of static tensors. The steps of one size go through four stages:

1. The first few run eagerly. They do what happens only once, and a short job ends here.
2. One runs under a `Trace`, which finds whatever would make a replay wrong.
3. The next, on other inputs, is traced too. It must make the same calls. It is then undone and
   replayed, and must give the same results.
4. All later ones are replayed, until the model changes.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moe_train.offload.lender import lender_of
from moe_train.sampling.model_state import Snapshot, why_python_must_run
from moe_train.sampling.recordings import CallList, CudaGraph
from moe_train.sampling.step_trace import Trace

logger = logging.getLogger(__name__)

T = TypeVar("T")

EAGER_STEPS = 4  # of each size, before one is traced
_MOST_RECORDINGS = {"cpu": 2, "cuda": 8}  # each keeps the activations of a step


class Replays:
    """Runs a model's decoding steps, each in the fastest way that gives the eager result.

    Attributes:
        obstacle: why the steps run eagerly, once that is known.
        replayed: how many steps have been replayed.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._lender = lender_of(model)
        self.obstacle: str | None = None
        self.replayed = 0
        self._counts = Counter[Hashable]()
        self._snapshot: Snapshot | None = None  # of the model that was traced
        self._traced: dict[Hashable, tuple[Trace, Any]] = {}  # with its outputs, until the check
        self._recordings: dict[Hashable, Callable[[], Any]] = {}  # the last used comes last

    def run(self, key: Hashable, step: Callable[[], T]) -> T:
        """Take one step, and return its tensors, which the next step may overwrite.

        Args:
            key: holds every Python number that the step depends on, such as its batch size.
            step: may write to its tensors. What our own kernels write must bear being written
                twice, as a key does at its place in a cache.
        """
        if self._snapshot and not self._snapshot.is_current():
            self.forget()
        if key in self._recordings:
            return self._replay(key)  # type: ignore[no-any-return]
        self._counts[key] += 1
        if self.obstacle or self._counts[key] <= EAGER_STEPS:
            return step()
        if key in self._traced:
            return self._record(key, step)
        return self._trace(key, step)

    def forget(self) -> None:
        """Drop all recordings. Call it when a tensor that the steps use has been replaced."""
        self._counts.clear()
        self._traced.clear()
        self._recordings.clear()
        self._snapshot = None

    def _replay(self, key: Hashable) -> Any:
        recording = self._recordings[key] = self._recordings.pop(key)
        outputs = recording()
        if self._lender:  # as its hooks do in an eager step
            self._lender.check_files()
            self._lender.check_writes()
        self.replayed += 1
        return outputs

    def _trace(self, key: Hashable, step: Callable[[], T]) -> T:
        if self._device.type not in _MOST_RECORDINGS:
            self._give_up(f"the device is {self._device.type}")
        elif reason := why_python_must_run(self._model):
            self._give_up(reason)
        if self.obstacle:
            return step()
        trace = Trace(self._device)
        outputs = trace.run(step)
        if trace.obstacle:
            self._give_up(trace.obstacle)
            return outputs
        self._traced[key] = trace, outputs
        self._snapshot = self._snapshot or Snapshot(self._model)
        return _copied(outputs)

    def _record(self, key: Hashable, step: Callable[[], T]) -> T:
        """Take a step eagerly and by a new recording, which is kept if the two agree."""
        earlier, earlier_outputs = self._traced.pop(key)
        trace = Trace(self._device)
        outputs = trace.run(step)
        if trace.obstacle or trace.outline != earlier.outline:
            self._give_up(trace.obstacle or "its calls change from step to step")
            return outputs
        expected = _copied(outputs)
        trace.undo()
        recording: Callable[[], T]
        if self._device.type == "cuda":
            recording = CudaGraph(step, self._device)
        else:
            recording = CallList(earlier, earlier_outputs)
        if not all(map(_agree, tree_leaves(recording()), tree_leaves(expected))):
            self._give_up("a replay gave other results")
            trace.undo()
            return step()
        if len(self._recordings) == _MOST_RECORDINGS[self._device.type]:
            oldest = next(iter(self._recordings))
            del self._recordings[oldest], self._counts[oldest]
        self._recordings[key] = recording
        return expected

    def _give_up(self, reason: str) -> None:
        logger.info("decoding runs eagerly, which is slower, since %s", reason)
        self.obstacle = reason
        self.forget()


def _copied(outputs: T) -> T:
    copy: T = tree_map_only(Tensor, Tensor.clone, outputs)
    return copy


def _agree(replayed: Any, eager: Any) -> bool:
    """Return whether two outputs are the same, but for the order in which a kernel may sum."""
    if not isinstance(eager, Tensor):
        return bool(replayed == eager)
    if not eager.is_floating_point():
        return torch.equal(replayed, eager)
    return torch.allclose(replayed, eager, rtol=1e-5, atol=1e-5, equal_nan=True)
