"""The same memory, seen from the host and from the device."""

import torch

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def on_host(value):
    """Views, so that writing to them changes the device's tensors."""
    if isinstance(value, list | tuple):
        return list(map(on_host, value))
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    view, storage = torch.empty(0, dtype=value.dtype, device=CPU), value.untyped_storage()
    if not value.numel():
        return view.new_empty_strided(value.shape, value.stride())
    if not storage.nbytes():
        raise RuntimeError("CUDA error: an illegal memory access; the tensor's storage was freed")
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    return view.set_(shared, value.storage_offset(), value.shape, value.stride())


def on_device(value):
    """Copies, which count as no launch."""
    if isinstance(value, list | tuple):
        return type(value)(map(on_device, value))
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)
    on_host(copy).copy_(value)
    return copy
