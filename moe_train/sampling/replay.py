"""Takes decoding steps, and replays them without their Python once that is shown to be right.

A step is a function of static tensors. The steps go through four stages:

1. The first few run eagerly. They do what happens only once, and a short job ends here.
2. One runs under a `Trace`, which finds whatever would make a replay wrong.
3. The next, on other inputs, is traced too. It must make the same calls. It is then undone and
   replayed, and must give the same results.
4. All later ones are replayed, until the model changes.
"""

import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moe_train.models.hooks import notices_of
from moe_train.sampling.model_state import Snapshot, why_python_must_run
from moe_train.sampling.recordings import CallList, CudaGraph
from moe_train.sampling.step_trace import Trace

logger = logging.getLogger(__name__)

T = TypeVar("T")

EAGER_STEPS = 4  # before one is traced
_PAYING_STEPS = 12  # about as many replays make up for the time that a recording takes


class Replays:
    """Runs a model's decoding steps, each in the fastest way that gives the eager result.

    Attributes:
        obstacle: why the steps run eagerly, once that is known.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.obstacle: str | None = None
        self._model = model
        self._device = device
        self._notices: list[Callable[[], None]] = []
        self.forget()

    def forget(self) -> None:
        """Begin again. Call it when the step's shapes change, or its tensors are replaced."""
        self._eager_steps = 0
        self._snapshot: Snapshot | None = None  # of the model that was traced
        self._traced: tuple[Trace, Any] | None = None  # with its outputs, until the check
        self._recording: Callable[[], Any] | None = None

    def run(self, step: Callable[[], T], steps_left: float = math.inf) -> T:
        """Take one step, and return its tensors, which the next step may overwrite.

        Args:
            step: may write to its tensors. What our own kernels write must bear being written
                twice, as a key does at its place in a cache.
            steps_left: the most that may follow.
        """
        if self._snapshot and not self._snapshot.is_current():
            self.forget()
        if self._recording:
            return self._replay(self._recording)
        if self._traced:
            return self._record(step, *self._traced)
        if self.obstacle or self._eager_steps < EAGER_STEPS or steps_left < _PAYING_STEPS:
            self._eager_steps += 1
            return step()
        return self._trace(step)

    def _replay(self, recording: Callable[[], T]) -> T:
        outputs = recording()
        for notice in self._notices:
            notice()
        return outputs

    def _trace(self, step: Callable[[], T]) -> T:
        if reason := why_python_must_run(self._model, self._device):
            self._give_up(reason)
            return step()
        trace = Trace(self._device)
        outputs = trace.run(step)
        if trace.obstacle:
            self._give_up(trace.obstacle)
            return outputs
        self._traced = trace, outputs
        self._snapshot = Snapshot(self._model)
        return _copied(outputs)

    def _record(self, step: Callable[[], T], earlier: Trace, earlier_outputs: T) -> T:
        """Take a step eagerly and by a new recording, which is kept if the two agree."""
        self._traced = None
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
        self._recording = recording
        self._notices = notices_of(self._model)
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
