"""How a run is spread over processes, from its arguments and from what its launcher says."""

import os
from typing import NamedTuple

from moe_train.config.deepspeed_file import DeepSpeedFile, DeepSpeedSource, read_deepspeed
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, merge, nest
from moe_train.errors import UserError, first_that_holds

# Set by srun and by the MPI launchers, which start processes but do not introduce them.
_BARE_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_ACCELERATE_KEYS = {
    "DEEPSPEED_ZERO_STAGE": ("zero_optimization.stage", int),
    "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": ("zero_optimization.offload_optimizer.device", str),
    "DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("zero_optimization.offload_param.device", str),
    "GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", int),
    "GRADIENT_CLIPPING": ("gradient_clipping", float),
}


class Layout(NamedTuple):
    ranks: int
    deepspeed: DeepSpeedFile | None = None
    fsdp: bool = False

    def describe(self, config: Config) -> str:
        if self.deepspeed is None:
            plain = "Accelerate, DDP" if self.ranks > 1 else "Accelerate, one process"
            return "FSDP2" if self.fsdp else plain
        name = f"DeepSpeed ZeRO-{self.deepspeed.stage}"
        name += " with optimizer offload" if self.deepspeed.offloads else ""
        shared = config.train.expert_parallel
        return name + (f", expert parallel {shared}" if shared > 1 else "")

    def check(self, config: Config) -> None:
        """Refuse what DeepSpeed cannot do, or gets wrong."""
        if self.fsdp and self.deepspeed:
            raise UserError("FSDP and DeepSpeed each shard the model; choose one")
        zero3 = self.deepspeed and self.deepspeed.stage == 3
        if config.train.compile and zero3:
            raise UserError("train.compile cannot trace ZeRO-3's hooks; use zero2 or --fsdp")
        size, experts = config.train.expert_parallel, config.model.moe.experts
        if size == 1:
            return
        off = "or override it with train.expert_parallel=1"
        uneven = config.model.is_sized and (not experts or experts % size)
        faults = {
            f"needs DeepSpeed; add --deepspeed zero2, {off}": not self.deepspeed,
            f"does not work with ZeRO-3, which shards the experts itself; use zero2, {off}": zero3,
            f"must divide model.moe.experts ({experts})": uneven,
            f"must divide the number of ranks ({self.ranks}); start more, or lower it": (
                self.ranks % size
            ),
        }
        if self.deepspeed:
            for key in ("contiguous_gradients", "reduce_scatter"):
                faults[f"needs {key}, which {self.deepspeed.name} turns off; remove that line"] = (
                    self.deepspeed.get(f"zero_optimization.{key}") is False
                )
        if fault := first_that_holds(faults):
            raise UserError(f"train.expert_parallel={size} {fault}")


def launched_layout(deepspeed: DeepSpeedSource | None, fsdp: bool) -> Layout:
    if _accelerate("USE_MEGATRON_LM") == "true":
        raise UserError("accelerate's --use_megatron_lm is not supported; use --use_deepspeed")
    if _accelerate("USE_FSDP") == "true":
        fsdp = True
        for option in ("OFFLOAD_PARAMS", "ACTIVATION_CHECKPOINTING"):
            if os.environ.get(f"FSDP_{option}") == "true":
                raise UserError(
                    f"accelerate's fsdp_{option.lower()} is not supported; to save memory, use "
                    "train.activation_checkpointing=true or --deepspeed zero3_offload"
                )
    file = None if deepspeed is None else read_deepspeed(deepspeed)
    if _accelerate("USE_DEEPSPEED") == "true":
        file = _from_accelerate(file)
    return Layout(_launched_ranks(), file, fsdp)


def launched_precision() -> str | None:
    precision = _accelerate("MIXED_PRECISION")
    return None if precision == "no" else precision


def _launched_ranks() -> int:
    if "WORLD_SIZE" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            if ranks > 1 and name not in os.environ:
                raise UserError(f"WORLD_SIZE is {ranks}, but {name} is not set; use torchrun")
        return ranks
    for name in _BARE_LAUNCHERS:
        if (count := int(os.environ.get(name, "1"))) > 1:
            raise UserError(
                f"{name} says that {count} processes were started, but nothing joins them into one "
                "run. Start them through torchrun, as launch/slurm.sbatch does, or set "
                "WORLD_SIZE=1 if each is meant to train alone"
            )
    return 1


def _from_accelerate(given: DeepSpeedFile | None) -> DeepSpeedFile:
    """`accelerate launch --use_deepspeed`, whose options may add to a file, not contradict it."""
    if path := _accelerate("DEEPSPEED_CONFIG_FILE"):
        if given:
            raise UserError(f"both accelerate ({path}) and --deepspeed name a file; keep one")
        given = read_deepspeed(path)
    options: Tree = {}
    for variable, (key, parse) in _ACCELERATE_KEYS.items():
        if text := _accelerate(variable):
            if given and given.get(key) not in (None, parse(text)):
                raise UserError(
                    f"accelerate sets {key} to {text}, but {given.name} says {given.get(key)}"
                )
            options = merge(options, nest(key, parse(text)))
    base = given or read_deepspeed("zero2")  # accelerate's default stage
    name = f"{given.name} with accelerate's options" if given else "accelerate's DeepSpeed options"
    return read_deepspeed(merge(base.settings, options), name)


def _accelerate(variable: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{variable}", "")
    return None if value.lower() in ("", "none", "auto") else value
