"""Layers defaults, a preset, a DeepSpeed file, a YAML file and overrides into one config."""

import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from moe_train.config.data import BUILTIN, BUILTIN_SOURCES, name_sources
from moe_train.config.forks import parent_settings
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.size import DROPPED_BY_SIZE, sized_settings
from moe_train.config.training import BUDGETS, BY_DEVICE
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

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
DEFAULT_PRESET = "tiny"


def load_config(source: ConfigSource = None, *overrides: str) -> Config:
    """Build a config from a preset's name, a YAML file, a run or a mapping, and overrides."""
    return load_with_fixed(source, overrides, {})


def load_with_fixed(
    source: ConfigSource, overrides: tuple[str, ...], fixed: Mapping[str, tuple[Any, str]]
) -> Config:
    """Like `load_config`, with values that a launcher or a DeepSpeed file has fixed.

    `fixed` maps a dotted key to its value and where that came from. Such a value replaces a
    default or a preset's, but must agree with one that the user gave.
    """
    preset, chosen = _read_source(source)
    layers = [chosen]
    for override in overrides:
        key = override.partition("=")[0]
        if key in ("data.train", "data.val"):  # all the sources at once, in place of the others
            layers.append(nest(key, None))
        layers.append(parse_override(override))
    explicit = {key for layer in layers for key, v in flatten(layer).items() if v not in BY_DEVICE}
    layers += [nest(key, value) for key, (value, _) in fixed.items() if key not in explicit]
    if source is None and any(flatten(layer).get("model.pretrained") for layer in layers):
        preset = {}
    given = {key: value for layer in layers for key, value in flatten(layer).items()}
    if source is None and (parent := given.get("run.fork_from")):
        preset = parent_settings(str(parent), given.get("run.dir") and str(given["run.dir"]))
    preset = reduce(_overlay, _with_size([preset, *layers]))
    try:
        config = validate(preset)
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
    return DEFAULT_PRESET if source is None else "run"


def _read_source(source: ConfigSource) -> tuple[Tree, Tree]:
    """The preset's settings, and the user's own."""
    if isinstance(source, Config):
        return {}, source.given()
    if isinstance(source, Mapping):
        check_size(source, "the config")
        return {}, merge({}, source)
    if source is None:
        source = DEFAULT_PRESET
    if isinstance(source, str) and source in PRESETS:
        return read_yaml(PRESETS[source]), {}
    if not Path(source).exists():
        raise UserError(f"{source} is neither a file nor a preset ({', '.join(PRESETS)})")
    path = Path(source)
    path = RunFolder(path).config if RunFolder(path).is_run() else path
    settings, folder = read_yaml(path), RunFolder(path.parent)
    if path == folder.config and folder.is_run():  # it may have been moved or copied
        settings = merge(settings, nest("run.dir", folder.path))
    return {}, settings


def _with_size(layers: list[Tree]) -> list[Tree]:
    """The preset, the file and the overrides, with what the last `size` among them stands for.

    That goes just below where `size` was given, so any key that is given with it wins.
    """
    sizes = [{"size": layer.get("size")} for layer in layers]
    overridden: Tree = reduce(merge, (size for size in sizes[2:] if size["size"] is not None), {})
    for place, given in (2, overridden), (1, sizes[1]), (0, sizes[0]):
        if given.get("size") and ((size := validate(given).size).depth or size.flops):
            recipe = merge(read_yaml(PRESETS["fast"]), sized_settings(size))
            below = (without(layer, DROPPED_BY_SIZE) for layer in layers[:place])
            return [*below, recipe | {"size": size.model_dump()}, *layers[place:]]
    return layers


def _overlay(base: Tree, layer: Tree) -> Tree:
    """Merge, but let a layer's budget replace the one below it, whatever its unit."""
    merged = merge(base, layer)
    train, data = layer.get("train"), layer.get("data")
    if isinstance(train, dict) and any(train.get(key) is not None for key in BUDGETS):
        merged["train"].update({key: train.get(key) for key in BUDGETS})
    for key in ("train", "val"):
        if isinstance(data, dict) and isinstance(data.get(key), dict):
            section = base["data"] if isinstance(base.get("data"), dict) else {}
            below = section.get(key, BUILTIN if key == "train" else None)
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
