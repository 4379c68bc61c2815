"""Show a config's or a hub model's parameters, FLOPs and memory, and choose its layout."""

import argparse
import json
from typing import TYPE_CHECKING, Any

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.cli.table import print_table
from moe_train.errors import UserError
from moe_train.tracking.notices import printable

if TYPE_CHECKING:
    from moe_train.memory.device import Fit
    from moe_train.memory.estimate import Memory
    from moe_train.tools.plan.costs import Costs
    from moe_train.training.search.layouts import Choice
    from moe_train.training.search.traffic import Traffic

_LAYOUTS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.epilog = "A hub id, or a folder with a config.json, may stand in place of the preset."
    parser.add_argument("--ranks", metavar="N", type=int, help="default: 2")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: this machine's")
    parser.add_argument(
        "--gpu-memory", metavar="GB", type=float, help="of each GPU; implies --device cuda"
    )
    parser.add_argument(
        "--ranks-per-node", metavar="N", type=int, default=argparse.SUPPRESS, help="default: 8"
    )
    parser.add_argument(
        "--link", metavar="GB/S", type=float, default=200, help="within a node; default: 200"
    )
    parser.add_argument(
        "--network", metavar="GB/S", type=float, default=12.5, help="per rank; default: 12.5"
    )
    parser.add_argument(
        "--deepspeed", metavar="FILE|NAME", default="zero2", help="config to print; default: zero2"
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
        print(json.dumps(_plan_as_json(plan)))
        return
    sizes = [
        ["parameters", f"{plan.total_parameters:,} total, {plan.active_parameters:,} active"],
        ["FLOPs per token", f"{plan.flops_per_token:,}, forward and backward"],
        ["checkpoint", f"{plan.checkpoint_bytes / 1e9:,.3f} GB"],
    ]
    print_table(sizes)
    _print_memory(plan)
    _print_fits(plan)
    _print_ranking(plan)
    print(f"\nWhat DeepSpeed gets for {plan.deepspeed_layout} (--deepspeed names another):\n")
    print(json.dumps(plan.deepspeed, indent=2))


def _plan_as_json(plan: "Costs") -> dict[str, Any]:
    return plan._asdict() | {
        "memory": {layout: _with_total(memory) for layout, memory in plan.memory.items()},
        "fits": _fits_as_json(plan.fits),
        "methods": {
            name: method._asdict() | {"fits": _fits_as_json(method.fits)}
            for name, method in plan.methods.items()
        },
        "ranking": [
            choice._asdict()
            | {"memory": _with_total(choice.memory), "traffic": _with_total(choice.traffic)}
            for choice in plan.ranking
        ],
    }


def _fits_as_json(fits: "dict[str, Fit]") -> dict[str, Any]:
    return {
        layout: {"memory": _with_total(fit.memory), "verdict": fit.verdict}
        for layout, fit in fits.items()
    }


def _with_total(amounts: "Memory | Traffic") -> dict[str, float]:
    return {"total": amounts.total, **amounts._asdict()}


def _print_memory(plan: "Costs") -> None:
    print(f"\nGB per rank, estimated for {plan.ranks} {plan.device} rank(s) in {plan.precision}:\n")
    by_layout = {layout: _with_total(memory) for layout, memory in plan.memory.items()}
    rows = [["layout", *next(iter(by_layout.values()))]]
    for layout, sizes in by_layout.items():
        rows.append([layout, *(f"{size / 1e9:.2f}" for size in sizes.values())])
    print_table(rows)


def _print_fits(plan: "Costs") -> None:
    by_method = {name: method.fits for name, method in plan.methods.items() if method.fits}
    columns = by_method or {"total": plan.fits}
    where = "on each GPU" if plan.device == "cuda" else "for all ranks on this machine"
    title = "What a rank needs (--gpu-memory says what fits)"
    if plan.device_memory:
        title = f"What fits in {plan.device_memory / 1e9:,.4g} GB {where}"
    weights = f" and weights in {plan.dtype}" if plan.dtype else ""
    least = f"the smallest micro-batch of {plan.seq_len:,}-token sequences"
    print(f"\n{title}, in GB per rank, with {least}{weights}:\n")
    rows = [[name, *(_cell(fits[name]) for fits in columns.values())] for name in plan.memory]
    print_table([["layout", *columns], *rows])
    if plan.methods:
        print()
    for name, (settings, _, obstacle) in plan.methods.items():
        if obstacle:
            print(printable(f"{name} is left out: {obstacle}"))
        elif settings:
            print(f"{name}: {' '.join(settings)}")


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
    advice = "None fits. Add ranks, set train.activation_checkpointing=true, or train less of it."
    print(printable(f"\n  {plan.command}" if plan.command else f"\n{advice}"))


def _cell(fit: "Fit | Choice") -> str:
    words = [f"{fit.memory.total / 1e9:,.1f}", fit.verdict]
    host = fit.memory.offloaded and f"(+{fit.memory.offloaded / 1e9:,.1f} on the host)"
    return " ".join(word for word in (*words, host) if word)
