"""Look up rows of an index. No row is used before it has been verified."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_prep.shards.checksums import BLOCK
from data_prep.shards.manifest import INDEX_ROW, Split, StoredFile
from data_prep.shards.stored_files import StoredFiles
from data_prep.shards.writer import DATA_OFFSET

_REMEMBERED_BLOCKS = 1 << 14


class Row(NamedTuple):
    """One row of an index, with the fields of `INDEX_ROW`."""

    start: int
    length: int
    shard: int
    offset: int
    ordinal: int


class Index:
    def __init__(self, files: StoredFiles, file: StoredFile, split: Split, id_size: int) -> None:
        self.file, self.shards, self._files, self._id_size = file, split.shards, files, id_size
        self._rows = files.map(file, INDEX_ROW)
        self._bytes = self._rows.view(np.uint8).data
        self._shard_sizes = np.array([shard.size for shard in split.shards])
        self._verified: set[int] = set()
        if (len(self), self.tokens(len(self))) != (split.documents, split.tokens):
            raise files.damaged(file, "does not agree with the manifest's counts")

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return map(self.row, range(len(self)))

    def row(self, number: int) -> Row:
        return Row._make(self.rows(number, number + 1).item(0))

    def rows(self, first: int, stop: int) -> np.ndarray:
        begin, end = first * INDEX_ROW.itemsize, min(stop, len(self)) * INDEX_ROW.itemsize
        for block in range(begin // BLOCK, -(-end // BLOCK)):
            if block not in self._verified:
                self._verify(block)
        return self._rows[first:stop]

    def tokens(self, documents: int) -> int:
        """How many tokens the first `documents` hold."""
        if not documents:
            return 0
        last = self.row(documents - 1)
        return last.start + last.length

    def search(self, field: str, value: int, stop: int, first: int = 0, sign: int = 1) -> int:
        """The first row whose field is past `value`. The field rises, or falls if `sign` is −1.

        A damaged row can mislead the search only by ending up beside the result, so only the two
        rows there are verified.
        """
        key = None if sign == 1 else lambda x: -int(x)
        found = bisect.bisect(self._rows[field], sign * value, first, stop, key=key)
        self.rows(max(0, found - 1), found + 1)
        return found

    def _verify(self, block: int) -> None:
        begin, end, size = block * BLOCK, (block + 1) * BLOCK, INDEX_ROW.itemsize
        self._files.verify_blocks(self.file, block, bytes(self._bytes[begin:end]))
        if not self._files.is_exact(self.file):
            with_neighbours = self._rows[max(0, begin // size - 1) : end // size + 2]
            if not self._are_consistent(with_neighbours):
                raise self._files.damaged(self.file, f"is damaged near byte {begin:,}")
        if len(self._verified) >= _REMEMBERED_BLOCKS:
            self._verified.clear()
        self._verified.add(block)

    def _are_consistent(self, rows: np.ndarray) -> bool:
        """Whether the documents lie end to end in the stream, and each inside its shard."""
        starts, lengths, shards, offsets = (rows[name] for name in Row._fields[:4])
        if not ((shards >= 0) & (shards < len(self.shards)) & (lengths > 0)).all():
            return False
        room = (self._shard_sizes[shards] - offsets) // self._id_size
        is_inside = (offsets >= DATA_OFFSET) & (lengths <= room)
        return bool(is_inside.all() and (starts[1:] - starts[:-1] == lengths[:-1]).all())
