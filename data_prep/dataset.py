"""Reading a prepared data set."""

import bisect
import heapq
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.length_index import at_least
from data_prep.manifest import (
    INDEX_ROW,
    SPLITS,
    TOKENIZER_FOLDER,
    Manifest,
    Split,
    StoredFile,
    token_dtype,
)

MAX_GAP = 1 << 13  # bytes; a gap up to this size is cheaper to read than to seek over


class Dataset:
    """Each split as one stream of tokens, its documents end to end in input order.

    No shard stays open between calls, so any number of shards, threads and forks is safe.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.manifest = Manifest.load(self.path)
        for file in self.manifest.files():
            self._check_size(file)
        tokenizer = self.manifest.tokenizer
        self.vocab_size: int = tokenizer.vocab_size
        self.bos_id: int | None = tokenizer.prefix_ids[0] if tokenizer.prefix_ids else None
        self.eos_id: int = tokenizer.eos_id
        self.fingerprint: str = self.manifest.fingerprint()
        self.tokenizer_dir: Path = self.path / TOKENIZER_FOLDER
        self._dtype = token_dtype(self.manifest.dtype)
        splits = self.manifest.splits.items()
        self._indexes = {name: self._map(split, split.index) for name, split in splits}
        self._length_indexes = {
            name: self._map(split, split.length_index) for name, split in splits
        }

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # Pickle only the path, so that another process maps the indexes instead of copying them.
        return type(self), (self.path,)

    def tokens(self, split: str, min_length: int = 0) -> int:
        """The length of the stream that `read` gives, the added special tokens included."""
        return _tokens(self._rows(split, min_length))

    def count(self, split: str, min_length: int = 0) -> int:
        """The number of documents in that stream."""
        return len(self._rows(split, min_length))

    def read(
        self, split: str, start: int, stop: int, min_length: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Token ids and their documents' numbers within the stream, both int64 [stop − start].

        The stream has the documents of `min_length` tokens or more, BOS and EOS included. If that
        leaves any document out, the stream is ordered longest first.
        """
        index = self._rows(split, min_length)
        if not 0 <= start <= stop <= _tokens(index):
            raise IndexError(f"{start}:{stop} is outside {split}'s {_tokens(index)} tokens")
        if start == stop:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        first = bisect.bisect_right(index["start"], start) - 1
        end = bisect.bisect_left(index["start"], stop, first, min(len(index), first + stop - start))
        rows = index[first:end]
        skipped = np.maximum(start - rows["start"], 0)
        lengths = np.minimum(rows["length"], stop - rows["start"]) - skipped
        begins = rows["offset"] + skipped * self._dtype.itemsize
        ends = begins + lengths * self._dtype.itemsize

        pieces = []
        edges = [0, *(np.flatnonzero(np.diff(rows["shard"])) + 1).tolist(), len(rows)]
        for low, high in itertools.pairwise(edges):
            shard = self.manifest.splits[split].shards[rows["shard"][low]]
            pieces += self._read_pieces(shard, begins[low:high].tolist(), ends[low:high].tolist())
        ids = np.frombuffer(b"".join(pieces), self._dtype).astype(np.int64)
        return ids, np.repeat(np.arange(first, end, dtype=np.int64), lengths)

    def locate(self, split: str, number: int, min_length: int = 0) -> tuple[int, int, int]:
        """For a document's number from `read`: its ordinal, start in that stream, and length."""
        row = self._rows(split, min_length)[number]
        return int(row["ordinal"]), int(row["start"]), int(row["length"])

    def documents(self) -> Iterator[np.ndarray]:
        """The ids of each document of both splits in input order, without the added tokens."""
        prefix = len(self.manifest.tokenizer.prefix_ids)
        splits = (zip(self._indexes[split], itertools.repeat(split)) for split in SPLITS)
        for row, split in heapq.merge(*splits, key=lambda entry: entry[0]["ordinal"]):
            ids, _ = self.read(split, row["start"], row["start"] + row["length"])
            yield ids[prefix:-1]

    def longest_first(self, split: str) -> Iterator[np.ndarray]:
        """The ids of each document of a split, without the added tokens."""
        prefix = len(self.manifest.tokenizer.prefix_ids)
        for rank in range(self.count(split)):
            yield self._stored_ids(split, rank, prefix, self.length(split, rank) - 1)

    def length(self, split: str, rank: int) -> int:
        """A document's tokens, the added ones included. The longest document has `rank` 0."""
        return int(self._length_indexes[split]["length"][rank])

    def read_document(self, split: str, rank: int, start: int, stop: int) -> np.ndarray:
        """A range of that document's ids, as int64."""
        return self._stored_ids(split, rank, start, stop).astype(np.int64)

    def document_start(self, split: str, rank: int, min_length: int = 0) -> int:
        """Where that document begins in the stream that `read` gives."""
        rows, row = self._rows(split, min_length), self._length_indexes[split][rank]
        if rows is self._indexes[split]:
            row = rows[bisect.bisect_left(rows["ordinal"], row["ordinal"])]
        return int(row["start"])

    def _stored_ids(self, split: str, rank: int, start: int, stop: int) -> np.ndarray:
        row = self._length_indexes[split][rank]
        begin, end = (int(row["offset"]) + n * self._dtype.itemsize for n in (start, stop))
        shard = self.manifest.splits[split].shards[row["shard"]]
        return np.frombuffer(self._read_pieces(shard, [begin], [end])[0], self._dtype)

    def _rows(self, split: str, min_length: int) -> np.ndarray:
        by_length = self._length_indexes[split]
        if len(by_length) == 0 or min_length <= int(by_length[-1]["length"]):
            return self._indexes[split]
        return at_least(by_length, min_length)

    def _read_pieces(
        self, shard: StoredFile, begins: list[int], ends: list[int]
    ) -> list[memoryview]:
        """Read nearby byte ranges in one call, since each call to a shared file system is slow."""
        gaps = (begin - end for begin, end in zip(begins[1:], ends, strict=False))
        edges = [0, *(n for n, gap in enumerate(gaps, 1) if not 0 <= gap <= MAX_GAP), len(begins)]
        pieces = []
        try:
            with (self.path / shard.name).open("rb") as file:
                for low, high in itertools.pairwise(edges):
                    base = file.seek(begins[low])
                    data = memoryview(file.read(ends[high - 1] - base))
                    if base + len(data) < ends[high - 1]:
                        raise self._damaged(shard, "is cut off")
                    pieces += [data[begins[n] - base : ends[n] - base] for n in range(low, high)]
        except OSError as error:
            raise self._damaged(shard, f"cannot be read ({error.strerror})") from None
        return pieces

    def _map(self, split: Split, file: StoredFile) -> np.ndarray:
        index = np.empty(0, INDEX_ROW)
        if file.size >= INDEX_ROW.itemsize:  # an empty file cannot be mapped
            try:
                rows = file.size // INDEX_ROW.itemsize
                index = np.asarray(np.memmap(self.path / file.name, INDEX_ROW, "r", shape=rows))
            except OSError as error:
                raise self._damaged(file, f"cannot be read ({error.strerror})") from None
        if (len(index), _tokens(index)) != (split.documents, split.tokens):
            raise self._damaged(file, "does not agree with the manifest's counts")
        return index

    def _check_size(self, file: StoredFile) -> None:
        try:
            size = (self.path / file.name).stat().st_size
        except FileNotFoundError:
            raise self._damaged(file, "is missing") from None
        except OSError as error:
            raise self._damaged(file, f"cannot be read ({error.strerror})") from None
        if size != file.size:
            problem = "is cut off" if size < file.size else "was changed"
            raise self._damaged(file, f"{problem}: it has {size:,} bytes, not {file.size:,}")

    def _damaged(self, file: StoredFile, problem: str) -> DataError:
        return DataError(f"{self.path / file.name} {problem}. Copy or prepare the data set again.")


def _tokens(rows: np.ndarray) -> int:
    return int(rows[-1]["start"] + rows[-1]["length"]) if len(rows) else 0
