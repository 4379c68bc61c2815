"""Layers defaults, a preset, a DeepSpeed file, a YAML file and overrides into one config."""

import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.config.data import BUILTIN, BUILTIN_SOURCES, name_sources
from moe_train.config.earlier_runs import follow_parent, inherited_defaults
from moe_train.config.effects import Choices, refuse_ineffective
from moe_train.config.forks import parent_settings
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config, RunConfig
from moe_train.config.size import DROPPED_BY_SIZE, sized_settings, steps_for
from moe_train.config.stored import run_settings, stored_settings
from moe_train.config.training import ALTERNATIVES, BUDGET_KEYS, BY_DEVICE
from moe_train.config.tree import (
    Tree,
    check_size,
    flatten,
    merge,
    nest,
    parse_override,
    read_yaml,
    without,
)
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.trust import stored_folder_around

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
DEFAULT_PRESET = "tiny"


class _Layers(NamedTuple):
    """Settings from the lowest to the highest. A higher layer's value wins."""

    preset: Tree
    saved: Tree  # a config that a program wrote out, and so no list of the user's choices
    chosen: list[Tree]  # the user's file or mapping, and then each override

    def values(self) -> Tree:
        """Return the last value of each dotted key, leaving the preset out."""
        return {k: v for layer in [self.saved, *self.chosen] for k, v in flatten(layer).items()}


def load_config(source: ConfigSource = None, *overrides: str) -> Config:
    """Build a config from a preset's name, a YAML file, a run or a mapping, and overrides."""
    config = load_with_fixed(source, overrides, {})
    check_effects(config, source, overrides)
    return config


def check_effects(config: Config, source: ConfigSource, overrides: tuple[str, ...]) -> None:
    """Refuse any of the user's keys that the config which they led to would not use."""
    refuse_ineffective(choices_for(config, source, overrides))


def choices_for(config: Config, source: ConfigSource, overrides: tuple[str, ...]) -> Choices:
    in_file, *overridden = _read_layers(source, overrides).chosen
    return Choices(
        config, flatten(in_file), {key for layer in overridden for key in flatten(layer)}
    )


def load_with_fixed(
    source: ConfigSource, overrides: tuple[str, ...], fixed: Mapping[str, tuple[Any, str]]
) -> Config:
    """Build a config with values that a launcher or a DeepSpeed file has fixed.

    `fixed` maps a dotted key to its value and where that came from. Such a value replaces a
    default or a preset's, but must agree with one that the user gave. Unlike `load_config`, this
    accepts keys that have no effect.
    """
    layers = _read_layers(source, overrides)
    explicit = {key for key, value in layers.values().items() if value not in BY_DEVICE}
    if layers.values().get("optim.warmup_ratio") is not None:
        explicit.add("optim.warmup_steps")
    imposed = [nest(key, value) for key, (value, _) in fixed.items() if key not in explicit]
    try:
        config = _combine(layers, imposed)
    except UserError as error:
        key = str(error).partition(" ")[0]
        if key in fixed and key not in explicit:
            raise UserError(f"{fixed[key][1]}: {error}") from error
        raise

    values = flatten(config.model_dump(mode="json"))
    for key, (value, origin) in fixed.items():
        if key in explicit and values[key] != value:
            raise UserError(
                f"{key} is {values[key]}, but {origin} says {value}; make them agree, or drop one"
            )
    return config


def source_name(source: ConfigSource, config: Config) -> str:
    """What to call a run of this config, when the user has not said."""
    if isinstance(source, str | os.PathLike):
        return Path(source).stem
    if config.run.fork_from:
        return "fork"
    if config.model.pretrained:
        return Path(os.path.abspath(config.model.pretrained)).name or "run"  # noqa: PTH100
    if config.run.init_from:
        return "fine-tune"
    return DEFAULT_PRESET if source is None else "run"


def _read_layers(source: ConfigSource, overrides: tuple[str, ...]) -> _Layers:
    layers = _read_source(source)
    for override in overrides:
        key = override.partition("=")[0]
        if key in ("data.train", "data.val"):  # all the sources at once, in place of the others
            layers.chosen.append(nest(key, None))
        layers.chosen.append(parse_override(override))
    if source is not None:
        return layers
    values = layers.values()
    if parent := values.get("run.fork_from"):
        run_dir = values.get("run.dir")
        return layers._replace(preset=parent_settings(str(parent), run_dir and str(run_dir)))
    if values.get("model.pretrained") or values.get("run.init_from"):
        return layers
    return layers._replace(preset=read_yaml(PRESETS[DEFAULT_PRESET]))


