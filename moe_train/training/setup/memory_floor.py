"""Refuses a run that cannot fit, by a lower bound on its memory. `plan` has the estimate."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from moe_train.config.batching import plan_batching
from moe_train.config.layout import ranks_on_this_machine
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.seams import OPTIMIZERS
from moe_train.config.tree import flatten
from moe_train.config.workload import Workload
from moe_train.engines.distributed.capacity import machine_memory, process_memory
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.models.components import dissect
from moe_train.optim.trial import values_per_weight
from moe_train.tracking.status import Status
from moe_train.training.setup.origin import Origin

_MODEL_SIZES = (
    "model.hidden_size model.layers model.heads model.head_size model.mlp_size model.moe.experts "
    "model.moe.expert_size model.moe.shared_experts model.connections.mixer_size "
    "model.connections.predictor_size model.connections.rank train.lora.rank"
)


class Floor(NamedTuple):
    """Bytes that one rank is sure to hold."""

    weights: float
    update: float  # gradients and the optimizer's state
    activations: float  # which have gone by the update
    offloaded: float  # on the host, beside a GPU

    @property
    def on_device(self) -> float:
        return self.weights + max(self.update, self.activations)


def check_memory_without_vocabulary(
    workload: Workload, origin: Origin, device: torch.device
) -> None:
    """Before the data is read, which may take long, and decides the vocabulary's size."""
    data = workload.config.data.model_copy(update={"vocab_size": 1})
    check_memory(
        workload, origin.model(workload.config.model_copy(update={"data": data}), None), device
    )


def check_memory(workload: Workload, model: PreTrainedModel, device: torch.device) -> None:
    """The model is empty, and `train.precision` is no longer `auto`."""
    if _is_finished(workload.config):  # it may only have to be sent to MLflow, from any machine
        return
    on_gpu = device.type == "cuda"
    # `auto` may go down to one sequence.
    workload = workload._replace(
        batching=plan_batching(workload.config, workload.layout.ranks, auto_tokens=1)
    )
    floor = memory_floor(workload, model, on_gpu)
    on_host = floor.offloaded if on_gpu else floor.on_device
    launched = ranks_on_this_machine()
    here = min(launched, workload.layout.ranks)
    needs = {
        "this machine has, with swap,": (here * on_host, machine_memory()),
        # Against one rank's need, since each may have a control group of its own.
        "its container, job or ulimit allows": (on_host, process_memory()),
    }
    if on_gpu:
        needs["the GPU has"] = (
            floor.on_device,
            torch.cuda.get_device_properties(device).total_memory,
        )
    for whose, (needed, capacity) in needs.items():
        if needed > capacity:
            raise UserError(
                f"this run needs at least {needed / 1e9:,.1f} GB of memory, but {whose} "
                f"{capacity / 1e9:,.1f} GB. {_advice(workload, floor)}. `moe-train plan` "
                "estimates the memory under each parallelism strategy"
            )


def memory_floor(workload: Workload, model: PreTrainedModel, on_gpu: bool) -> Floor:
    """Where engines differ in what they shard or copy, it takes the least."""
    config, (ranks, file, _), anatomy = workload.config, workload.layout, dissect(model)
    width, stage = 2 if workload.holds_16_bits(on_gpu) else 4, workload.layout.stage
    weights = trained = 0.0
    learning_blocks = set()
    for name, parameter in model.named_parameters():
        held = parameter.numel() / (config.train.expert_parallel if name in anatomy.stacks else 1)
        weights += (parameter.numel() if stage == 3 else held) * min(width, parameter.itemsize)
        # Outside its blocks, a model may have a part that text never reaches, such as for images.
        if parameter.requires_grad and name in anatomy.blocks:
            trained += parameter.numel() if stage else held
            learning_blocks.add(anatomy.blocks[name])
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    trained += sum(weight.numel() for weight in ends if weight.requires_grad)

    weights /= ranks if stage == 3 else 1
    trained /= ranks if stage else 1
    # A user's optimizer may keep its state in fewer bits.
    states = values_per_weight(config.optim, 1) if config.optim.name in OPTIMIZERS.built_in else 0
    update, offloaded = trained * width * (1 + states), 0.0
    if stage:  # in fp32, beside DeepSpeed's fp32 copy of 16-bit weights
        update = trained * 4 * (1 + states)
    if on_gpu and file and file.offloads:
        offloaded, update = update, 0
    if on_gpu and file and file.get("zero_optimization.offload_param.device") == "cpu":
        offloaded, weights = offloaded + (weights if stage == 3 else 0), 0
    activations = _activations(workload, len(learning_blocks), bool(anatomy.layers))
    return Floor(weights, update, activations, offloaded)


def _activations(workload: Workload, learning_blocks: int, is_routed: bool) -> float:
    """A block that learns keeps an input for backward, also with activation checkpointing."""
    model, length = workload.config.model, workload.config.data.seq_len
    if not workload.config.objective.is_built_in:  # it may cut its batches down
        return 0
    passing = [2 * model.heads * length if model.attention == "eager" else 0]  # attention's scores
    if is_routed and not model.paths.enabled:  # a router's logits
        passing += [2 * pool.experts for pool in model.moe.pools() if ":" not in pool.router]
    per_token = max(2 * model.hidden_size * max(1, learning_blocks), *passing)
    return workload.micro_batch_tokens * per_token


def _advice(workload: Workload, floor: Floor) -> str:
    config = workload.config
    if floor.activations > floor.weights + floor.update + floor.offloaded:
        micro, length = workload.batching.micro_batch_size, config.data.seq_len
        eager = ", or set model.attention=sdpa" if config.model.attention == "eager" else ""
        return (
            f"Most is activations: lower data.seq_len ({length}) or train.micro_batch_size "
            f"({micro}){eager}"
        )
    others = "shard it over more ranks with --deepspeed zero3"
    if config.model.pretrained or config.run.init_from:
        others += ", train less of it with train.lora.rank and model.quantize"
    sizes = ", ".join(f"{key} ({size})" for key, size in _sizes_that_matter(config).items())
    return f"Most is the model and its optimizer's state: {others}, or lower one of {sizes}"


def _sizes_that_matter(config: Config) -> Mapping[str, int]:
    """The width and depth, the experts', and any other that is not at its default."""
    values, given = flatten(config.model_dump()), flatten(config.given())
    usual = {"model.hidden_size", "model.layers"}
    if config.model.moe.experts:
        usual |= {"model.moe.experts", "model.moe.expert_size"}
    defaults = flatten(Config().model_dump())
    return {
        key: values[key]
        for key in _MODEL_SIZES.split()
        if key in usual or (key in given and values[key] > defaults[key])
    }


def _is_finished(config: Config) -> bool:
    folder = RunFolder(user_path(config.run.dir)) if config.run.dir else None
    status = Status.of(folder) if folder and folder.is_run() else None
    return status is not None and status.outcome == "finished"
