"""Runs a step once, and notes all that it does: torch's ops, and the calls of our C++ kernels.

A trace tells whether the step is the same whatever its tensors hold, and so can be replayed.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from moe_train_kernels import native

T = TypeVar("T")
aten = torch.ops.aten

_COLLECTIVES = "c10d", "_c10d_functional", "fsdp"  # namespaces of ops
# These hand a tensor's values to Python without going through the dispatcher.
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_SYNC_WARNING = "called a synchronizing CUDA operation"


class Op(NamedTuple):
    """One of torch's ops, as it was called."""

    function: Any  # an OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: list[Tensor]  # the new tensors. An op that works in place has none


class Trace(TorchDispatchMode):
    """The work of one step. It keeps every tensor alive, so that each keeps its address.

    Attributes:
        calls: in order. Views are left out, since they compute nothing.
        outline: what another run of the same step must have in common with this one: the calls,
            their numbers and shapes, and the addresses of the tensors that the step did not make.
        obstacle: why the step cannot be replayed, if it cannot.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Op | native.Call] = []
        self.outline: list[object] = []
        self.obstacle: str | None = None
        self._device = device
        self._made: set[int] = set()  # the addresses of the step's own storages
        self._restores: list[Callable[[], object]] = []
        self._is_in_op = False

    def run(self, step: Callable[[], T]) -> T:
        """Take the step, and return what it does."""
        with (
            self._noting_waits(),
            native.observed(self._note_kernel),
            _HostReads(self._refuse),
            self,
        ):
            return step()

    def undo(self) -> None:
        """Put back what torch's ops have written to tensors that were there before the step."""
        for restore in reversed(self._restores):
            restore()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if types or not isinstance(function, torch._ops.OpOverload):
            self._refuse(f"{function} is no plain op on plain tensors")
        if self.obstacle:
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled() and function._can_decompose():  # as autograd would
            with self:
                return function.decompose(*args, **kwargs)
        if function is aten.lift_fresh.default:
            return self._note_constant(args[0])
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        return self._note_op(function, args, kwargs)

    def _note_op(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if reason := _why_variable(function, args, kwargs):
            self._refuse(reason)
            return function(*args, **kwargs)
        written = _written(function, args, kwargs)
        for tensor in written:
            if _address(tensor) not in self._made:
                self._restores.append(_restorer(function, tensor, args))
        self._is_in_op = True
        try:
            returned = function(*args, **kwargs)
        finally:
            self._is_in_op = False
        outputs = _tensors_in(returned)
        if any(tensor.device.type != self._device.type for tensor in outputs):
            self._refuse(f"{function} computes on another device")
        if returned is not None and not outputs and function.namespace != "aten":  # so, untagged
            self._refuse(f"{function} reads a tensor on the host")
        results = _pinned(new_tensors(outputs, args, kwargs))
        if results or written:
            self.outline.append((function, self._outlined([args, list(kwargs.items())])))
            self._made.update(map(_address, results))
            held_kwargs = {name: _pinned(value) for name, value in kwargs.items()}
            self.calls.append(Op(function, _pinned(args), held_kwargs, results))
        return returned

    def _note_constant(self, tensor: Tensor) -> Tensor:
        """Note a tensor that was made of Python's numbers, which the step may go on to change."""
        self.outline.append(tensor.tolist())
        self._made.add(_address(tensor))
        self.calls.append(Op(aten.clone.default, [tensor.clone()], {}, [tensor.detach()]))
        return tensor

    def _note_kernel(self, call: native.Call) -> None:
        if self.obstacle or self._is_in_op:  # such an op is replayed whole
            return
        plain = [x for x in call.arguments if isinstance(x, Tensor | int | float)]
        self.outline.append((call.name, self._outlined(plain)))
        self.calls.append(call)

    def _outlined(self, value: Any) -> object:
        if isinstance(value, list | tuple):
            return [self._outlined(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        address = _address(value)
        origin = None if address in self._made else address
        return origin, value.storage_offset(), value.shape, value.stride(), value.dtype

    def _refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    @contextmanager
    def _noting_waits(self) -> Iterator[None]:
        """Have CUDA report every wait for the device, also one inside an op."""
        if self._device.type != "cuda":
            yield
            return
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", _SYNC_WARNING)
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if _SYNC_WARNING in str(warning.message):
                self._refuse("it waits for the GPU")
            else:
                warnings.warn(warning.message, stacklevel=1)


class _HostReads(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _HOST_READS:
            self._refuse(f"{function.__name__} reads a tensor on the host")
        return function(*args, **(kwargs or {}))


def new_tensors(returned: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return those of an op's outputs that have memory of their own."""
    given = set(map(_address, _tensors_in([args, list(kwargs.values())])))
    return [x for x in _tensors_in(returned) if x.numel() and _address(x) not in given]


def _why_variable(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Return why a replay cannot stand in for an op, as far as that is known before it runs."""
    if function.namespace in _COLLECTIVES:
        return f"{function} involves other ranks"
    if torch.Tag.data_dependent_output in function.tags:
        return f"{function} reads a tensor on the host"
    if torch.Tag.nondeterministic_seeded in function.tags:
        is_attention = "attention" in function.name()  # which draws only for its dropout
        if not is_attention or _by_name(function, args, kwargs).get("dropout_p"):
            return f"{function} draws random numbers"
    if torch.Tag.dynamic_output_shape in function.tags:
        is_by_number = function is aten.index.Tensor and not any(
            index.dtype in (torch.bool, torch.uint8) for index in _tensors_in(args[1])
        )
        if not is_by_number and kwargs.get("output_size") is None:
            return f"the shape of {function} depends on the data"
    return None


def _by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in function._schema.arguments)
    return dict(zip(names, args, strict=False), **kwargs)


def _written(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that an op changes in place."""
    if not function._schema.is_mutable:
        return []
    given = _by_name(function, args, kwargs)
    return _tensors_in([given.get(x.name) for x in function._schema.arguments if x.is_write])


def _restorer(function: Any, tensor: Tensor, args: Sequence[Any]) -> Callable[[], object]:
    """Return what undoes an op's write. Of a cache, it keeps only the entries that are written."""
    tensor = tensor.detach()
    if function is aten.index_put_.default:
        indices = [None if index is None else index.clone() for index in args[1]]
        entries = aten.index(tensor, indices)
        return lambda: aten.index_put_(tensor, indices, entries)
    if function is aten.index_copy_.default:
        dim, index = args[1], args[2].clone()
        entries = tensor.index_select(dim, index)
        return lambda: tensor.index_copy_(dim, index, entries)
    if function.overloadpacket is aten.scatter_:
        dim, index = args[1], args[2].clone()
        entries = tensor.gather(dim, index)
        return lambda: tensor.scatter_(dim, index, entries)
    values = tensor.clone()
    return lambda: tensor.copy_(values)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _pinned(value: Any) -> Any:
    """Return an argument with its tensors as they are shaped now, which `squeeze_` may change."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    return value.detach() if isinstance(value, Tensor) else value


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
