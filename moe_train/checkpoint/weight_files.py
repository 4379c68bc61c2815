"""A transformers model's tensors, under the names that its files give them."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.checkpoint.model_files import ModelFiles, read_json
from moe_train.errors import UserError

WEIGHTS = "model.safetensors"


class Stored(NamedTuple):
    path: Path
    shape: list[int]
    dtype: str  # as safetensors names it


class WeightFiles:
    """No file is fetched or opened before `stored` is read."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files

    @cached_property
    def stored(self) -> dict[str, Stored]:
        index = self._files.find(f"{WEIGHTS}.index.json")
        listed = read_json(index).get("weight_map") if index else {"": WEIGHTS}
        if not isinstance(listed, dict) or not all(
            isinstance(n, str) and Path(n).name == n for n in listed.values()
        ):
            raise UserError(f"{index} must have a weight_map from tensors to files beside it")
        stored: dict[str, Stored] = {}
        for name in sorted(set(listed.values())):
            if (path := self._files.find(name)) is None:
                raise UserError(
                    f"model.pretrained: {self._files.name} has no {name}. Pickled weights, such as "
                    "pytorch_model.bin, are never opened: save them as safetensors"
                )
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        header = file.get_slice(key)
                        stored[key] = Stored(path, header.get_shape(), header.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is damaged ({error}); fetch it again") from error
        return stored

    def read(self, key: str) -> Tensor:
        with safe_open(self.stored[key].path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


def open_weights(files: ModelFiles, config: PreTrainedConfig) -> WeightFiles:
    if getattr(config, "quantization_config", None):
        raise UserError(f"model.pretrained: {files.name} is quantised; give a copy in bf16 or fp32")
    return WeightFiles(files)
