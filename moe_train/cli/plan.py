"""Find a setting with which a config or a hub model fits, and show what it costs."""

import argparse
import json
from typing import TYPE_CHECKING, Any

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.cli.table import print_table
from moe_train.config.named_layouts import (
    LINK_SPEED,
    NETWORK_SPEED,
    SINGLE,
    engines_for,
    parse_layout,
)
from moe_train.errors import UserError
from moe_train.tools.plan.planner import DATA_PLACEHOLDER
from moe_train.tracking.notices import printable

if TYPE_CHECKING:
    from moe_train.tools.plan.costs import Costs, Fit
    from moe_train.training.search.layouts import Choice
    from moe_train.training.search.settings import Setting

_LAYOUTS_SHOWN = 8
_PARTS = "total", "weights", "gradients", "optimizer", "activations", "overhead", "offloaded"
_LEAST_SHARE_NAMED = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.epilog = "A hub id, or a folder with a config.json, may stand in place of the preset."
    parser.add_argument("--ranks", metavar="N", type=int, help="default: this machine's GPUs, or 1")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: this machine's")
    parser.add_argument(
        "--gpu-memory", metavar="GB", type=float, help="of each GPU; implies --device cuda"
    )
    parser.add_argument(
        "--host-memory",
        metavar="GB",
        type=float,
        help="of each node; default: this machine's, or with --gpu-memory enough",
    )
    parser.add_argument(
        "--ranks-per-node", metavar="N", type=int, default=argparse.SUPPRESS, help="default: 8"
    )
    for flag, speed, where in ("link", LINK_SPEED, "within"), ("network", NETWORK_SPEED, "out of"):
        about = f"of a rank, {where} its node; default: {speed:g}"
        parser.add_argument(f"--{flag}", metavar="GB/S", type=float, default=speed, help=about)
    parser.add_argument(
        "--deepspeed", metavar="FILE|NAME", help="keep this config if it fits, and print its JSON"
    )
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def run(settings: list[str], as_json: bool, **options: Any) -> None:
    config, overrides = split_settings(settings)
    ranks = options["ranks"]
    per_node = options.get("ranks_per_node")
    if ranks and per_node and ranks > per_node > 0 and ranks % per_node:
        raise UserError(f"--ranks {ranks} does not fill nodes of --ranks-per-node {per_node}")
    plan = moe_train.plan(config, *overrides, **options)
    if as_json:
        print(json.dumps(_as_json(plan)))
        return
    _print_setting(plan)
    _print_uses(plan)
    _print_alternatives(plan)
    _print_sizes(plan)
    if plan.methods:
        _print_methods(plan)
    if plan.ranks > 1:
        _print_memory(plan)
        _print_ranking(plan)
    if options["deepspeed"]:
        print(f"\nWhat DeepSpeed gets for {printable(plan.deepspeed_layout)}:\n")
        print(json.dumps(plan.deepspeed, indent=2))


def _as_json(value: Any) -> Any:
    """Return records as objects, each with any total that it has."""
    if hasattr(value, "_asdict"):
        total = {"total": value.total} if hasattr(value, "total") else {}
        return total | _as_json(value._asdict())
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


def _print_setting(plan: "Costs") -> None:
    setting = plan.setting
    if plan.command is None:
        closest = "The closest setting is" if setting.changes else "It is"
        print(f"Nothing fits {_hardware(plan)}. {closest} {_excess(plan)}.")
        print(printable(f"{setting.advice}."))
    else:
        print(f"{_headline(plan)}:\n")
        print(printable(f"  {plan.command}"))
    if setting.changes:
        print()
        print_table([[f"  {change}", change.effect] for change in setting.changes])
    if DATA_PLACEHOLDER in (plan.command or ""):
        print(f"\nPut your data in the place of {DATA_PLACEHOLDER}.")
    if "$NODE_RANK" in (plan.command or ""):
        print("\nRun it on each node, with its number and the first node's address.")


def _headline(plan: "Costs") -> str:
    setting = plan.setting
    if setting.verdict is None:
        return f"To train on {_hardware(plan)}"
    verdict = "It fits" if setting.verdict == "fits" else "It fits, but only just,"
    how = "with the changes below" if setting.changes else "as it is"
    return f"{verdict} on {_hardware(plan)} {how}"


def _hardware(plan: "Costs") -> str:
    size = f"{plan.device_memory / 1e9:,.3g} GB" if plan.device_memory else None
    if plan.device == "cpu":
        ranks = f"{plan.ranks} ranks of " if plan.ranks > 1 else ""
        return f"{ranks}a CPU with {size}" if size else f"{ranks}a CPU"
    gpus = "one GPU" if plan.ranks == 1 else f"{plan.ranks} GPUs"
    return f"{gpus} of {size}" if size else f"{gpus} (--gpu-memory says what fits)"


