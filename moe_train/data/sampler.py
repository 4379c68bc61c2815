"""Which rows a step trains on: a pure function of the seed and the step."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from fractions import Fraction

from moe_train.config.batching import Batching
from moe_train.config.data import DataConfig
from moe_train.data.packing import Row, pack
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.records import Batch
from moe_train.seeds import derive_seed


class Sampler:
    """Interleaves sources in proportion to their weights, and shuffles each anew every epoch."""

    def __init__(
        self,
        stores: Mapping[str, Store],
        data: DataConfig,
        batching: Batching,
        seed: int,
        after: tuple["Sampler", int] | None = None,
    ) -> None:
        """A later stage comes `after` another one's sampler, and has its first step there."""
        self._stores = list(stores.values())
        self._sizes = [store.row_count(data.seq_len) for store in self._stores]
        self._seq_len = data.seq_len
        self.batching = batching
        self._seed = seed
        self._skipped: dict[tuple[int, int], int] = {}  # from which draw on
        self.tokens = sum(store.info.tokens for store in self._stores)
        given = (data.train[name].weight for name in stores)
        pairs = zip(given, self._sizes, strict=True)
        weights = [Fraction(size if weight is None else weight) for weight, size in pairs]
        self.rows = sum(size for size, weight in zip(self._sizes, weights, strict=True) if weight)
        # Each source takes this share of the draws that the sources before it left.
        self._shares = [weight and weight / sum(weights[n:]) for n, weight in enumerate(weights)]
        self._first_step = 1
        self._before = [0] * len(weights)  # the rows that each has given
        if after:
            earlier, self._first_step = after
            epochs = zip(earlier._epochs(self._first_step), self._sizes, strict=True)
            self._before = [int(share * size) for share, size in epochs]
        if self.rows < batching.rows:
            raise UserError(
                f"the corpus is too small: its {self.tokens:,} training tokens fill {self.rows} "
                f"row(s) of data.seq_len={data.seq_len}, and one step takes "
                f"train.batch_size={batching.rows}; add text or lower one of the two"
            )

    def micro_batches(self, step: int, rank: int) -> list[Batch]:
        """Return one rank's part of a global batch. Steps count from 1."""
        rows = self.batching.micro_batch_size * self.batching.accumulation
        return self.batches(self.draws(step)[self.batching.reader(rank) * rows :][:rows])

    def draws(self, step: int) -> range:
        first = (step - self._first_step) * self.batching.rows
        return range(first, first + self.batching.rows)

    def _epochs(self, step: int) -> Iterator[Fraction]:
        """Return how far each source has got before that step."""
        left = self.draws(step).start
        for share, before, size in zip(self._shares, self._before, self._sizes, strict=True):
            yield Fraction(before + (taken := int(left * share)), size)
            left -= taken

    def batches(self, draws: range) -> list[Batch]:
        size = self.batching.micro_batch_size
        return [
            pack([self.row(draw) for draw in draws[start : start + size]], self._seq_len)
            for start in range(0, len(draws), size)
        ]

    def row(self, draw: int) -> Row:
        """Return the stage's `draw`-th row, counted from 0."""
        source, number = self._place(draw)
        return self._stores[source], number

    def places(self, first_step: int, last_step: int) -> list[tuple[int, int]]:
        """Return the source and number of each row of those steps."""
        draws = range(self.draws(first_step).start, self.draws(last_step).stop)
        return sorted(set(map(self._place, draws)))

    def skip(self, places: Iterable[tuple[int, int]], after_step: int) -> None:
        """Let other rows of their sources stand in for these, from then on and in every epoch."""
        for place in places:
            draw = self.draws(after_step).stop
            self._skipped[place] = min(draw, self._skipped.get(place, draw))

    def _place(self, draw: int) -> tuple[int, int]:
        source, number = self._drawn(draw)
        size = self._sizes[source]
        for attempt in range(size):
            if draw < self._skipped.get((source, number), draw + 1):
                break
            number = permute(attempt, size, derive_seed(self._seed, "stand-in", draw))
        return source, number

    def _drawn(self, draw: int) -> tuple[int, int]:
        for source, share in enumerate(self._shares):
            taken = int(draw * share)
            if int((draw + 1) * share) > taken:
                epoch, place = divmod(self._before[source] + taken, self._sizes[source])
                key = derive_seed(self._seed, "order", source, epoch)
                return source, permute(place, self._sizes[source], key)
            draw -= taken
        raise AssertionError("the last source's share is 1")


def permute(index: int, size: int, key: int) -> int:
    """Shuffle range(size) by a key and without a table: a Feistel network, cycle-walked."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left = index >> bits
        right = index & mask
        for round_ in range(4):
            left, right = right, left ^ (derive_seed(key, round_, right) & mask)
        index = left << bits | right
        if index < size:
            return index


def evenly_spaced(stores: Collection[Store], seq_len: int, wanted: int) -> list[Row]:
    """Return about that many rows: as many from each store."""
    rows: list[Row] = []
    for store in stores:
        available = store.row_count(seq_len)
        taken = min(available, max(1, wanted // len(stores)))
        rows += [(store, number * available // taken) for number in range(taken)]
    return rows


def spaced_batches(stores: Collection[Store], seq_len: int, wanted: int) -> Iterator[Batch]:
    """Yield evenly spaced rows, packed a few at a time."""
    rows = evenly_spaced(stores, seq_len, wanted)
    return (pack(rows[start : start + 64], seq_len) for start in range(0, len(rows), 64))


def validation_batches(
    store: Store, seq_len: int, batching: Batching, rank: int
) -> Iterator[Batch]:
    """Yield one rank's part of every row. Padding gives all ranks the same number of batches."""
    rows = store.row_count(seq_len)
    ranks = batching.ranks
    per_rank = -(-rows // ranks)
    for start in range(0, per_rank, batching.micro_batch_size):
        turns = range(start, min(start + batching.micro_batch_size, per_rank))
        yield pack([(store, turn * ranks + batching.reader(rank)) for turn in turns], seq_len)
