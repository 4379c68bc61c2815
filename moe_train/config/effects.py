"""Refuses a key that the user gave, and that the rest of the config would leave without effect."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from moe_train.config.objective import KEYS_OF_OBJECTIVES
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, flatten
from moe_train.errors import UserError
from moe_train.files import user_path


class _Need(NamedTuple):
    section: str
    names: str  # of its keys, separated by spaces. A subsection's name stands for all of its keys
    is_met: object
    switches: str  # the dotted keys that decide that, separated by spaces
    reason: str

    def covers(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{self.section}.{name}.") for name in self.names.split())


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
    values, defaults = _values(run.config), _values(Config())
    given = (*run.in_file, *run.overridden)
    asked = [key for key in given if values.get(key) not in (None, defaults.get(key))]
    verdicts: dict[str, str | None] = dict.fromkeys(asked)
    for need in _needs(run.config):
        is_switched = any(switch in run.overridden for switch in need.switches.split())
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
    yield from _run_needs(config)
    yield from _pretrained_needs(config)
    if not config.is_fine_tune or config.model.is_given("layers"):  # the model is known by now
        yield from _model_needs(config)
    for name, keys in KEYS_OF_OBJECTIVES.items():
        is_chosen = config.objective.name == name or not config.objective.is_built_in
        reason = f"without objective.name={name}"
        yield _Need("objective", " ".join(keys), is_chosen, "objective.name", reason)


def _optimizer_needs(config: Config) -> Iterator[_Need]:
    name, schedule = config.optim.name, config.optim.schedule
    by_name = {
        "betas eps": name != "sgd",
        "momentum": name == "sgd",
        "muon_momentum muon_cubic_rounds": name == "muon",
    }
    for names, is_met in by_name.items():
        yield _Need("optim", names, is_met, "optim.name", f"with optim.name={name}")
    by_schedule = {
        "decay_fraction": schedule == "wsd",
        "min_lr_ratio": schedule in ("cosine", "linear", "wsd", "WarmupCosineLR"),
    }
    for names, is_met in by_schedule.items():
        yield _Need("optim", names, is_met, "optim.schedule", f"with optim.schedule={schedule}")


def _data_needs(config: Config) -> Iterator[_Need]:
    data = config.data
    is_events = data.format == "events"
    yield _Need(
        "data",
        "vocab_size",
        data.tokenizer == "bpe" and not is_events,
        "data.tokenizer data.format model.pretrained",
        "unless a bpe vocabulary is trained",
    )
    yield _Need(
        "data",
        "val_fraction val_max_bytes",
        data.val is None,
        "data.val",
        "with data.val, which is used whole",
    )
    yield _Need("data", "events", is_events, "data.format", "without data.format=events")
    yield _Need(
        "data",
        "text_field token_dtype keep_special_tokens chat_template chat_template_kwargs "
        "drop_unrenderable truncate",
        not is_events,
        "data.format",
        "with data.format=events",
    )


def _run_needs(config: Config) -> Iterator[_Need]:
    evaluation, train = config.eval, config.train
    yield _Need(
        "size",
        "depth flops",
        not config.run.init_from,
        "run.init_from",
        "with run.init_from, whose model keeps its size",
    )
    yield _Need(
        "run",
        "init_from",
        not config.run.fork_from,
        "run.fork_from",
        "with run.fork_from, which gives the weights",
    )
    for section, names, switch, is_on in (
        ("train.lora", "alpha train_tokens", "train.lora.rank", train.lora.rank),
        ("eval", "min_delta", "eval.patience", evaluation.patience),
        (
            "eval",
            "tasks_every tasks_limit tasks_chat tasks_fewshot",
            "eval.tasks",
            evaluation.tasks,
        ),
        ("eval", "patience", "eval.every", evaluation.every),
        ("log", "experiment share_text", "log.mlflow", config.log.mlflow),
        ("dynamics", "modules rows training_batch", "dynamics.enabled", config.dynamics.enabled),
        (
            "recovery",
            "non_finite_steps lookback",
            "recovery.max_rollbacks",
            config.recovery.max_rollbacks,
        ),
    ):
        yield _Need(section, names, is_on, switch, f"while {switch} is off")


def _pretrained_needs(config: Config) -> Iterator[_Need]:
    model = config.model
    if not model.pretrained or config.run.init_from:
        return
    is_folder = user_path(model.pretrained).exists()
    yield _Need("model", "revision", not is_folder, "model.pretrained", "on a model in a folder")
    yield _Need(
        "model",
        "init_std init_scale",
        model.moe.experts or model.connections.kind == "heads",
        "model.pretrained",
        "on a pretrained model that is not upcycled",
    )


def _model_needs(config: Config) -> Iterator[_Need]:
    model, moe = config.model, config.model.moe
    routers = {pool.router for pool in moe.pools()}
    is_custom = any(":" in router for router in routers)  # it may read any key
    dense = "in a dense model"
    yield _Need(
        "model.moe",
        "router expert normalize scale top_p max_k noise capacity_factor dense_layers layers",
        moe.experts or model.pretrained,
        "model.moe.experts",
        dense,
    )
    yield _Need(
        "balance",
        "importance entropy scope bias_rule bias_rate extra",
        moe.experts,
        "model.moe.experts",
        dense,
    )
    for names, kinds in {"top_p": ["top_p"], "max_k": ["relu", "expert_choice"]}.items():
        is_used = is_custom or routers.intersection(kinds)
        reason = f"without model.moe.router={' or '.join(kinds)}"
        yield _Need("model.moe", names, is_used, "model.moe.router", reason)
    yield _Need("model.moe", "noise_steps", moe.noise, "model.moe.noise", "without model.moe.noise")
    paths = "model.paths.enabled"
    yield _Need("balance", "paths", model.paths.enabled, paths, f"without {paths}=true")
    yield _Need(
        "model.paths",
        "budget warmup_steps force choices standard_cost rate noise noise_steps",
        model.paths.enabled,
        paths,
        f"without {paths}=true",
    )
    yield _Need(
        "model",
        "mlp_size",
        model.pretrained or len(moe.routed_blocks(model.layers)) < model.layers,
        "model.moe.experts model.moe.dense_layers model.moe.layers",
        "when every layer is an MoE layer, whose width is model.moe.expert_size",
    )