def _read_source(source: ConfigSource) -> _Layers:
    if source is None:
        return _Layers({}, {}, [{}])
    if isinstance(source, Config):
        return _Layers({}, source.given(), [{}])
    if isinstance(source, str) and source in PRESETS:
        return _Layers(read_yaml(PRESETS[source]), {}, [{}])
    if isinstance(source, Mapping):
        check_size(source, "the config")
        settings = merge({}, source)
    else:
        settings = _read_file(Path(source))
    return _Layers({}, settings, [{}]) if _is_saved(settings) else _Layers({}, {}, [settings])


def _read_file(path: Path) -> Tree:
    if not path.exists():
        raise UserError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)})")
    folder = RunFolder(path if path.is_dir() else path.parent)
    is_run = folder.is_run() or any(folder.checkpoints.glob("step-*/manifest.json"))
    if is_run and path in (folder.path, folder.config):
        return merge(run_settings(folder), nest("run.dir", folder.path))  # it may have been moved
    settings = read_yaml(path)
    is_stored = _is_saved(settings) or stored_folder_around(path)
    return stored_settings(settings) if is_stored else settings


def _is_saved(settings: Tree) -> bool:
    """Tell a run's config, or a copy of one, by its having the whole `run` section written out."""
    run = settings.get("run")
    return isinstance(run, dict) and run.keys() >= RunConfig.model_fields.keys() - {"fork_from"}


def _combine(layers: _Layers, imposed: list[Tree]) -> Config:
    chosen = _with_one_budget(layers.chosen)
    inherited = inherited_defaults(layers.values())
    size = _chosen_size(layers)
    if size is None:
        below = [_recipe(layers.preset.get("size")), inherited, layers.preset, layers.saved]
    else:
        preset = _without_demonstration_data(layers.preset)
        dropped = DROPPED_BY_SIZE if size else ()
        below = [without(preset, dropped), without(layers.saved, dropped), _recipe(size), inherited]
    config = validate(reduce(_overlay, [*below, *chosen, *imposed], {}))
    has_budget = any(_sets_any(layer, BUDGET_KEYS) for layer in [inherited, *chosen])
    if size and config.size.is_set and not has_budget:
        config.train.steps = steps_for(config.size, config.model, config.data, config.train)
    follow_parent(config, flatten(layers.preset) | layers.values())
    return config


def _without_demonstration_data(preset: Tree) -> Tree:
    """Drop the builtin corpus, which suits a preset only at its own size."""
    is_builtin = flatten(preset).get("data.train") == BUILTIN
    return without(preset, ("data.train",)) if is_builtin else preset


def _chosen_size(layers: _Layers) -> Any:
    """Return the `size` section if the user has set any of it. A preset's has no part in that."""
    sections = [{"size": layer["size"]} for layer in layers.chosen if "size" in layer]
    if not sections:
        return None
    size = reduce(merge, sections, {"size": layers.saved.get("size")})["size"]
    return size or {}


def _recipe(section: Any) -> Tree:
    """Return the settings that a `size` section stands for."""
    size = validate({"size": section}).size
    if not size.is_set:
        return {"size": None}
    fast = without(read_yaml(PRESETS["fast"]), ("data.train",))
    return merge(fast, sized_settings(size)) | {"size": size.model_dump()}


def _with_one_budget(layers: list[Tree]) -> list[Tree]:
    """Drop a budget in steps, tokens or epochs that a later one in FLOPs replaces."""
    places = (n for n, layer in enumerate(layers) if _sets_any(layer, ("size.flops",)))
    last = max(places, default=0)
    return [*(without(layer, BUDGET_KEYS) for layer in layers[:last]), *layers[last:]]


def _sets_any(layer: Tree, keys: tuple[str, ...]) -> bool:
    values = flatten(layer)
    return any(values.get(key) is not None for key in keys)


def _overlay(base: Tree, layer: Tree) -> Tree:
    """Merge, but let a layer's budget or warm-up replace the one below it, whatever its unit."""
    for keys in ALTERNATIVES:
        if _sets_any(layer, keys):
            base = without(base, keys)
    merged = merge(base, layer)
    data, data_below = layer.get("data"), base.get("data")
    for key in ("train", "val"):
        if isinstance(data, dict) and isinstance(data.get(key), dict):
            below = data_below.get(key) if isinstance(data_below, dict) else None
            merged["data"][key] = _overlay_sources(name_sources(below) or {}, data[key])
    return merged


def _overlay_sources(below: Tree, sources: Tree) -> Tree:
    """Edit or add sources by name. New names replace the builtin ones, and `null` removes one."""
    named = name_sources(sources)
    if below == BUILTIN_SOURCES and not named.keys() & below.keys():
        below = {}
    merged = {name: _as_mapping(source) for name, source in below.items()}
    for name, source in named.items():
        if source is None:
            merged.pop(name, None)
        else:
            merged[name] = merge(merged.get(name, {}), _as_mapping(source))
    return merged


def _as_mapping(source: Any) -> Tree:
    return source if isinstance(source, dict) else {"path": source}
