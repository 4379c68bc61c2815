"""Where the weights of a model that only runs forward are kept, and when they are read."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.engines.distributed.capacity import room_for_a_copy
from moe_train.models.builder import allocate, own_tensors
from moe_train.models.components import blocks_of

logger = logging.getLogger(__name__)

_SHARE_OF_MEMORY = 0.6  # that the weights may take. The rest is for activations


class Fill(Protocol):
    def __call__(self, tensors: Mapping[str, Tensor], may_map: bool = False) -> None:
        """Give some of the model's tensors, by name, the source's values.

        With `may_map`, one that a file has just as it is becomes a view of that file.
        """


class Placement(ABC):
    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)

    @abstractmethod
    def place(self, model: PreTrainedModel, fill: Fill) -> None:
        """Give an empty model memory, and see that each tensor is filled before it is used."""


class OnDevice(Placement):
    """The whole model is on the device."""

    def place(self, model: PreTrainedModel, fill: Fill) -> None:
        allocate(model, self.device)
        fill(own_tensors(model))


class Mapped(Placement):
    """On a CPU, weights stay in their files where they can, so an idle expert takes no memory.

    The files must not be overwritten while the model is in use. On a GPU it is `OnDevice`.
    """

    def place(self, model: PreTrainedModel, fill: Fill) -> None:
        allocate(model, self.device, zeroed=False)
        fill(own_tensors(model), may_map=self.device.type == "cpu")


class Streamed(Placement):
    """Each block's weights are read as the block is called, and are freed when it returns."""

    def place(self, model: PreTrainedModel, fill: Fill) -> None:
        names = {tensor: name for name, tensor in own_tensors(model).items()}
        streamed: set[Tensor] = set()
        for block in blocks_of(model):
            weights: dict[str, Tensor] = {names[weight]: weight for weight in block.parameters()}
            shapes = {name: weight.shape for name, weight in weights.items()}
            block.register_forward_pre_hook(partial(_load, fill, weights, shapes))
            block.register_forward_hook(lambda block, *_: _release(*block.parameters()))
            streamed.update(weights.values())

        def release_if_streamed(weight: Tensor) -> None:
            if weight in streamed:
                _release(weight)

        allocate(model, self.device, shard=release_if_streamed)
        tensors = own_tensors(model).items()
        fill({name: tensor for name, tensor in tensors if tensor not in streamed})


class StreamedIfLarge(Placement):
    """`OnDevice` if the model leaves enough memory for its activations, and else `Streamed`."""

    def place(self, model: PreTrainedModel, fill: Fill) -> None:
        is_gpu = self.device.type == "cuda"
        room = torch.cuda.mem_get_info(self.device)[0] if is_gpu else room_for_a_copy()
        if sum(tensor.nbytes for tensor in own_tensors(model).values()) <= _SHARE_OF_MEMORY * room:
            OnDevice(self.device).place(model, fill)
        else:
            logger.info("the model is too large for memory, so it goes through a block at a time")
            Streamed(self.device).place(model, fill)


def _load(
    fill: Fill, weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], *_: object
) -> None:
    for name, weight in weights.items():
        weight.data = weight.new_empty(shapes[name])
    fill(weights)


def _release(*weights: Tensor) -> None:
    for weight in weights:
        weight.data = weight.new_empty(0)
