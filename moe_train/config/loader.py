"""Layers defaults, a preset, a DeepSpeed file, a YAML file and overrides into one config."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from moe_train.arguments import type_checked
from moe_train.config.data import BUILTIN, BUILTIN_SOURCES, name_sources
from moe_train.config.effects import Choices, refuse_ineffective
from moe_train.config.imposed import NOTHING_IMPOSED, FixedSettings, Imposed
from moe_train.config.inheritance import TUNED_KEYS, adapt_data_to_parent, inherited_defaults
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.size import DROPPED_BY_SIZE, sized_settings, steps_for
from moe_train.config.start import Start, decide_start
from moe_train.config.stored import StoredConfig, newest_config, run_settings, stored_settings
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
_RUN_KEYS_OF_EVERY_RELEASE = {"name", "dir", "seed", "resume", "init_from", "timeout"}
_FITTED_BY_AN_ARCHITECTURE = "model.head_size", "model.mlp_size", "model.moe.layers"


@type_checked
def load_config(source: ConfigSource = None, *overrides: str) -> Config:
    """Build a config from a preset's name, a YAML file, a run or a mapping, and overrides."""
    layers = read_layers(source, overrides)
    config = layers.config()
    refuse_ineffective(layers.choices(config))
    return config


def read_layers(source: ConfigSource, overrides: Sequence[str]) -> "Layers":
    """Read a config's source and its overrides, without validating their values yet."""
    return Layers(None if source is None else _read_source(source), tuple(overrides))


@dataclass(frozen=True)
class _Base:
    """The settings below the overrides. A config's source fills one of the three trees."""

    name: str | None = None  # of the preset or file
    preset: Tree = field(default_factory=dict)
    saved: Tree = field(default_factory=dict)  # by a program, so no list of the user's choices
    written: Tree = field(default_factory=dict)  # the user's own file or mapping


class Layers:
    """All that a user has said about a run, read once. A higher layer's value wins.

    From the lowest to the highest: the schema's defaults, those of the checkpoint that the run
    starts from, a preset, a saved config, the user's file, each override, and what a launcher or
    a model has fixed. A `size` that the user gives stands for many settings. Those go above the
    preset and the saved config, and the checkpoint's defaults go above them.
    """

    def __init__(self, base: _Base | None, overrides: tuple[str, ...]) -> None:
        self._named_base = base
        self._overrides = overrides
        base = base or _Base()
        self._saved = base.saved
        self._chosen = [base.written, *_override_layers(overrides)]
        self._given = flatten(reduce(merge, self._chosen, self._saved))
        self._size = _chosen_size(self._saved, self._chosen)
        self.start = decide_start(self._given)
        self._stored = _stored_config(self.start)
        self._preset = base.preset if self._named_base else self._implied_preset()

    def with_overrides(self, *overrides: str) -> "Layers":
        """Return these layers with further overrides on top."""
        return Layers(self._named_base, (*self._overrides, *overrides))

    def config(self, imposed: Imposed = NOTHING_IMPOSED) -> Config:
        """Return a new config, with the values that a launcher, a file or a model imposes."""
        explicit = self._explicit_keys()
        fixed = imposed.fixed
        values = imposed.values()
        on_top = [nest(key, values[key]) for key in values if key not in explicit]
        try:
            config = self._combine(on_top)
        except UserError as error:
            key = str(error).partition(" ")[0]
            if key in fixed and key not in explicit:
                _, origin = fixed[key]
                raise UserError(f"{origin}: {error}") from error
            raise
        _check_agreement(config, {key: fixed[key] for key in fixed if key in explicit})
        return config

    def choices(self, config: Config) -> Choices:
        """Return the keys that the user chose, for a check of their effect on that config."""
        written, *overrides = self._chosen
        overridden = {key for override in overrides for key in flatten(override)}
        return Choices(config, flatten(written), overridden)

    def default_name(self, config: Config) -> str:
        """Return what a run of that config is called when the user has not said."""
        if self._named_base and self._named_base.name:
            return self._named_base.name
        if config.run.fork_from:
            return "fork"
        if origin := config.model.outside_origin:
            name = Path(os.path.abspath(origin)).name  # noqa: PTH100
            return name.removesuffix(".json") or "run"
        if config.run.init_from:
            return "fine-tune"
        return "run" if self._named_base else DEFAULT_PRESET

    @cached_property
    def _sized(self) -> Tree:
        """The settings that the user's `size` stands for, or else the preset's."""
        return _size_settings(self._preset.get("size") if self._size is None else self._size)

    def _explicit_keys(self) -> set[str]:
        """Return the keys that the user stands by. Of a saved config, some only followed others."""
        outdated = ["size.token_flops"]
        if self._size:
            outdated += [*DROPPED_BY_SIZE, *flatten(self._sized)]
        if self.start.kind == "new" and self._given.get("model.architecture"):
            outdated += _FITTED_BY_AN_ARCHITECTURE
        given = flatten(reduce(merge, self._chosen, without(self._saved, tuple(outdated))))
        explicit = {key for key, value in given.items() if value not in BY_DEVICE}
        if given.get("optim.warmup_ratio") is not None:
            explicit.add("optim.warmup_steps")
        return explicit

    def _implied_preset(self) -> Tree:
        """Return the settings that stand in for a preset where the user has named no source."""
        given = self._given
        if self.start.kind == "fork":
            assert self._stored
            parent = self._stored.config.model_dump(mode="json")
            return without(parent, ("run.dir", "run.name", "run.resume"))
        if self.start.kind == "resume" and given.get("run.fork_from"):
            return run_settings(RunFolder(self.start.path))  # its parent may have changed or gone
        if given.get("model.pretrained") or given.get("run.init_from"):
            return {}
        return read_yaml(PRESETS[DEFAULT_PRESET])

    def _combine(self, imposed: list[Tree]) -> Config:
        chosen = _with_one_budget(self._chosen)
        stored = self._stored
        inherited = inherited_defaults(self.start, stored, self._given) if stored else {}
        sized = self._applicable(self._sized)
        if self._size is None:
            below = [sized, inherited, self._applicable(self._preset), self._saved]
        else:
            dropped = DROPPED_BY_SIZE if self._size else ()
            preset = without(_without_demonstration_data(self._preset), dropped)
            below = [self._applicable(preset), without(self._saved, dropped), sized, inherited]
        config = validate(reduce(_overlay, [*below, *chosen, *imposed], {}))

        has_budget = any(_sets_any(layer, BUDGET_KEYS) for layer in [inherited, *chosen])
        if self._size and config.size.is_set and not has_budget:
            config.train.steps = steps_for(config.size, config.model, config.data, config.train)
        if stored and self.start.kind == "init":
            adapt_data_to_parent(config, stored.config, flatten(self._preset) | self._given)
        return config

    def _applicable(self, preset: Tree) -> Tree:
        """Return a preset or a recipe, without the settings that were tuned for another run."""
        if self._stored and self.start.continues:
            return without(preset, TUNED_KEYS)
        name = flatten(preset).get("optim.name")
        has_other_optimizer = name and self._given.get("optim.name", name) != name
        return without(preset, ("optim.betas",)) if has_other_optimizer else preset


