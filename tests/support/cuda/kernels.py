"""A CUDA kernel for each of the CPU's: it enforces CUDA's rules, and then calls that one."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support.cuda.graphs import capturable
from tests.support.cuda.ledger import note_launch, note_product, note_wait
from tests.support.cuda.runtime import Generator
from tests.support.cuda.tensors import on_device, on_host

_library = torch.library.Library("aten", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_METADATA_ONLY = {
    *("view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold"),
    *("set_", "is_set_to", "resize_"),
}
# The host needs a value, or the size of the result.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# Beside the pointwise ones, these take a CPU tensor of no dimensions as a number.
_TAKE_NUMBERS = {*_INDEXING, "fill_", "masked_fill_", "where", "floor_divide", "lerp", "lerp_"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm"}


def install():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    _library.impl("copy_", capturable(_copy), "CUDA")
    _library.impl("record_stream", lambda *_: None, "CUDA")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if space != "aten" or has(qualified, "CUDA"):
            continue
        if has(qualified, "CPU") or (name.startswith("_foreach_") and "out" not in overload):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = _Kernel(name, op)
            _library.impl(
                full_name, kernel if name in _METADATA_ONLY else capturable(kernel), "CUDA"
            )


def _copy(target, source, non_blocking=False):
    if target.numel():
        crosses = target.is_cuda != source.is_cuda
        (note_wait if crosses and not non_blocking else note_launch)("copy_")
    on_host(target).copy_(on_host(source))
    return target


class _Kernel:
    def __init__(self, name, op):
        self.name, self.op, arguments = name, op, op._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.tensors = [a.name for a in arguments if str(a.type) == "Tensor"]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.takes_numbers = (
            torch.Tag.pointwise in op.tags
            or name in _TAKE_NUMBERS
            or name.startswith(("__", "_fused", "_foreach"))
        )

    def __call__(self, *args, **kwargs):
        if self.name in _METADATA_ONLY:
            return self.op.redispatch(_CPU, *args, **kwargs)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        self._check_devices(given)
        self._note(given)
        host = {name: on_host(value) for name, value in given.items()}
        result = self._compute(host, len(args))
        for name in self.written:
            out = given.get(name)
            if isinstance(out, torch.Tensor) and out.shape != host[name].shape:
                on_host(out.resize_(host[name].shape)).copy_(host[name])
        returns = self.op._schema.returns
        if not (returns and returns[0].alias_info):
            return on_device(result) if returns else None
        outs = tuple(given[name] for name in self.written[-len(returns) :])
        return outs if len(outs) > 1 else outs[0]

    def _check_devices(self, given):
        for name, values in given.items():
            for value in values if isinstance(values, list | tuple) else [values]:
                if isinstance(value, torch._C.Generator) and not Generator.is_on_device(value):
                    raise RuntimeError(f"Expected a 'cuda' generator for {self.op}, found 'cpu'")
                if not isinstance(value, torch.Tensor):
                    continue
                if self.name in _INDEXING and name == "indices":
                    if value.is_cpu or value.dtype == torch.bool:
                        note_wait(self.name)
                elif value.is_cpu and not self._is_number(name, value):
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device: {name} of {self.op} is "
                        "on the CPU"
                    )

    def _is_number(self, name, tensor):
        return self.takes_numbers and not tensor.ndim and name not in self.written

    def _note(self, given):
        unsized = self.name == "repeat_interleave" and given.get("output_size") is None
        if self.name in _WAITING or unsized:
            note_wait(self.name)
        if self.name in _PRODUCTS:
            note_product(given["self"].dtype)
        if self.name.startswith("_foreach_"):
            note_launch(self.name, 1 if self._is_batched(given) else len(given["self"]))
        elif self.name != "_local_scalar_dense":
            note_launch(self.name)

    def _is_batched(self, given):
        """Otherwise torch launches a kernel for each tensor in the lists."""
        lists = [v for v in given.values() if isinstance(v, list) and torch.is_tensor(v[0])]
        # Only a copy may convert.
        alike = lists if self.name == "_foreach_copy_" else [tree_leaves(lists)]
        layouts = (
            {(t.shape, t.squeeze().stride()) for t in row} for row in zip(*lists, strict=True)
        )
        return (
            all(len({tensor.dtype for tensor in tensors}) == 1 for tensors in alike)
            and all(map(torch.ops.aten.is_non_overlapping_and_dense, tree_leaves(lists)))
            and all(len(layout) == 1 for layout in layouts)
        )

    def _compute(self, host, positional):
        """With the few dtype combinations that only CUDA's kernels have."""
        narrow = None
        if host.get("half_to_float"):
            host |= {"self": host["self"].float(), "half_to_float": False}
        elif self.name.endswith("softmax_backward_data"):
            narrow, host["input_dtype"] = host["input_dtype"], host["output"].dtype
        elif self.name == "histc" and not host["self"].is_floating_point():
            narrow, host["self"] = host["self"].dtype, host["self"].float()
        # The dispatcher hands a wrapped number over unwrapped, which suits another overload.
        has_number = any(isinstance(host.get(name), int | float) for name in self.tensors)
        items = list(host.items())
        op = self.op.overloadpacket if has_number else self.op
        result = op(*(value for _, value in items[:positional]), **dict(items[positional:]))
        return result.to(narrow) if narrow else result
