"""A DeepSpeed JSON file: the settings it fixes, and its `"auto"` values filled from the config."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.config.batching import Batching
from moe_train.config.deepspeed_keys import check_settings
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, check_size, flatten, merge, nest, read_settings, too_deep
from moe_train.errors import UserError

DeepSpeedSource = Mapping[str, Any] | str | os.PathLike[str]

BUNDLED = {
    path.stem: path for path in sorted(Path(__file__).with_name("ds_configs").glob("*.json"))
}

_CONFIG_KEYS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "train.clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "optimizer.params.momentum": "optim.momentum",
}
# DeepSpeed's "Adam" decouples its weight decay, as AdamW does.
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}


class DeepSpeedFile(NamedTuple):
    name: str
    settings: Tree

    @property
    def stage(self) -> int:
        return int(self.get("zero_optimization.stage") or 0)

    @property
    def offloads(self) -> bool:
        return self.get("zero_optimization.offload_optimizer.device") not in (None, "none")

    def get(self, key: str) -> Any:
        """A dotted key's value, or None if it is absent or `"auto"`."""
        return self._given().get(key)

    def fixed_settings(self, ranks: int) -> dict[str, tuple[Any, str]]:
        """The config keys that this file gives a value, each with the value and its origin."""
        given = self._given()
        fixed = {
            key: (given[theirs], self._origin(theirs))
            for theirs, key in _CONFIG_KEYS.items()
            if theirs in given
        }
        if "optimizer.type" in given:
            name = _OPTIMIZERS[given["optimizer.type"].lower()]
            fixed["optim.name"] = name, self._origin("optimizer.type")
        for precision in ("bf16", "fp16"):
            if given.get(f"{precision}.enabled"):
                fixed["train.precision"] = precision, self._origin(f"{precision}.enabled")
        # Off, bf16 leaves fp32. Off alone, fp16 says nothing about bf16.
        if given.get("bf16.enabled") is False and not given.get("fp16.enabled"):
            fixed["train.precision"] = "fp32", self._origin("bf16.enabled")
        parts = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        if "train_batch_size" not in given and all(key in given for key in parts):
            rows = given[parts[0]] * given[parts[1]] * ranks
            fixed["train.batch_size"] = rows, self._origin(f"ranks x {' x '.join(parts)}")
        return fixed

    def settle_accumulation(self, config: Config, ranks: int) -> None:
        """Let a fixed `gradient_accumulation_steps` decide the micro-batch size."""
        key = "gradient_accumulation_steps"
        if (steps := self.get(key)) is None:
            return
        rows, micro = config.train.batch_size, config.train.micro_batch_size
        if rows % (steps * ranks) or micro not in ("auto", rows // (steps * ranks)):
            raise UserError(
                f"{self._origin(key)} is {steps}, which on {ranks} rank(s) does not fit "
                f'train.batch_size {rows} and train.micro_batch_size {micro}; make it "auto"'
            )
        config.train.micro_batch_size = rows // (steps * ranks)

    def resolve(self, config: Config, batching: Batching, on_gpu: bool) -> Tree:
        """The JSON that DeepSpeed gets. `train.precision` must not be `auto` any more."""
        precision = config.train.precision
        if self.get(key := f"{precision}.enabled") is False:
            raise UserError(
                f'train.precision is {precision}, but {self._origin(key)} is false; make it "auto"'
            )
        # A warm-up needs fp32 weights, and DeepSpeed has no fp16 on a CPU: autocast does both.
        native = not config.train.fp32_warmup_steps and (on_gpu or precision != "fp16")
        ours = {
            "train_batch_size": config.train.batch_size,
            "train_micro_batch_size_per_gpu": batching.micro_batch_size,
            "gradient_accumulation_steps": batching.accumulation,
            "gradient_clipping": config.train.clip,
            "bf16": {"enabled": native and precision == "bf16"},
            "fp16": {"enabled": native and precision == "fp16"},
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
        }
        resolved = merge(self.settings, ours)
        resolved.pop("optimizer", None)  # named here, it would be compiled; we bring our own
        automatic = _automatic_values(config, on_gpu)
        for key, value in flatten(resolved).items():
            if value == "auto":
                if key not in automatic:
                    raise UserError(f'{self._origin(key)} cannot be "auto"; give it a value')
                resolved = merge(resolved, nest(key, automatic[key]))
        return resolved

    def _given(self) -> Tree:
        return {key: value for key, value in flatten(self.settings).items() if value != "auto"}

    def _origin(self, key: str) -> str:
        return f"{key} in {self.name}"


def read_deepspeed(source: DeepSpeedSource, name: str = "the DeepSpeed settings") -> DeepSpeedFile:
    """Take a bundled file's name, a path, or the settings themselves."""
    if isinstance(source, Mapping):
        file = DeepSpeedFile(name, merge({}, source))
    elif source == "zero0":
        file = DeepSpeedFile("zero0", {"zero_optimization": {"stage": 0}})
    else:
        file = DeepSpeedFile(os.fspath(source), _read_json(source))
    check_settings(file.settings, file.name)
    _check_optimizer(file)
    return file


def _read_json(source: str | os.PathLike[str]) -> Tree:
    path = BUNDLED.get(os.fspath(source), Path(source))
    if not path.exists():
        raise UserError(
            f"cannot read the DeepSpeed file {path}; give a JSON file or one of "
            f"{', '.join(BUNDLED)}"
        )
    content = read_settings(path)
    try:
        check_size(settings := json.loads(content), path)
    except RecursionError as error:
        raise too_deep(path) from error
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: invalid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not Unicode text; save it as UTF-8") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object")
    return settings


def _check_optimizer(file: DeepSpeedFile) -> None:
    for key, value in flatten(file.settings.get("optimizer", {}), "optimizer.").items():
        if key == "optimizer.type" and str(value).lower() not in _OPTIMIZERS:
            raise UserError(f"optimizer.type in {file.name} is {value}; use AdamW or SGD")
        if key != "optimizer.type" and key not in _CONFIG_KEYS:
            raise UserError(f"{key} in {file.name} has no counterpart in optim; remove it")


def _automatic_values(config: Config, on_gpu: bool) -> Tree:
    hidden, moe = config.model.hidden_size, config.model.moe
    # A bucket holds a layer's largest tensor, so that stacked experts need no path of their own.
    bucket = 2 * hidden * max(moe.experts * moe.expert_size, config.model.mlp_size, hidden)
    zero = {
        "overlap_comm": on_gpu,
        "offload_optimizer.pin_memory": on_gpu,
        "offload_param.pin_memory": on_gpu,
        "reduce_bucket_size": bucket,
        "stage3_max_reuse_distance": bucket,  # the default keeps half a billion weights gathered
        "stage3_prefetch_bucket_size": bucket,
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return {f"zero_optimization.{key}": value for key, value in zero.items()}
