"""A config on a parallelism strategy: what engines run, and what memory is estimated for."""

from typing import NamedTuple

from moe_train.config.batching import AUTO_MICRO_BATCH_TOKENS, Batching, plan_batching
from moe_train.config.fields import Offload
from moe_train.config.layout import Layout
from moe_train.config.schema import Config
from moe_train.config.tree import Tree
from moe_train.errors import UserError


class Workload(NamedTuple):
    config: Config
    layout: Layout
    batching: Batching
    offload: Offload = "none"  # what `model.offload` comes to. `auto` is `none` until it is settled

    @classmethod
    def of(
        cls, config: Config, layout: Layout, auto_tokens: int = AUTO_MICRO_BATCH_TOKENS
    ) -> "Workload":
        """Divide the batch over the ranks. An `auto` micro-batch has at most `auto_tokens`."""
        batching = plan_batching(config, layout.ranks, auto_tokens)
        asked = config.model.offload
        return cls(config, layout, batching, "none" if asked == "auto" else asked)

    def with_micro_batch(self, auto_tokens: int) -> "Workload":
        """Return the same workload, in which an `auto` micro-batch has at most that many tokens."""
        return self._replace(batching=plan_batching(self.config, self.layout.ranks, auto_tokens))

    def offload_choices(self, on_gpu: bool) -> tuple[Offload, ...]:
        """Return what `model.offload` may come to, the fastest first."""
        config = self.config
        if config.model.offload != "auto":
            return (config.model.offload,)
        if self.layout.stage == 3 or not config.freezes_stored_weights:
            return ("none",)
        if not on_gpu:
            return "none", "disk"
        return ("none",) if config.train.trains_in_full("experts") else ("none", "cpu", "disk")

    def copy(self) -> "Workload":
        """Return one whose config can be changed without touching this one's."""
        return self._replace(config=self.config.model_copy(deep=True))

    def deepspeed_settings(self, on_gpu: bool) -> Tree | None:
        """Return the JSON that DeepSpeed gets. `train.precision` must no longer be `auto`."""
        file = self.layout.deepspeed
        return file and file.resolve(self.config, self.batching, on_gpu)

    def holds_16_bits(self, on_gpu: bool) -> bool:
        """Say whether DeepSpeed keeps 16-bit weights, beside fp32 copies in its optimizer."""
        settings = self.deepspeed_settings(on_gpu)
        return bool(settings and (settings["bf16"]["enabled"] or settings["fp16"]["enabled"]))

    def gathers_16_bits(self, on_gpu: bool) -> bool:
        """Say whether FSDP2 casts its fp32 shards as it gathers them."""
        is_narrow = self.config.train.precision != "fp32"
        return self.layout.fsdp and on_gpu and is_narrow and not self.config.train.fp32_warmup_steps

    @property
    def micro_batch_tokens(self) -> int:
        """The tokens of one forward pass on one rank."""
        return self.batching.micro_batch_size * self.config.data.seq_len // self.batching.parts

    def at(self, step: int) -> "Workload":
        """Return the workload of that step's stage, whose micro-batch has no more tokens."""
        config = self.config.at(step)
        if config is self.config:
            return self
        train = config.train.model_copy(update={"micro_batch_size": "auto"})
        automatic = config.model_copy(update={"train": train})
        try:
            batching = plan_batching(automatic, self.layout.ranks, self.micro_batch_tokens)
        except UserError as error:
            raise UserError(f"in the stage at step {step}, {error}") from error
        return self._replace(config=config, batching=batching)

    def stages(self) -> dict[int, "Workload"]:
        """Return each stage's workload, by its first step."""
        return {step: self.at(step) for step in self.config.first_steps}

    def largest_stage(self) -> "Workload":
        """Return the workload of the stage that needs the most memory."""

        def size(stage: Workload) -> tuple[int, int]:
            return stage.micro_batch_tokens, stage.config.data.seq_len

        return max(self.stages().values(), key=size)
