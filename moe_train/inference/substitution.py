"""Runs the substitution test on each kind of router that a trained model has."""

from collections.abc import Callable, Mapping
from functools import partial

from transformers import PreTrainedModel

from moe_train.analysis.substitution import Chooser, substitution_scores
from moe_train.data.sampler import validation_batches
from moe_train.data.store import Store
from moe_train.inference.opened_model import OpenedModel
from moe_train.models.architectures import extension_in
from moe_train.models.moe.routed_layer import moe_layers, path_routers
from moe_train.objectives.score import Score
from moe_train.routing.connections import LayerMixer

_FITTING_TOKENS = 2**18


def tests_for(model: PreTrainedModel) -> dict[str, Callable[..., dict[str, Score]]]:
    extension = extension_in(model.config)
    if extension and extension.substitution:
        return dict(extension.load("substitution")(model))
    kinds: dict[str, list[Chooser]] = {
        "experts": [router for layer in moe_layers(model) for router in layer.routers],
        "paths": [*path_routers(model)],
        "connections": [module for module in model.modules() if isinstance(module, LayerMixer)],
    }
    return {kind: partial(substitution_scores, own) for kind, own in kinds.items() if own}


def substitution_metrics(opened: OpenedModel, stores: Mapping[str, Store]) -> dict[str, float]:
    fitting, metrics = opened.training_batches(_FITTING_TOKENS), {}
    for kind, test in tests_for(opened.model).items():
        batches = (
            opened.prepared(batch)
            for store in stores.values()
            for batch in validation_batches(store, opened.config.data.seq_len, opened.batching, 0)
        )
        scores = test(opened.score, fitting, batches)
        learned = scores.pop("learned")
        for way, own in scores.items():
            ratios = {
                "experts": own.experts / learned.experts,
                "paths": own.path_cost / learned.path_cost,
            }
            metrics[f"substitute/{kind}/{way}/rise"] = own.mean_loss - learned.mean_loss
            metrics[f"substitute/{kind}/{way}/work"] = float(ratios.get(kind, 1))
    return metrics
