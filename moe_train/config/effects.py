"""Refuses a key that the user gave, and that the rest of the config would leave without effect."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from moe_train.config.extensions import EXTENSIONS
from moe_train.config.objective import KEYS_OF_OBJECTIVES, KEYS_OF_SAMPLING
from moe_train.config.routing import MoEConfig
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, flatten
from moe_train.errors import UserError
from moe_train.files import user_path

# A key that turns a feature on, and the others of its section that only that feature reads.
_SWITCHED_ON_BY = {
    "train.lora.rank": ("alpha", "train_tokens"),
    "eval.every": ("patience",),
    "eval.patience": ("min_delta",),
    "eval.tasks": ("tasks_every", "tasks_limit", "tasks_chat", "tasks_fewshot"),
    "log.mlflow": ("share_text",),
    "dynamics.enabled": ("modules", "rows", "training_batch"),
    "recovery.max_rollbacks": ("non_finite_steps", "lookback"),
}


class _Need(NamedTuple):
    """What some keys need of the rest of the config."""

    keys: list[str]  # a section stands for all of its keys
    is_met: object
    switches: list[str]  # the keys that decide whether it is
    reason: str

    def covers(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{covered}.") for covered in self.keys)


class Choices(NamedTuple):
    """A config, and the dotted keys that the user gave for it."""

    config: Config
    in_file: Collection[str]
    overridden: Collection[str]


def refuse_ineffective(*runs: Choices) -> None:
    """Refuse a key that has no effect in any of these runs, such as the trials of a sweep."""
    verdicts = [_verdicts(run) for run in runs]
    for key in sorted({key for verdict in verdicts for key in verdict}):
        reasons = [verdict[key] for verdict in verdicts if key in verdict]
        if all(reasons):
            raise UserError(f"{key} has no effect {reasons[0]}; leave it out")


def _verdicts(run: Choices) -> dict[str, str | None]:
    """Return why each key has no effect, or None if it has one.

    A key at its default asks for nothing, and an override may switch off what a file has set up.
    """
    values = _values(run.config)
    defaults = _values(Config())
    given = (*run.in_file, *run.overridden)
    asked = [key for key in given if values.get(key) not in (None, defaults.get(key))]
    verdicts: dict[str, str | None] = dict.fromkeys(asked)
    for need in _needs(run.config):
        is_switched = any(switch in run.overridden for switch in need.switches)
        for key in filter(need.covers, asked):
            if not need.is_met and (key in run.overridden or not is_switched):
                verdicts[key] = need.reason
    return verdicts


def _values(config: Config) -> Tree:
    values = flatten(config.model_dump(mode="json"))
    has_alpha = config.train.lora.is_given("alpha")  # which is saved only with a rank
    return values | {"train.lora.alpha": config.train.lora.alpha if has_alpha else None}


def _needs(config: Config) -> Iterator[_Need]:
    yield from _optimizer_needs(config)
    yield from _data_needs(config)
    yield from _extension_needs(config)
    yield from _run_needs(config)
    yield from _pretrained_needs(config)
    yield from _architecture_needs(config)
    is_inherited = config.is_fine_tune or config.model.architecture
    if not is_inherited or config.model.is_given("layers"):  # the model is known by now
        yield from _model_needs(config)
    yield from _objective_needs(config)


def _objective_needs(config: Config) -> Iterator[_Need]:
    objective = config.objective
    is_own = not objective.is_built_in  # which may read any key
    for name, keys in KEYS_OF_OBJECTIVES.items():
        yield _Need(
            keys=_within("objective", *keys),
            is_met=objective.name == name or is_own,
            switches=["objective.name"],
            reason=f"without objective.name={name}",
        )
    yield _Need(
        keys=["objective.temperature"],
        is_met=objective.name in ("distill", "grpo") or is_own,
        switches=["objective.name"],
        reason="without objective.name=distill or grpo",
    )
    yield _Need(
        keys=_within("objective", *KEYS_OF_SAMPLING),
        is_met=objective.samples_batches or is_own,
        switches=["objective.name", "objective.on_policy"],
        reason="without objective.name=grpo or objective.on_policy",
    )
    yield _Need(
        keys=["objective.clip", "objective.clip_high"],
        is_met=objective.updates > 1 or is_own,
        switches=["objective.updates"],
        reason="with one update on a batch, in which every ratio is 1",
    )
    yield _Need(
        keys=["eval.reward_limit", "eval.reward_max_new_tokens"],
        is_met=config.eval.reward or objective.samples_batches,
        switches=["eval.reward"],
        reason="while eval.reward is off",
    )


def _optimizer_needs(config: Config) -> Iterator[_Need]:
    name = config.optim.name
    schedule = config.optim.schedule
    by_name = {
        ("betas", "eps"): name != "sgd",
        ("matrices",): name not in ("adamw", "sgd"),
        ("momentum",): name == "sgd",
        ("muon_momentum", "muon_cubic_rounds"): name == "muon",
    }
    for keys, is_met in by_name.items():
        yield _Need(_within("optim", *keys), is_met, ["optim.name"], f"with optim.name={name}")
    by_schedule = {
        "optim.decay_fraction": schedule == "wsd",
        "optim.min_lr_ratio": schedule in ("cosine", "linear", "wsd", "WarmupCosineLR"),
    }
    for key, is_met in by_schedule.items():
        yield _Need([key], is_met, ["optim.schedule"], f"with optim.schedule={schedule}")


def _data_needs(config: Config) -> Iterator[_Need]:
    data = config.data
    yield _Need(
        keys=["data.vocab_size"],
        is_met=data.tokenizer == "bpe",
        switches=["data.tokenizer", "model.pretrained"],
        reason="unless a bpe vocabulary is trained",
    )
    yield _Need(
        keys=["data.val_fraction", "data.val_max_bytes"],
        is_met=data.val is None,
        switches=["data.val"],
        reason="with data.val, which is used whole",
    )


def _extension_needs(config: Config) -> Iterator[_Need]:
    for extension in EXTENSIONS:
        is_used = extension is config.extension
        switches = [extension.key]
        if extension.section:
            yield _Need([extension.section], is_used, switches, f"without {extension.setting}")
        yield _Need(list(extension.idle_keys), not is_used, switches, f"with {extension.setting}")


def _run_needs(config: Config) -> Iterator[_Need]:
    yield _Need(
        keys=["size"],
        is_met=not config.run.init_from,
        switches=["run.init_from"],
        reason="with run.init_from, whose model keeps its size",
    )
    yield _Need(
        keys=["run.init_from"],
        is_met=not config.run.fork_from,
        switches=["run.fork_from"],
        reason="with run.fork_from, which gives the weights",
    )
    yield _Need(
        keys=["log.experiment"],
        is_met=config.log.mlflow or config.log.wandb,
        switches=["log.mlflow", "log.wandb"],
        reason="while log.mlflow and log.wandb are off",
    )
    values = flatten(config.model_dump())
    for switch, names in _SWITCHED_ON_BY.items():
        section = switch.rpartition(".")[0]
        yield _Need(_within(section, *names), values[switch], [switch], f"while {switch} is off")


def _pretrained_needs(config: Config) -> Iterator[_Need]:
    model = config.model
    if not model.pretrained or config.run.init_from:
        return
    yield _Need(
        keys=["model.revision"],
        is_met=not user_path(model.pretrained).exists(),
        switches=["model.pretrained"],
        reason="on a model in a folder",
    )
    yield _Need(
        keys=["model.init_std", "model.init_scale"],
        is_met=model.moe.experts or config.extension or model.mtp,
        switches=["model.pretrained"],
        reason="on a pretrained model that is not upcycled",
    )


def _architecture_needs(config: Config) -> Iterator[_Need]:
    sizes = "experts", "top_k", "expert_size", "router", "layers"
    of_our_layers = [key for key in MoEConfig.model_fields if key not in sizes]
    yield _Need(
        keys=[*_within("model.moe", *of_our_layers), "model.paths", "model.connections"],
        is_met=not config.model.architecture,
        switches=[],
        reason="with model.architecture, whose layers take their settings from model.overrides",
    )


def _model_needs(config: Config) -> Iterator[_Need]:
    model = config.model
    moe = config.model.moe
    of_routers = _within("model.moe", "router", "normalize", "scale", "noise", "capacity_factor")
    of_layers = _within("model.moe", "expert", "dense_layers", "layers")
    of_balance = _within(
        "balance", "importance", "entropy", "scope", "bias_rule", "bias_rate", "extra"
    )
    for keys, is_met in (
        ([*of_routers, *of_layers], moe.experts or model.outside_origin),
        (of_balance, moe.experts),
    ):
        yield _Need(keys, is_met, ["model.moe.experts"], "in a dense model")
    routers = {pool.router for pool in moe.pools()}
    is_custom = any(":" in router for router in routers)  # it may read any key
    for name, kinds in {"top_p": ["top_p"], "max_k": ["relu", "expert_choice"]}.items():
        yield _Need(
            keys=[f"model.moe.{name}"],
            is_met=is_custom or routers.intersection(kinds),
            switches=["model.moe.router"],
            reason=f"without model.moe.router={' or '.join(kinds)}",
        )
    yield _Need(["objective.mtp_weight"], model.mtp, ["model.mtp"], "without model.mtp")
    yield _Need(
        ["model.moe.noise_steps"], moe.noise, ["model.moe.noise"], "without model.moe.noise"
    )
    yield _Need(
        keys=["model.paths", "balance.paths"],
        is_met=model.paths.enabled,
        switches=["model.paths.enabled"],
        reason="without model.paths.enabled=true",
    )
    yield _Need(
        keys=["model.mlp_size"],
        is_met=model.outside_origin or len(moe.routed_blocks(model.layers)) < model.layers,
        switches=_within("model.moe", "experts", "dense_layers", "layers"),
        reason="when every layer is an MoE layer, whose width is model.moe.expert_size",
    )


def _within(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]
