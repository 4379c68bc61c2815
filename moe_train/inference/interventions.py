"""Changes how a run's model routes: to meet another budget, or for the substitution test."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from transformers import PreTrainedModel

from moe_train.analysis.budget import set_budget
from moe_train.analysis.substitution import Chooser, substitution_scores
from moe_train.config.batching import Batching
from moe_train.config.schema import Config
from moe_train.data.sampler import validation_batches
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.inference.data import RunData
from moe_train.inference.runner import Runner
from moe_train.models.architectures import extension_in
from moe_train.models.isolation import isolated
from moe_train.models.moe.routed_layer import moe_layers, path_routers
from moe_train.objectives.objective import Objective
from moe_train.objectives.score import Score, score, total_of
from moe_train.records import Batch
from moe_train.routing.connections import LayerMixer

_PRICING_TOKENS = 2**13
_FITTING_TOKENS = 2**18


class Scorer(NamedTuple):
    """Scores batches by a model's objective."""

    runner: Runner
    objective: Objective
    batching: Batching

    def prepared(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield them with nothing shared, since an intervention may treat two copies apart."""
        for batch in batches:
            yield self.objective.prepare(batch).with_sharing(None).to(self.runner.device)

    def score(self, prepared: Batch) -> Score:
        compute = partial(score, self.objective, self.runner.model)
        apart = isolated(self.runner.model, [prepared], int)
        return total_of(self.runner.observe(compute, batch) for batch in apart)

    def first_batches(self, run_data: RunData, tokens: int) -> list[Batch]:
        batches = run_data.first_batches(self.objective.config, self.batching, tokens)
        return list(self.prepared(batches))


def check_budget(budget: float, config: Config, run_data: RunData) -> None:
    run_data.require_run("a budget")
    if not config.model.paths.enabled:
        raise UserError("a budget needs a run that trained with model.paths.enabled")
    try:
        config.model.paths.check_budget("the budget", budget, config.model.moe)
    except ValueError as error:
        raise UserError(str(error)) from error


def apply_budget(budget: float, scorer: Scorer, run_data: RunData) -> None:
    """Set the price of the paths, so that they cost this much on the first training sequences."""
    batches = scorer.first_batches(run_data, _PRICING_TOKENS)

    def mean_cost() -> float:
        total = total_of(map(scorer.score, batches))
        return (total.path_cost / total.tokens).item()

    set_budget(path_routers(scorer.runner.model), mean_cost, budget)


def check_substitution(model: PreTrainedModel, run_data: RunData) -> None:
    if not _substitution_tests(model):
        raise UserError(
            "the substitution test needs one of moe-train's own routers, and this model is dense "
            "or has its own"
        )
    run_data.require_run("the substitution test")


def substitution_metrics(
    scorer: Scorer, run_data: RunData, stores: Mapping[str, Store]
) -> dict[str, float]:
    """Return the rise in loss, and the relative work, for each substitute of each router kind."""
    seq_len = scorer.objective.config.data.seq_len
    fitting = scorer.first_batches(run_data, _FITTING_TOKENS)
    metrics = {}
    for kind, test in _substitution_tests(scorer.runner.model).items():
        batches = (
            batch
            for store in stores.values()
            for batch in validation_batches(store, seq_len, scorer.batching, 0)
        )
        scores = test(scorer.score, fitting, scorer.prepared(batches))
        learned = scores.pop("learned")
        for name, substituted in scores.items():
            work = {
                "experts": substituted.experts / learned.experts,
                "paths": substituted.path_cost / learned.path_cost,
            }
            metrics[f"substitute/{kind}/{name}/rise"] = substituted.mean_loss - learned.mean_loss
            metrics[f"substitute/{kind}/{name}/work"] = float(work.get(kind, 1))
    return metrics


def _substitution_tests(model: PreTrainedModel) -> dict[str, Callable[..., dict[str, Score]]]:
    """Return a test for each kind of router that the model has."""
    extension = extension_in(model.config)
    if extension and extension.substitution:
        return dict(extension.load("substitution")(model))
    # A transformers block computes its own logits, which its `routers` never see.
    layers = [layer for layer in moe_layers(model) if layer.router_modules == layer.routers]
    by_kind: dict[str, list[Chooser]] = {
        "experts": [router for layer in layers for router in layer.routers],
        "paths": [*path_routers(model)],
        "connections": [module for module in model.modules() if isinstance(module, LayerMixer)],
    }
    return {
        kind: partial(substitution_scores, routers) for kind, routers in by_kind.items() if routers
    }
