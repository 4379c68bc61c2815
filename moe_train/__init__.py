"""Train Mixture-of-Experts language models, and see their routing.

The names here are the whole public interface. Each loads on first use, so the import is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_train.analysis.learning import analyze as analyze
    from moe_train.analysis.report.entry import report as report
    from moe_train.checkpoint.catalog import load_model as load_model
    from moe_train.checkpoint.catalog import load_tokenizer as load_tokenizer
    from moe_train.config.loader import load_config as load_config
    from moe_train.config.schema import Config as Config
    from moe_train.diagnostics.monitor import Monitor as Monitor
    from moe_train.diagnostics.trainer_callback import RoutingCallback as RoutingCallback
    from moe_train.errors import TrainingError as TrainingError
    from moe_train.errors import UserError as UserError
    from moe_train.inference.entry import evaluate as evaluate
    from moe_train.inference.entry import generate as generate
    from moe_train.models.builder import build_model as build_model
    from moe_train.models.moe.drop_in import MoE as MoE
    from moe_train.models.moe.experts import Experts as Experts
    from moe_train.objectives.objective import Objective as Objective
    from moe_train.optim.matrices import MatrixOptimizer as MatrixOptimizer
    from moe_train.routing.balance import BalanceLoss as BalanceLoss
    from moe_train.routing.router import Router as Router
    from moe_train.tools.bench.entry import bench as bench
    from moe_train.tools.data_preview.entry import describe_data as describe_data
    from moe_train.tools.export.entry import export as export
    from moe_train.tools.plan.entry import plan as plan
    from moe_train.tools.predict.entry import predict as predict
    from moe_train.tools.sweep.entry import sweep as sweep
    from moe_train.tools.verify.entry import verify as verify
    from moe_train.training.callbacks.callback import Callback as Callback
    from moe_train.training.entry import train as train
    from moe_train.training.own_loop import train_step as train_step
    from moe_train.training.precision import LossScale as LossScale

_HOMES = {
    "BalanceLoss": "routing.balance",
    "Callback": "training.callbacks.callback",
    "Config": "config.schema",
    "Experts": "models.moe.experts",
    "LossScale": "training.precision",
    "MatrixOptimizer": "optim.matrices",
    "MoE": "models.moe.drop_in",
    "Monitor": "diagnostics.monitor",
    "Objective": "objectives.objective",
    "Router": "routing.router",
    "RoutingCallback": "diagnostics.trainer_callback",
    "TrainingError": "errors",
    "UserError": "errors",
    "analyze": "analysis.learning",
    "bench": "tools.bench.entry",
    "build_model": "models.builder",
    "describe_data": "tools.data_preview.entry",
    "evaluate": "inference.entry",
    "export": "tools.export.entry",
    "generate": "inference.entry",
    "load_config": "config.loader",
    "load_model": "checkpoint.catalog",
    "load_tokenizer": "checkpoint.catalog",
    "plan": "tools.plan.entry",
    "predict": "tools.predict.entry",
    "report": "analysis.report.entry",
    "sweep": "tools.sweep.entry",
    "train": "training.entry",
    "train_step": "training.own_loop",
    "verify": "tools.verify.entry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
