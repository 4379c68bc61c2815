"""How a global batch divides over ranks and micro-batches."""

from typing import NamedTuple

from moe_train.config.schema import Config
from moe_train.errors import UserError

AUTO_MICRO_BATCH_TOKENS = 8192


class Batching(NamedTuple):
    ranks: int  # that have sequences of their own
    micro_batch_size: int
    accumulation: int
    parts: int = 1  # of each sequence, each on another rank

    @property
    def rows(self) -> int:
        """The sequences in the global batch."""
        return self.ranks * self.micro_batch_size * self.accumulation

    def reader(self, rank: int) -> int:
        """Return a rank's place among `ranks`. Ranks that share sequences have the same one."""
        return rank // self.parts


def plan_batching(
    config: Config, ranks: int, auto_tokens: int = AUTO_MICRO_BATCH_TOKENS
) -> Batching:
    rows = config.train.batch_size
    micro = config.train.micro_batch_size
    parts = min(ranks, config.train.sequence_parallel)  # one process may evaluate any run
    ranks = ranks // parts
    auto_tokens = auto_tokens * parts
    if rows % ranks:
        raise UserError(
            f"train.batch_size ({rows}) does not divide over {ranks} "
            f"{'ranks' if parts == 1 else 'groups of ranks'}; use a multiple of {ranks}"
        )
    per_rank = config.step_sequences // ranks
    if micro == "auto":
        most = min(per_rank, max(1, auto_tokens // config.data.seq_len))
        micro = next(size for size in range(most, 0, -1) if per_rank % size == 0)
    if per_rank % micro:
        raise UserError(
            f"{_described(config)} does not divide into micro-batches of {micro} on {ranks} "
            f"rank(s); choose a train.micro_batch_size that divides {per_rank}"
        )
    return Batching(ranks, micro, per_rank // micro, parts)


def _described(config: Config) -> str:
    size = f"train.batch_size ({config.train.batch_size})"
    objective = config.objective
    return (
        f"{size} x objective.samples ({objective.samples})" if objective.samples_batches else size
    )
