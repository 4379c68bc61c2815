"""A DeepSpeed JSON file: the settings it fixes, and its `"auto"` values filled from the config."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.config.batching import Batching
from moe_train.config.deepspeed_keys import screen_settings
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, check_size, flatten, merge, nest, read_settings, too_deep
from moe_train.errors import UserError

DeepSpeedSource = Mapping[str, Any] | str | os.PathLike[str]

BUNDLED = {
    path.stem: path for path in sorted(Path(__file__).with_name("ds_configs").glob("*.json"))
}

_UNNAMED = "the DeepSpeed settings"
_SUM_DTYPE = "data_types.grad_accum_dtype"
_FACTORS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_CONFIG_KEYS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "train.clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "optimizer.params.momentum": "optim.momentum",
    "scheduler.type": "optim.schedule",
    "scheduler.params.warmup_num_steps": "optim.warmup_steps",
    "scheduler.params.warmup_type": "optim.warmup_type",
    "scheduler.params.warmup_min_lr": "optim.warmup_min_lr",
    "scheduler.params.warmup_min_ratio": "optim.warmup_min_ratio",
    "scheduler.params.warmup_max_lr": "optim.lr",  # after the optimizer's, which it replaces
    "scheduler.params.total_num_steps": "optim.total_steps",
    "scheduler.params.cos_min_ratio": "optim.min_lr_ratio",
}
# What DeepSpeed takes for a parameter that is left out, where the config would take something else.
_SCHEDULER_DEFAULTS: dict[str, dict[str, float]] = {
    "WarmupLR": {"warmup_num_steps": 1000},
    "WarmupDecayLR": {"warmup_num_steps": 1000, "warmup_max_lr": 1e-3},
    "WarmupCosineLR": {"warmup_num_steps": 1000, "cos_min_ratio": 1e-4},
}
# The config has taken these over. Named to DeepSpeed, an optimizer would even be compiled.
_OUR_SECTIONS = ("optimizer", "scheduler", "compile")


class DeepSpeedFile(NamedTuple):
    name: str
    settings: Tree
    dropped: Sequence[str] = ()

    @property
    def stage(self) -> int:
        return int(self.get("zero_optimization.stage") or 0)

    @property
    def offloads(self) -> bool:
        return self.get("zero_optimization.offload_optimizer.device") not in (None, "none")

    @property
    def fixes_both_factors(self) -> bool:
        return all(self.get(key) is not None for key in _FACTORS)

    @property
    def fixes_micro_batch(self) -> bool:
        return any(self.get(key) is not None for key in _FACTORS)

    def get(self, key: str) -> Any:
        """Return a dotted key's value, or None if it is absent or `"auto"`."""
        return self._given().get(key)

    def fixed_settings(self, ranks: int, parts: int = 1) -> dict[str, tuple[Any, str]]:
        """Return the config keys that this file fixes, each with its value and origin.

        DeepSpeed counts a sequence once for each of its `parts`, and we count it once.
        """
        given = self._given()
        fixed = {
            key: (given[theirs], self._origin(theirs))
            for theirs, key in _CONFIG_KEYS.items()
            if theirs in given
        }
        for name, value in _SCHEDULER_DEFAULTS.get(self.get("scheduler.type"), {}).items():
            if (key := f"scheduler.params.{name}") not in flatten(self.settings):
                fixed[_CONFIG_KEYS[key]] = value, f"DeepSpeed's default for {self._origin(key)}"
        if "optimizer.type" in given:
            fixed["optim.name"] = (name := self._optimizer()), self._origin("optimizer.type")
            for key in ("betas", "eps") if name == "torch.optim:Adam" else ():
                if f"optim.{key}" in fixed:
                    fixed[f"optim.args.{key}"] = fixed.pop(f"optim.{key}")
        if self._compiles():
            fixed["train.compile"] = True, self._origin("compile")
        for precision in ("bf16", "fp16"):
            if given.get(f"{precision}.enabled"):
                fixed["train.precision"] = precision, self._origin(f"{precision}.enabled")
        # Off, bf16 leaves fp32. Off alone, fp16 says nothing about bf16.
        if given.get("bf16.enabled") is False and not given.get("fp16.enabled"):
            fixed["train.precision"] = "fp32", self._origin("bf16.enabled")
        if self.fixes_both_factors:
            rows = math.prod(given[key] for key in _FACTORS) * ranks
            if "train_batch_size" not in given or (parts > 1 and given["train_batch_size"] == rows):
                origin = self._origin(f"ranks x {' x '.join(_FACTORS)}")
                fixed["train.batch_size"] = rows // parts, origin
        return fixed

    def notes(self) -> list[str]:
        notes = []
        if self.dropped:
            keys = self._origin(", ".join(self.dropped))
            notes.append(f"ignoring {keys}: only speed, memory and logging differ")
        scaling = [k for k in self._given() if k.startswith("fp16.") and k != "fp16.enabled"]
        if scaling and not self.stage:
            keys = self._origin(", ".join(scaling))
            notes.append(f"ignoring {keys}: at ZeRO stage 0, moe-train scales the loss itself")
        rate = self.get("optimizer.params.lr")
        peak, origin = self.fixed_settings(ranks=1).get("optim.lr", (None, ""))
        if rate not in (None, peak):
            notes.append(
                f"as in DeepSpeed, {origin} ({peak}) replaces optimizer.params.lr ({rate})"
            )
        return notes

    def settle_accumulation(self, config: Config, ranks: int) -> None:
        """Let a fixed `gradient_accumulation_steps` decide the micro-batch size."""
        key = "gradient_accumulation_steps"
        if (steps := self.get(key)) is None:
            return
        rows = config.step_sequences
        micro = config.train.micro_batch_size
        if rows % (steps * ranks) or micro not in ("auto", rows // (steps * ranks)):
            raise UserError(
                f"{self._origin(key)} is {steps}, which on {ranks} rank(s) does not fit "
                f"train.batch_size {config.train.batch_size} and train.micro_batch_size {micro}; "
                'make it "auto"'
            )
        config.train.micro_batch_size = rows // (steps * ranks)

    def resolve(self, config: Config, batching: Batching, on_gpu: bool) -> Tree:
        """Return the JSON that DeepSpeed gets. `train.precision` must no longer be `auto`."""
        precision = config.train.precision
        if self.get(key := f"{precision}.enabled") is False:
            raise UserError(
                f'train.precision is {precision}, but {self._origin(key)} is false; make it "auto"'
            )
        # Autocast serves where the weights must be fp32: for a warm-up, for fp16 on a CPU, and at
        # stage 0, where DeepSpeed would accumulate 16-bit weights' gradients in 16 bits.
        native = self.stage > 0 and not config.train.fp32_warmup_steps
        native &= precision == "bf16" or (precision == "fp16" and on_gpu)
        ours: Tree = {
            "train_batch_size": config.step_sequences * batching.parts,  # DeepSpeed counts parts
            "train_micro_batch_size_per_gpu": batching.micro_batch_size,
            "gradient_accumulation_steps": batching.accumulation,
            "gradient_clipping": config.train.clip,
            "bf16": {"enabled": native and precision == "bf16"},
            "fp16": {"enabled": native and precision == "fp16"},
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
        }
        given = self.get(_SUM_DTYPE)
        if (native and not given and batching.accumulation > 1) or (given and not native):
            ours |= nest(_SUM_DTYPE, "fp32")
        theirs = {key: value for key, value in self.settings.items() if key not in _OUR_SECTIONS}
        resolved: Tree = {}
        automatic = _automatic_values(config, on_gpu)
        for key, value in flatten(merge(theirs, ours)).items():
            if value != "auto" or key in automatic:  # any other "auto" is DeepSpeed's default
                resolved = merge(resolved, nest(key, automatic[key] if value == "auto" else value))
        return resolved

    def _optimizer(self) -> str:
        kind: str = self.get("optimizer.type").lower()
        if kind != "adam":
            return kind
        # DeepSpeed's "Adam" decouples its weight decay, as AdamW does, unless it is told not to.
        return "torch.optim:Adam" if self.get("optimizer.params.adam_w_mode") is False else "adamw"

    def _compiles(self) -> bool:
        """Say whether the file turns compilation on, by any of DeepSpeed's three switches."""
        enabled, disable, deep, backend = (
            self.get(f"compile.{key}") for key in ("enabled", "disable", "deepcompile", "backend")
        )
        if enabled is False or disable:
            return False
        return bool(enabled or deep or backend or disable is False)

    def _given(self) -> Tree:
        return {key: value for key, value in flatten(self.settings).items() if value != "auto"}

    def _origin(self, key: str) -> str:
        return f"{key} in {self.name}"


def read_deepspeed(source: DeepSpeedSource, name: str = _UNNAMED) -> DeepSpeedFile:
    """Read and check a bundled file's name, a path, or the settings themselves."""
    file = read_unscreened(source, name)
    kept, dropped, _ = screen_settings(file.settings, file.name)
    return DeepSpeedFile(file.name, kept, dropped)


def read_unscreened(source: DeepSpeedSource, name: str = _UNNAMED) -> DeepSpeedFile:
    if isinstance(source, Mapping):
        return DeepSpeedFile(name, merge({}, source))
    if source == "zero0":
        return DeepSpeedFile("zero0", {"zero_optimization": {"stage": 0}})
    return DeepSpeedFile(os.fspath(source), _read_json(source))


def _read_json(source: str | os.PathLike[str]) -> Tree:
    path = BUNDLED.get(os.fspath(source), Path(source))
    if not path.exists():
        raise UserError(
            f"cannot read the DeepSpeed file {path}; give a JSON file or one of "
            f"{', '.join(BUNDLED)}"
        )
    content = read_settings(path)
    try:
        settings = json.loads(content, object_pairs_hook=partial(_without_repeats, path))
        check_size(settings, path)
    except RecursionError as error:
        raise too_deep(path) from error
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: invalid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not Unicode text; save it as UTF-8") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object")
    return settings


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> Tree:
    section: Tree = {}
    for key, value in pairs:
        if key in section and section[key] != value and not key.startswith("_"):
            raise UserError(f"{path} gives {key} two different values; keep one")
        section[key] = value
    return section