def _excess(plan: "Costs") -> str:
    memory = plan.setting.memory
    limits = {"the host": (memory.host, plan.host_memory)}
    if plan.device == "cuda":
        limits = {"a GPU": (memory.total, plan.device_memory), **limits}
    excesses = (
        f"{_gigabytes(needed - limit)} GB too large for {place}"
        for place, (needed, limit) in limits.items()
        if limit and needed > limit
    )
    return " and ".join(excesses)


def _print_uses(plan: "Costs") -> None:
    setting = plan.setting
    memory = setting.memory
    batch = f"{setting.micro_batch_size:,} x {plan.seq_len:,} tokens in {plan.precision}"
    print(f"\nEstimated GB, for a micro-batch of {batch}:\n")
    device = "each GPU" if plan.device == "cuda" else "each rank"
    rows = [[f"  {device}", _gigabytes(memory.total), _listed(setting.uses.device)]]
    if plan.device == "cuda":
        rows.append(["  the host", _gigabytes(memory.host), _listed(setting.uses.host)])
    elif plan.ranks > 1:
        shared = f"of which they share {_gigabytes(memory.mapped)}" if memory.mapped else ""
        rows.append(["  all ranks", _gigabytes(memory.host), shared])
    print_table(rows)
    if plan.methods and plan.is_length_open:
        print("\nLong conversations raise data.seq_len in a run. Give it to plan for them.")


def _listed(uses: dict[str, int]) -> str:
    least = _LEAST_SHARE_NAMED * sum(uses.values())
    return ", ".join(f"{name} {_gigabytes(size)}" for name, size in uses.items() if size >= least)


def _print_alternatives(plan: "Costs") -> None:
    alternatives = {"With room to spare": plan.safer, "Without offload": plan.faster}
    if rows := [[name, _summary(setting)] for name, setting in alternatives.items() if setting]:
        print("\nIn place of those changes:\n")
        print_table([[f"  {name}", summary] for name, summary in rows])


def _summary(setting: "Setting") -> str:
    return " ".join([*map(str, setting.changes), f"({_gigabytes(setting.memory.total)} GB)"])


def _print_sizes(plan: "Costs") -> None:
    print("\nThe config as it is:\n")
    sizes = [
        ["parameters", f"{plan.total_parameters:,} total, {plan.active_parameters:,} active"],
        ["FLOPs per token", f"{plan.flops_per_token:,}, forward and backward"],
        ["checkpoint", f"{plan.checkpoint_bytes / 1e9:,.3f} GB"],
    ]
    print_table(sizes)


def _layouts_to_show(plan: "Costs") -> list[str]:
    """Return those that differ on this hardware, and any that the user has named."""
    engines = engines_for(plan.ranks, on_gpu=plan.device == "cuda")
    usual = engines_for(ranks=2, on_gpu=True)
    hidden = {SINGLE, *usual} - set(engines)
    return [name for name in plan.memory if parse_layout(name)[0] not in hidden]


def _print_methods(plan: "Costs") -> None:
    columns = {name: method.fits for name, method in plan.methods.items() if method.fits}
    print("\nEach way to fine-tune, in GB per rank, with the micro-batch that needs least:\n")
    rows = [
        [layout, *(_cell(fits[layout]) if layout in fits else "" for fits in columns.values())]
        for layout in _layouts_to_show(plan)
    ]
    print_table([["layout", *columns], *rows])
    print()
    for name, (settings, _, obstacle) in plan.methods.items():
        if obstacle:
            print(printable(f"{name} is left out: {obstacle}"))
        elif settings:
            print(f"{name}: {' '.join(settings)}")


def _print_memory(plan: "Costs") -> None:
    print("\nGB per rank, by use:\n")
    rows = [
        [layout, *(f"{getattr(plan.memory[layout], part) / 1e9:.2f}" for part in _PARTS)]
        for layout in _layouts_to_show(plan)
    ]
    print_table([["layout", *_PARTS], *rows])


def _print_ranking(plan: "Costs") -> None:
    print(f"\nThe best of {len(plan.ranking)} layouts, by estimates for one rank and one step:\n")
    rows = [
        [
            choice.layout,
            str(choice.micro_batch_size),
            _cell(choice),
            f"{choice.traffic.total / 1e9:,.2f}",
            f"{choice.traffic.seconds:,.3f}",
        ]
        for choice in plan.ranking[:_LAYOUTS_SHOWN]
    ]
    print_table([["layout", "micro-batch", "GB held", "GB sent", "seconds on links"], *rows])


def _cell(fit: "Fit | Choice") -> str:
    words = [_gigabytes(fit.memory.total), fit.verdict]
    host = fit.memory.offloaded and f"(+{_gigabytes(fit.memory.offloaded)} on the host)"
    return " ".join(word for word in (*words, host) if word)


def _gigabytes(size: float) -> str:
    """Return bytes in GB, to one decimal, or to two digits if that would show nothing."""
    return f"{size / 1e9:,.1f}" if size >= 1e8 else f"{size / 1e9:.2g}"
