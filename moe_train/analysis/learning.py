"""`moe_train.analyze`: the metrics of a run's saved dynamics, across its checkpoints."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.analysis import routes
from moe_train.analysis.inspection import TableRow
from moe_train.analysis.matrices import cka, matrix_metrics, pwcca
from moe_train.arguments import PathName, type_checked
from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.checkpoint.dynamics import Dynamics, RouterInfo, saved_dynamics
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.loading.opening import open_run
from moe_train.loading.views import Merged
from moe_train.progress import tracked

logger = logging.getLogger(__name__)

_ReadWeight = Callable[[str], Tensor | None]

_PREFIXES = {
    "weights": "weights/",
    "gradients": "probe/gradients/",
    "activations": "probe/activations/",
    "train_gradients": "train/gradients/",
    "train_activations": "train/activations/",
}


class Analysis(NamedTuple):
    matrices: list[TableRow]  # by step, kind and name
    routing: list[TableRow]  # by step and router
    experts: list[TableRow]  # by router and expert, at the last step


@type_checked
def analyze(run: PathName) -> Analysis:
    """Return the tables that `moe-train analyze` prints. docs/analysis.md defines the metrics."""
    folder = RunFolder(user_path(run))
    steps = saved_dynamics(folder)
    if not steps:
        raise UserError(
            f"{run} has no saved dynamics; give a run folder that has reached a checkpoint with "
            "dynamics.enabled. For any other model, use `moe-train inspect`"
        )
    if len(steps) == 1:
        logger.warning(
            "%s has one probe, so saturation, cka and pwcca compare it with itself; lower "
            "checkpoint.every to see change",
            run,
        )
    probes = [Dynamics(folder, step) for step in steps]
    last = probes[-1]
    analysis = Analysis([], [], list(expert_rows(last)))
    with_previous = zip([None, *probes], probes, strict=False)
    for previous, dynamics in tracked("analysing", with_previous, len(probes)):
        analysis.matrices.extend(_matrix_rows(dynamics, last))
        read_weight = _weight_reader(folder, dynamics, last)
        analysis.routing.extend(_routing_rows(dynamics, previous, last, read_weight))
    return analysis


def _have_same_probe(first: Dynamics, second: Dynamics) -> bool:
    """Return whether both ran the same tokens. A resume may have changed `dynamics.rows`."""
    return torch.equal(first["probe/ids"], second["probe/ids"])


def _matrix_rows(dynamics: Dynamics, last: Dynamics) -> Iterator[TableRow]:
    for kind, prefix in _PREFIXES.items():
        for name in dynamics.names(prefix):
            tensor = dynamics[prefix + name]
            row: TableRow = {"step": dynamics.index.step, "kind": kind, "name": name}
            row |= matrix_metrics(tensor) if tensor.ndim == 2 else _stack_metrics(tensor)
            if kind == "activations" and prefix + name in last and _have_same_probe(dynamics, last):
                final = last[prefix + name]
                if final.shape == tensor.shape:  # inside a layer with paths, they may not be
                    row |= {"cka": cka(tensor, final), "pwcca": pwcca(tensor, final)}
            yield row


def _stack_metrics(stack: Tensor) -> TableRow:
    """Return the medians of the experts' metrics, and each expert's under `experts`."""
    by_expert = [matrix_metrics(matrix.flatten(1)) for matrix in stack]
    # An expert that took no token has no gradient, and only some of the metrics.
    counted = [metrics for metrics in by_expert if metrics["frobenius"]] or by_expert
    row: TableRow = {}
    for name in by_expert[0]:
        values = torch.tensor([metrics[name] for metrics in counted], dtype=torch.float64)
        row[name] = float(values.nanmedian())
    return row | {"experts": by_expert}


def _weight_reader(folder: RunFolder, dynamics: Dynamics, last: Dynamics) -> _ReadWeight:
    """Return a reader of the probed weights or, at the last step, of all of its checkpoint's."""
    step = dynamics.index.step
    if dynamics is last and step in saved_steps(folder):
        return Merged(open_run(checkpoint_path(folder, step)).with_heads()).read
    return lambda name: dynamics.get(f"weights/{name}")


def _routing_rows(
    dynamics: Dynamics, previous: Dynamics | None, last: Dynamics, read_weight: _ReadWeight
) -> Iterator[TableRow]:
    index = dynamics.index
    for key, router in index.routers.items():
        chosen = routes.chosen_in(dynamics, key)
        counts = routes.counts_by_source(chosen, dynamics["probe/sources"], len(index.sources))
        row: TableRow = {"step": index.step, "layer": router.layer, "router": router.name}
        row |= dict.fromkeys(["saturation", "churn", "coactivation", "similarity"], math.nan)
        row["specialisation"] = routes.specialisation(counts)
        if _have_same_probe(dynamics, last):
            row["saturation"] = routes.saturation(chosen, routes.chosen_in(last, key))
        if previous is not None and _have_same_probe(dynamics, previous):
            row["churn"] = routes.churn(chosen, routes.chosen_in(previous, key))
        if not router.paths and router.experts > 1:
            coactivation = routes.coactivation(chosen)
            row["coactivation"] = float(routes.off_diagonal(coactivation).max())
            row["coactivation_matrix"] = coactivation.tolist()
            if stacks := _stacks_of(router, dynamics, read_weight):
                similarity = routes.similarity(stacks)
                row["similarity"] = float(routes.off_diagonal(similarity).mean())
                row["similarity_matrix"] = similarity.tolist()
        yield row


def _stacks_of(router: RouterInfo, dynamics: Dynamics, read_weight: _ReadWeight) -> list[Tensor]:
    """Return the weights of the router's experts, as far as they were saved."""
    names = [name for name, layer in dynamics.index.stacks.items() if layer == router.layer]
    experts = slice(router.first, router.first + router.experts)
    return [stack[experts] for stack in map(read_weight, names) if stack is not None]


def expert_rows(dynamics: Dynamics) -> Iterator[TableRow]:
    """Yield each expert's share of the probe batch, and its typical tokens."""
    index = dynamics.index
    sources = dynamics["probe/sources"]
    probed_sources = sources.unique().tolist()
    for key, router in index.routers.items():
        chosen = routes.chosen_in(dynamics, key)
        counts = routes.counts_by_source(chosen, sources, len(index.sources))
        shares = counts / counts.sum(1, keepdim=True).clamp_min(1)
        for number, typical in enumerate(routes.typical_tokens(chosen, dynamics["probe/ids"])):
            yield {
                "layer": router.layer,
                "router": router.name,
                "expert": router.paths[number] if router.paths else router.first + number,
                "share": float(counts[:, number].sum() / counts.sum().clamp_min(1)),
                "share_by_source": {
                    index.sources[source]: float(shares[source, number])
                    for source in probed_sources
                },
                "tokens": [index.pieces[token] for token in typical],
            }
