"""Reading a prepared data set."""

import heapq
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from data_prep.shards.index import Index, Row
from data_prep.shards.manifest import (
    SPLITS,
    TOKENIZER_FOLDER,
    Answers,
    Manifest,
    StoredFile,
    token_dtype,
)
from data_prep.shards.stored_files import StoredFiles
from data_prep.shards.writer import DATA_OFFSET, FLAG, member_bytes, sample_key

_Piece = tuple[int, int, int, int, int]  # a row's shard, offset and ordinal; a range of its tokens


class Dataset:
    """A prepared data set. Each split is one stream of tokens, its documents in input order.

    Whatever is read is verified, and damage raises `DataError`. No shard stays open between calls,
    so any number of shards, threads and forks is safe.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.manifest = Manifest.load(self.path)
        self._files = files = StoredFiles(self.path, self.manifest)
        tokenizer = self.manifest.tokenizer
        self.vocab_size: int = tokenizer.vocab_size
        self.bos_id: int | None = tokenizer.prefix_ids[0] if tokenizer.prefix_ids else None
        self.eos_id: int = tokenizer.eos_id
        self.fingerprint: str = self.manifest.fingerprint()
        self.tokenizer_dir: Path = self.path / TOKENIZER_FOLDER
        # If so, only some tokens are targets.
        self.has_answers: bool = self.manifest.splits["train"].answers is not None
        self._dtype = token_dtype(self.manifest.dtype)
        splits, size = self.manifest.splits.items(), self._dtype.itemsize
        self._indexes = {name: Index(files, x.index, x, size) for name, x in splits}
        self._length_indexes = {name: Index(files, x.length_index, x, size) for name, x in splits}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # Pickle only the path, so that another process maps the indexes instead of copying them.
        return type(self), (self.path,)

    def tokens(self, split: str, min_length: int = 0) -> int:
        """The length of the stream that `read` gives, the added special tokens included."""
        index, count = self._stream(split, min_length)
        return index.tokens(count)

    def count(self, split: str, min_length: int = 0) -> int:
        """The number of documents in the stream that `read` gives."""
        return self._stream(split, min_length)[1]

    def answers(self, split: str) -> Answers:
        """The counts of a split's answers and targets. Plain text has no answers."""
        own = self.manifest.splits[split]
        longest = self.length(split, 0) if own.documents else 0
        return own.answers or Answers(0, own.tokens - own.documents, longest)

    def read(
        self, split: str, start: int, stop: int, min_length: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Token ids and their documents' numbers within the stream, both int64 [stop − start].

        The stream has the documents of `min_length` tokens or more, BOS and EOS included. If that
        leaves any document out, the stream is ordered longest first.
        """
        index, count = self._stream(split, min_length)
        if not 0 <= start <= stop <= index.tokens(count):
            raise IndexError(f"{start}:{stop} is outside {split}'s {index.tokens(count)} tokens")
        if start == stop:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        first = index.search("start", start, count) - 1
        end = index.search("start", stop - 1, min(count, first + stop - start), first)
        rows = index.rows(first, end)
        begins = np.maximum(start - rows["start"], 0)
        ends = np.minimum(rows["length"], stop - rows["start"])
        columns = (rows["shard"], rows["offset"], rows["ordinal"], begins, ends)
        ids = self._ids(index, list(zip(*(x.tolist() for x in columns), strict=True)))
        return ids, np.repeat(np.arange(first, end, dtype=np.int64), ends - begins)

    def locate(self, split: str, number: int, min_length: int = 0) -> tuple[int, int, int]:
        """The ordinal, start in the stream and length of the document that `read` numbers so."""
        row = self._stream(split, min_length)[0].row(int(number))
        return row.ordinal, row.start, row.length

    def documents(self) -> Iterator[np.ndarray]:
        """The ids of each document of both splits in input order, without the added tokens."""
        return itertools.starmap(self._text_ids, self._rows())

    def targets(self) -> Iterator[np.ndarray]:
        """For each of `documents`, which ids and whether its EOS are targets. Needs answers."""
        prefix = len(self.manifest.tokenizer.prefix_ids)
        return (self._flags(index, row, prefix, row.length) for index, row in self._rows())

    def longest_first(self, split: str) -> Iterator[np.ndarray]:
        """The ids of each document of a split that has no prompt, without the added tokens."""
        index = self._length_indexes[split]
        for row in index if self.answers(split).longest_text else ():
            if not self.has_answers or self._flags(index, row, 0, row.length).all():
                yield self._text_ids(index, row)

    def length(self, split: str, rank: int) -> int:
        """A document's tokens, the added ones included. The longest document has `rank` 0."""
        return self._length_indexes[split].row(rank).length

    def read_document(self, split: str, rank: int, start: int, stop: int) -> np.ndarray:
        """A range of the ids of the document with this `rank` by length, as int64."""
        index = self._length_indexes[split]
        row = index.row(rank)
        return self._ids(index, [(row.shard, row.offset, row.ordinal, start, stop)])

    def read_targets(self, split: str, rank: int, start: int, stop: int) -> np.ndarray:
        """Which tokens of `read_document`'s range are targets. Needs `has_answers`."""
        index = self._length_indexes[split]
        return self._flags(index, index.row(rank), start, stop)

    def document_start(self, split: str, rank: int, min_length: int = 0) -> int:
        """Where the document with this `rank` by length begins in `read`'s stream."""
        (index, count), row = self._stream(split, min_length), self._length_indexes[split].row(rank)
        if index is self._indexes[split]:
            row = index.row(index.search("ordinal", row.ordinal, count, first=1) - 1)
        return row.start

    def _stream(self, split: str, min_length: int) -> tuple[Index, int]:
        """The index that orders the stream, and how many of its first rows are in it."""
        by_length = self._length_indexes[split]
        count = len(by_length)
        if min_length <= 0 or count == 0 or min_length <= by_length.row(count - 1).length:
            return self._indexes[split], count
        return by_length, by_length.search("length", min_length, count, sign=-1)

    def _rows(self) -> Iterator[tuple[Index, Row]]:
        splits = (zip(itertools.repeat(self._indexes[x]), self._indexes[x]) for x in SPLITS)
        return heapq.merge(*splits, key=lambda entry: entry[1].ordinal)

    def _text_ids(self, index: Index, row: Row) -> np.ndarray:
        prefix = len(self.manifest.tokenizer.prefix_ids)
        return self._ids(index, [(row.shard, row.offset, row.ordinal, prefix, row.length - 1)])

    def _flags(self, index: Index, row: Row, start: int, stop: int) -> np.ndarray:
        at = row.offset + member_bytes(row.length, self._dtype)  # in the member after the ids
        (content,) = self._files.read(index.shards[row.shard], [(at + start, at + stop)])
        return np.frombuffer(content, FLAG)

    def _ids(self, index: Index, pieces: Sequence[_Piece]) -> np.ndarray:
        parts = [
            self._read_shard(index, index.shards[number], list(own))
            for number, own in itertools.groupby(pieces, lambda piece: piece[0])
        ]
        return np.frombuffer(b"".join(parts), self._dtype).astype(np.int64)

    def _read_shard(self, index: Index, shard: StoredFile, pieces: list[_Piece]) -> bytes:
        files, size = self._files, self._dtype.itemsize
        ranges = [(at + start * size, at + stop * size) for _, at, _, start, stop in pieces]
        if files.is_exact(shard) and files.is_exact(index.file):
            return b"".join(files.read(shard, ranges))

        # With no checksums, what can be told is whether each sample has its key, and real ids.
        keys = [(at - DATA_OFFSET, sample_key(ordinal)) for _, at, ordinal, _, _ in pieces]
        both = zip(((at, at + len(key)) for at, key in keys), ranges, strict=True)
        found = files.read(shard, list(itertools.chain.from_iterable(both)))
        content, is_misplaced = b"".join(found[1::2]), found[::2] != [key for _, key in keys]
        if is_misplaced or np.frombuffer(content, self._dtype).max(initial=0) >= self.vocab_size:
            files.verify_whole(shard)
        if is_misplaced:
            raise files.damaged(index.file, f"does not agree with {shard.name}")
        return content
