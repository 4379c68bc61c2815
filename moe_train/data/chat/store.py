"""A store with conversations, which are packed whole, and of which only some tokens are trained.

Beside a `TokenStore`'s files, `NAME.trained` has a byte for each token, and `NAME.firsts` has for
each document the place in it of its first trained token, or -1 if it is plain text.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.data.chat.encoder import ChatEncoder, Encoded
from moe_train.data.chat.template import Unrenderable
from moe_train.data.journal import journaled
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.token_rows import Tokens
from moe_train.data.store import Piece, StoreInfo, TokenStore
from moe_train.data.store_hash import with_hash
from moe_train.data.tokenizer import boundary_ids, token_dtype, vocabulary_size
from moe_train.data.writer import NAME, OFFSET, Bounds, Writing, batched
from moe_train.errors import UserError
from moe_train.records import IGNORE

_NEVER = 2**62
_PACKED_TOGETHER = 4096  # documents; more would leave hardly less padding


class Packing(NamedTuple):
    pieces: NDArray[np.int64]  # [N, 2] starts and lengths, row after row
    rows: NDArray[np.int64]  # where each row's pieces begin, and last N
    labels: int
    truncated: int  # conversations that lose their end
    unlabelled: int  # conversations left out, since they have no assistant turn
    too_late: int  # and those left out since it begins beyond the end of a row


class ChatStore(TokenStore):
    has_chats = True

    def __init__(self, folder: Path, info: StoreInfo) -> None:
        super().__init__(folder, info)
        self._trained = np.memmap(folder / f"{info.name}.trained", bool, "r", shape=info.tokens)
        self._firsts = np.fromfile(folder / f"{info.name}.firsts", "<i8")
        self._packings: dict[int, Packing] = {}

    def row_count(self, seq_len: int) -> int:
        return len(self.packing(seq_len).rows) - 1

    def row(self, number: int, seq_len: int) -> list[Piece]:
        pieces, rows, *_ = self.packing(seq_len)
        if number + 1 >= len(rows):
            return []
        found = []
        for start, length in pieces[rows[number] : rows[number + 1]]:
            tokens = np.array(self.tokens[start : start + length + 1], np.int64)
            trained = self._trained[start + 1 : start + length + 1]
            found.append(Piece(tokens[:-1], np.where(trained, tokens[1:], IGNORE)))
        return found

    def scored_bytes(self, seq_len: int) -> float:
        """Return the bytes that are scored, estimated from the tokens if any were cut off."""
        return self.info.bytes * self.packing(seq_len).labels / (self.info.labels or 1)

    def opening(self, seq_len: int) -> list[int]:
        ids, targets, _ = self.row(0, seq_len)[0]
        tokens: list[int] = ids[: 1 + int((targets != IGNORE).argmax())].tolist()
        return tokens

    def uncut_lengths(self) -> NDArray[np.int64]:
        """Return the sequence length that each conversation needs, if it has anything to learn."""
        is_conversation = (self._firsts >= 0) & (self._firsts != _NEVER)
        return (np.diff(self.offsets) - 1)[is_conversation]

    def packing(self, seq_len: int) -> Packing:
        if seq_len not in self._packings:
            self._packings[seq_len] = self._pack(seq_len)
        return self._packings[seq_len]

    def _pack(self, seq_len: int) -> Packing:
        starts = self.offsets[:-1]
        inputs = np.diff(self.offsets) - 1
        cut = (self._firsts >= 0) & (inputs > seq_len)
        cut_off = zip(starts[cut] + seq_len + 1, self.offsets[1:][cut], strict=True)
        labels = (self.info.labels or 0) - sum(int(self._trained[a:b].sum()) for a, b in cut_off)
        kept = np.flatnonzero(self._firsts <= seq_len)
        pieces = array("q")
        rows = array("q", [0])
        for window in np.split(kept, range(_PACKED_TOGETHER, len(kept), _PACKED_TOGETHER)):
            documents = zip(*(x[window].tolist() for x in (starts, inputs, cut)), strict=True)
            # Plain text goes on in another row, and a conversation is cut.
            stretches = [
                (start + done, min(seq_len, length - done))
                for start, length, is_cut in documents
                for done in range(0, 1 if is_cut else length, seq_len)
            ]
            for row in _best_fit(stretches, seq_len):
                pieces.extend(number for piece in row for number in piece)
                rows.append(len(pieces) // 2)
        unlabelled = int((self._firsts == _NEVER).sum())
        too_late = len(starts) - len(kept) - unlabelled
        table = np.array(pieces, np.int64).reshape(-1, 2)
        return Packing(table, np.array(rows), labels, int(cut[kept].sum()), unlabelled, too_late)


class PairStore(ChatStore):
    """Each chosen answer's conversation is followed by the rejected one's, also in a row."""

    def uncut_lengths(self) -> NDArray[np.int64]:
        lengths: NDArray[np.int64] = (np.diff(self.offsets) - 1).reshape(-1, 2).sum(1)
        return lengths[(self._firsts.reshape(-1, 2) != _NEVER).all(1)]

    def _pack(self, seq_len: int) -> Packing:
        starts = self.offsets[:-1].reshape(-1, 2)
        whole = np.diff(self.offsets).reshape(-1, 2) - 1
        # Each may take half of a row, and what the other leaves of its half.
        shares = np.maximum(seq_len // 2, seq_len - whole[:, ::-1])
        lengths = np.minimum(whole, shares)
        firsts = self._firsts.reshape(-1, 2)
        kept = np.flatnonzero((firsts <= lengths).all(1))
        order = array("q")
        rows = array("q", [0])
        for window in np.split(kept, range(_PACKED_TOGETHER, len(kept), _PACKED_TOGETHER)):
            pairs = list(zip(window.tolist(), lengths[window].sum(1).tolist(), strict=True))
            for row in _best_fit(pairs, seq_len):
                order.extend(number for number, _ in row)
                rows.append(2 * len(order))
        pieces = np.stack([starts, lengths], 2)[np.array(order, np.int64)].reshape(-1, 2)
        labels = sum(int(self._trained[start : start + n + 1].sum()) for start, n in pieces)
        unlabelled = 2 * int((firsts == _NEVER).any(1).sum())
        cut = int((lengths < whole)[kept].sum())
        too_late = whole.size - len(pieces) - unlabelled
        return Packing(pieces, np.array(rows), labels, cut, unlabelled, too_late)


def _best_fit(pieces: list[tuple[int, int]], seq_len: int) -> list[list[tuple[int, int]]]:
    """Pack the pieces, the longest first, each into the fullest row that has room for it."""
    rows: list[list[tuple[int, int]]] = []
    rooms: list[tuple[int, int]] = []  # the room that is left, and the row; in order
    for piece in sorted(pieces, key=lambda piece: -piece[1]):
        at = bisect_left(rooms, (piece[1], 0))
        room, row = rooms.pop(at) if at < len(rooms) else (seq_len, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(piece)
        insort(rooms, (room - piece[1], row))
    return rows


def write_chat_store(folder: Path, bounds: Bounds, writing: Writing) -> StoreInfo:
    dtype = token_dtype(writing.tokenizer)
    end_id = boundary_ids(writing.tokenizer)[1]
    suffixes = ["tokens", "trained", "offsets", "firsts"]
    with journaled(folder / NAME, suffixes, (0, 0, 0, 0, {})) as journal:
        tokens, marks, offsets, firsts = journal.files
        done, total, labels, size, remarks = journal.state
        writing.remarks.update(remarks)
        bounds = iter(bounds)
        writing.advance(sum(length for _, length in islice(bounds, done)))
        for encoded, is_text in _encoded(bounds, writing):
            for ids, trained, trained_bytes in encoded:
                first = -1 if is_text else int(trained.argmax()) if trained.any() else _NEVER
                tokens.write(np.array(ids, dtype).tobytes())
                marks.write(trained.tobytes())
                offsets.write(OFFSET.pack(total))
                firsts.write(OFFSET.pack(first))
                total += len(ids)
                labels = labels + int(trained.sum())
                size = size + trained_bytes
            done += 1
            journal.reached((done, total, labels, size, writing.remarks))
        documents = offsets.tell() // OFFSET.size
        offsets.write(OFFSET.pack(total))
    if not documents:
        raise UserError(
            "the chat template can render no conversation of a source, or of its validation "
            "part; data.drop_unrenderable=false shows why"
        )
    return with_hash(folder, StoreInfo(NAME, dtype, documents, total, size, end_id, "", labels))


def _encoded(bounds: Bounds, writing: Writing) -> Iterator[tuple[list[Encoded], bool]]:
    """Yield each row's documents, of which a pair has two, and whether they are plain text."""
    spool, tokenizer, data, remarks, advance = writing
    chat = cache(partial(ChatEncoder, tokenizer, data.keep_special_tokens, remarks))
    end_id = boundary_ids(tokenizer)[1]
    vocabulary = vocabulary_size(tokenizer)
    for start, size in bounds:
        row = spool.row(start, size)
        try:
            if isinstance(row, Conversation):
                yield [chat().encode(side) for side in row.sides()], False
            elif isinstance(row, Tokens):
                yield [_given(row, tokenizer, vocabulary)], bool(row.trained[1:].all())
            else:
                batches = map(writing.encoded, batched(writing.cuts([(start, size)])))
                ids = [token for batch in batches for piece in batch for token in piece]
                yield [Encoded([*ids, end_id], np.arange(len(ids) + 1) > 0, size)], True
        except Unrenderable as error:
            if not data.drop_unrenderable:
                raise UserError(
                    f"{spool.place(start)}: {error}. Give another with data.chat_template, or "
                    "leave such conversations out with data.drop_unrenderable=true"
                ) from error
            remarks["conversation(s) are left out, since the chat template cannot render them"] += 1
            yield [], False
        except UserError as error:
            raise UserError(f"{spool.place(start)}: {error}") from error
        advance(size)


def _given(row: Tokens, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> Encoded:
    if (largest := int(row.ids.max())) >= vocabulary:
        raise UserError(
            f"input_ids holds {largest}, but the tokenizer's ids end at {vocabulary - 1}; set "
            "data.tokenizer to the one that made them"
        )
    trained = row.trained & (np.arange(len(row.ids)) > 0)
    text = tokenizer.decode(
        row.ids[trained].tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return Encoded(row.ids.tolist(), trained, len(text.encode()))
