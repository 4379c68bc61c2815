"""How a run is spread over processes, from its arguments and from what its launcher says."""

import os
from typing import NamedTuple

from moe_train.config.accelerate_options import accelerate_deepspeed, asks_for, check_accelerate
from moe_train.config.deepspeed_file import DeepSpeedFile, DeepSpeedSource, read_deepspeed
from moe_train.config.schema import Config
from moe_train.errors import UserError, first_that_holds

# Set by srun and by the MPI launchers, which start processes but do not introduce them.
_BARE_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Layout(NamedTuple):
    ranks: int
    deepspeed: DeepSpeedFile | None = None
    fsdp: bool = False

    @property
    def stage(self) -> int:
        """The ZeRO stage. FSDP2 shards what stage 3 does, and DDP nothing."""
        return self.deepspeed.stage if self.deepspeed else 3 if self.fsdp else 0

    def describe_engine(self) -> str:
        if self.deepspeed:
            offload = " with optimizer offload" if self.deepspeed.offloads else ""
            return f"DeepSpeed ZeRO-{self.deepspeed.stage}{offload}"
        if self.fsdp:
            return "FSDP2"
        return "Accelerate, DDP" if self.ranks > 1 else "Accelerate, one process"

    def describe(self, config: Config) -> str:
        name = self.describe_engine()
        sizes = {"expert": config.train.expert_parallel, "sequence": config.train.sequence_parallel}
        return name + "".join(f", {kind} parallel {n}" for kind, n in sizes.items() if n > 1)

    def check(self, config: Config) -> None:
        """Refuse what DeepSpeed cannot do, or gets wrong."""
        if self.fsdp and self.deepspeed:
            raise UserError("FSDP and DeepSpeed each shard the model; choose one")
        zero3 = self.deepspeed and self.deepspeed.stage == 3
        if config.train.compile and zero3:
            raise UserError(
                'train.compile, or "compile" in a DeepSpeed file, cannot trace ZeRO-3\'s hooks; '
                "use zero2 or --fsdp"
            )
        self._check_offload(config)
        checks = {"expert_parallel": self._expert_faults, "sequence_parallel": _sequence_faults}
        for key, faults_of in checks.items():
            if (size := getattr(config.train, key)) == 1:
                continue
            uneven = f"must divide the number of ranks ({self.ranks}); start more, or lower it"
            if fault := first_that_holds(faults_of(config, size) | {uneven: self.ranks % size}):
                raise UserError(f"train.{key}={size} {fault}")

    def _check_offload(self, config: Config) -> None:
        offload = config.model.offload
        if offload in ("auto", "none"):
            return
        extension = config.extension
        faults = {
            f"cannot go with {'FSDP2' if self.fsdp else 'ZeRO-3'}, which shards the frozen weights "
            "itself; use DDP or --deepspeed zero2, or set model.offload=auto": self.stage == 3,
            f"cannot go with {extension and extension.setting}, which runs the frozen model in its "
            "own way; set model.offload=auto": extension and extension.trains_alone,
            "is for the frozen weights of a stored model, and this run has none; fine-tune with "
            "train.lora.rank, or set model.offload=auto": not (
                config.freezes_stored_weights or config.objective.uses_frozen_model
            ),
        }
        if fault := first_that_holds(faults):
            raise UserError(f"model.offload={offload} {fault}")

    def _expert_faults(self, config: Config, size: int) -> dict[str, object]:
        experts = config.model.moe.experts
        file = self.deepspeed
        faults: dict[str, object] = {
            "needs DeepSpeed or FSDP2; add --deepspeed zero2, or override it with "
            "train.expert_parallel=1": not (file or self.fsdp),
            f"must divide model.moe.experts ({experts})": config.model.is_sized
            and (not experts or experts % size),
        }
        if file and file.stage < 3:
            for key in ("contiguous_gradients", "reduce_scatter"):
                faults[f"needs {key}, which {file.name} turns off; remove that line"] = (
                    file.get(f"zero_optimization.{key}") is False
                )
        return faults


def _sequence_faults(config: Config, size: int) -> dict[str, object]:
    model = config.model
    lengths = [config.data.seq_len, *(stage.seq_len for stage in config.stages if stage.seq_len)]
    return {
        f"must divide model.heads ({model.heads})": model.is_sized and model.heads % size,
        **{f"must divide the sequence length ({length})": length % size for length in lengths},
        "cannot run with model.attention=eager; remove that": model.attention == "eager",
        "cannot run with model.dropout; set it to 0": model.dropout,
    }


def launched_layout(deepspeed: DeepSpeedSource | None, fsdp: bool) -> Layout:
    check_accelerate()
    if asks_for("deepspeed"):
        file: DeepSpeedFile | None = accelerate_deepspeed(deepspeed)
    else:
        file = None if deepspeed is None else read_deepspeed(deepspeed)
    return Layout(_launched_ranks(), file, fsdp or asks_for("fsdp"))


def ranks_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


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
