"""Finds the weights of a run's `original` folder that its callbacks have changed in the model."""

from collections.abc import Callable, Container

from torch import Tensor

from moe_train.checkpoint.frozen_files import checksum_of
from moe_train.engines.engine import Engine
from moe_train.models.initial_weights import plain_name
from moe_train.records import Shard


class FrozenWatch:
    """It reads no weight until it has begun."""

    def __init__(
        self, engine: Engine, names: Container[str], let_go: Callable[[Tensor], None] | None
    ) -> None:
        """`let_go` takes values that have been read out of memory again, if they are offloaded."""
        self._engine = engine
        self._names = names
        self._let_go = let_go
        self._checksums: dict[str, int] = {}
        self.has_begun = False

    def begin(self) -> None:
        """Note the weights as they are now, unless that has been done."""
        if not self.has_begun:
            self._checksums = {shard.name: self._checksum(shard) for shard in self._shards()}
        self.has_begun = True

    def changed(self) -> list[Shard]:
        """Return this rank's shards that differ from what was noted."""
        shards = self._shards() if self.has_begun else []
        return [shard for shard in shards if self._checksum(shard) != self._checksums[shard.name]]

    def _shards(self) -> list[Shard]:
        return [shard for shard in self._engine.weights() if plain_name(shard.name) in self._names]

    def _checksum(self, shard: Shard) -> int:
        checksum = checksum_of({shard.name: shard})
        if self._let_go:
            self._let_go(shard.values)
        return checksum
