"""`moe_train.analyze`: a run's saved dynamics as figures, across its checkpoints."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_train.analysis import routes
from moe_train.analysis.matrices import cka, matrix_figures, pwcca
from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.checkpoint.dynamics import Dynamics, saved_dynamics
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import user_path

logger = logging.getLogger(__name__)

Row = dict[str, Any]

_KINDS = {
    "weights": "weights/",
    "gradients": "probe/gradients/",
    "activations": "probe/activations/",
    "train_gradients": "train/gradients/",
    "train_activations": "train/activations/",
}


class Analysis(NamedTuple):
    matrices: list[Row]  # by step, kind and name
    routing: list[Row]  # by step and router
    experts: list[Row]  # by router and expert, at the last step


def analyze(run: str | os.PathLike[str]) -> Analysis:
    """As `moe-train analyze` prints it. docs/analysis.md defines the figures."""
    folder = RunFolder(user_path(run))
    if not (steps := saved_dynamics(folder)):
        raise UserError(
            f"{run} has no saved dynamics; give a run folder that has reached a checkpoint with "
            "dynamics.enabled"
        )
    if len(steps) == 1:
        logger.warning(
            "%s has one probe, so saturation, cka and pwcca compare it with itself; lower "
            "checkpoint.every to see change",
            run,
        )
    saved = [Dynamics(folder, step) for step in steps]
    last, found = saved[-1], Analysis([], [], [])
    for previous, dynamics in zip([None, *saved], saved, strict=False):
        found.matrices.extend(_matrix_rows(dynamics, last))
        weights = _weights(folder, dynamics, last)
        found.routing.extend(_routing_rows(dynamics, previous, last, weights))
    found.experts.extend(expert_rows(last))
    return found


def _same_probe(first: Dynamics, second: Dynamics | None) -> bool:
    """A resume may have changed `dynamics.rows`."""
    return second is not None and torch.equal(first["probe/ids"], second["probe/ids"])


def _matrix_rows(dynamics: Dynamics, last: Dynamics) -> Iterator[Row]:
    for kind, prefix in _KINDS.items():
        for name in dynamics.names(prefix):
            tensor = dynamics[prefix + name]
            row: Row = {"step": dynamics.index.step, "kind": kind, "name": name}
            if tensor.ndim == 2:
                row |= matrix_figures(tensor)
            else:  # a stack
                each = [matrix_figures(matrix.flatten(1)) for matrix in tensor]
                # An expert that took no token has no gradient, and only some of the figures.
                counted = [own for own in each if own["frobenius"]] or each
                for key in each[0]:
                    values = torch.tensor([own[key] for own in counted], dtype=torch.float64)
                    row[key] = float(values.nanmedian())
                row["experts"] = each
            if kind == "activations" and prefix + name in last and _same_probe(dynamics, last):
                final = last[prefix + name]
                if final.shape == tensor.shape:  # inside a layer with paths, they may not be
                    row |= {"cka": cka(tensor, final), "pwcca": pwcca(tensor, final)}
            yield row


def _weights(
    folder: RunFolder, dynamics: Dynamics, last: Dynamics
) -> Callable[[str], Tensor | None]:
    """Those that were probed or, at the last step, any that its checkpoint has."""
    step = dynamics.index.step
    if dynamics is last and step in saved_steps(folder):
        return Checkpoint(checkpoint_path(folder, step)).reader()
    return lambda name: dynamics.get(f"weights/{name}")


def _routing_rows(
    dynamics: Dynamics,
    previous: Dynamics | None,
    last: Dynamics,
    weights: Callable[[str], Tensor | None],
) -> Iterator[Row]:
    index = dynamics.index
    for key, router in index.routers.items():
        chosen = routes.chosen_in(dynamics, key)
        counts = routes.counts_by_source(chosen, dynamics["probe/sources"], len(index.sources))
        row: Row = {"step": index.step, "layer": router.layer, "router": router.name}
        row |= dict.fromkeys(["saturation", "churn", "coactivation", "similarity"], math.nan)
        row["specialisation"] = routes.specialisation(counts)
        if _same_probe(dynamics, last):
            row["saturation"] = routes.saturation(chosen, routes.chosen_in(last, key))
        if previous and _same_probe(dynamics, previous):
            row["churn"] = routes.churn(chosen, routes.chosen_in(previous, key))
        if not router.paths and router.experts > 1:
            together = routes.coactivation(chosen)
            row["coactivation"] = float(routes.off_diagonal(together).max())
            row["coactivation_matrix"] = together.tolist()
            stacks = [weights(name) for name, at in index.stacks.items() if at == router.layer]
            if own := [s[router.first :][: router.experts] for s in stacks if s is not None]:
                alike = routes.similarity(own)
                row["similarity"] = float(routes.off_diagonal(alike).mean())
                row["similarity_matrix"] = alike.tolist()
        yield row


def expert_rows(dynamics: Dynamics) -> Iterator[Row]:
    index, sources = dynamics.index, dynamics["probe/sources"]
    present = sources.unique().tolist()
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
                "share_by_source": {index.sources[n]: float(shares[n, number]) for n in present},
                "tokens": [index.pieces[token] for token in typical],
            }
