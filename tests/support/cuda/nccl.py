"""Collectives over gloo, which refuse what NCCL refuses. To each rank, its GPU is `cuda:0`."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.support.cuda.ledger import note_launch
from tests.support.cuda.tensors import GPU, on_host

_BACKEND = "simulated"
timeouts = []  # of each group that this rank has made


def _collective(name):
    def run(self, *args, **kwargs):
        tensors = list(filter(torch.is_tensor, tree_leaves(args)))
        if not all(tensor.is_cuda for tensor in tensors):
            raise RuntimeError(f"No backend type associated with device type cpu ({name})")
        if not all(map(torch.ops.aten.is_non_overlapping_and_dense, tensors)):
            raise ValueError(f"Tensors must be contiguous ({name})")
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise TypeError(f"Tensors must have one dtype ({name})")
        note_launch(f"nccl {name} {tensors[0].dtype}")
        with torch.no_grad():
            getattr(self.gloo, name)(*on_host(args), **kwargs).wait()
        done = torch.futures.Future()
        done.set_result(tree_leaves(args[0]))
        return torch._C._distributed_c10d._create_work_from_future(done)

    return run


class Group(dist.ProcessGroup):
    _device_types = (torch.device("cuda"),)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        timeouts.append(timeout)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    allreduce, reduce = _collective("allreduce"), _collective("reduce")
    broadcast, allgather = _collective("broadcast"), _collective("allgather")
    reduce_scatter = _collective("reduce_scatter")
    all_gather_single = _allgather_base = _collective("_allgather_base")
    reduce_scatter_single = _reduce_scatter_base = _collective("_reduce_scatter_base")
    all_to_all_single = alltoall_base = _collective("alltoall_base")

    def barrier(self, *_, **__):
        return self.allreduce([torch.zeros(1, device=GPU)])

    def getBackendName(self):
        return "nccl"

    def getGroupName(self):
        return self.group_name

    def _set_group_name(self, name):
        self._group_name = name

    group_name = property(lambda self: self._group_name)


def install():
    dist.Backend.register_backend(_BACKEND, Group, devices=["cuda"])
    start = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        return start(_BACKEND if backend == "nccl" else backend, *args, **kwargs)

    dist.init_process_group = init_process_group
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's, which needs CUDA's timer