def _read_source(source: Config | Mapping[str, Any] | str | os.PathLike[str]) -> _Base:
    if isinstance(source, Config):
        return _Base(saved=source.given())
    if isinstance(source, str) and source in PRESETS:
        return _Base(source, preset=read_yaml(PRESETS[source]))
    if isinstance(source, Mapping):
        check_size(source, "the config")
        name = None
        settings = merge({}, source)
    else:
        name = Path(source).stem
        settings = _read_file(Path(source))
    return _Base(name, saved=settings) if _is_saved(settings) else _Base(name, written=settings)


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
    return isinstance(run, dict) and run.keys() >= _RUN_KEYS_OF_EVERY_RELEASE


def _override_layers(overrides: tuple[str, ...]) -> list[Tree]:
    layers = []
    for override in overrides:
        key = override.partition("=")[0]
        if key in ("data.train", "data.val"):  # all the sources at once, in place of the others
            layers.append(nest(key, None))
        layers.append(parse_override(override))
    return layers


def _stored_config(start: Start) -> StoredConfig | None:
    """Return the config of the checkpoint that a run starts from, if it can be read."""
    if start.kind == "new":
        return None
    try:
        return newest_config(start.path)
    except UserError as error:
        if start.kind == "fork":
            rule = "run.fork_from must be a run folder that has a checkpoint, or a checkpoint"
            raise UserError(f"{rule}: {error}") from error
        return None  # the config is whole without it, and opening the checkpoint names the fault


def _check_agreement(config: Config, fixed: FixedSettings) -> None:
    values = flatten(config.model_dump(mode="json"))
    for key, (value, origin) in fixed.items():
        if values[key] != value:
            raise UserError(
                f"{key} is {values[key]}, but {origin} says {value}; make them agree, or drop one"
            )


def _without_demonstration_data(preset: Tree) -> Tree:
    """Drop the builtin corpus, which suits a preset only at its own size."""
    is_builtin = flatten(preset).get("data.train") == BUILTIN
    return without(preset, ("data.train",)) if is_builtin else preset


def _chosen_size(saved: Tree, chosen: list[Tree]) -> Any:
    """Return the `size` section if the user has set any of it. A preset's has no part in that."""
    sections = [{"size": layer["size"]} for layer in chosen if "size" in layer]
    if not sections:
        return None
    earlier = without(saved, ("size.token_flops",)).get("size")
    size = reduce(merge, sections, {"size": earlier})["size"]
    return size or {}


def _size_settings(section: Any) -> Tree:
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
    data = layer.get("data")
    data_below = base.get("data")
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