def _automatic_values(config: Config, on_gpu: bool) -> Tree:
    hidden = config.model.hidden_size
    # A bucket holds a layer's largest tensor, so that stacked experts need no path of their own.
    dense = 2 * hidden * max(config.model.mlp_size, hidden)
    held = config.model.moe.experts // config.train.expert_parallel
    gathered = max(dense, 2 * hidden * held * config.model.moe.expert_size)
    reduced = max(dense, _largest_expert_gradient(config, held))
    zero = {
        "overlap_comm": on_gpu,
        "offload_optimizer.pin_memory": on_gpu,
        "offload_param.pin_memory": on_gpu,
        "reduce_bucket_size": reduced,
        "stage3_max_reuse_distance": gathered,  # the default keeps half a billion weights
        "stage3_prefetch_bucket_size": gathered,
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return {f"zero_optimization.{key}": value for key, value in zero.items()}


def _largest_expert_gradient(config: Config, held: int) -> int:
    """Return the most elements in one gradient of a rank's `held` experts of a layer."""
    train = config.train
    hidden = config.model.hidden_size
    gate_and_up = 2 * config.model.moe.expert_size
    if train.trains_in_full("experts"):
        return held * gate_and_up * hidden
    if train.lora.rank:
        rank = max([train.lora.rank, *(override.rank for override in train.lora.overrides)])
        return held * rank * max(gate_and_up, hidden)
    chosen = train.only_experts or train.selected_experts
    if chosen:
        count = max(map(len, chosen.values())) if isinstance(chosen, dict) else len(chosen)
    else:  # the most that a selection could take, or none if the experts are frozen
        count = math.ceil((train.select_experts or 0) * config.model.moe.experts)
    return count * gate_and_up * hidden
