"""The last step of preparation: join the task files into shards, indexes and the manifest."""

import dataclasses
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_prep.atomic import atomic_file
from data_prep.pool import ProgressCallback, run_jobs
from data_prep.preparation.selection import OUTCOMES, Selection, find_duplicates, outcomes
from data_prep.preparation.task_file import TaskFile
from data_prep.shards.checksums import hash_file, join_checksums
from data_prep.shards.length_index import write_length_index
from data_prep.shards.manifest import INDEX_ROW, SPLITS, Answers, Manifest, Split, StoredFile
from data_prep.shards.writer import DATA_OFFSET, END_OF_ARCHIVE, FLAG, member, member_bytes
from data_prep.tokenization.tokenizer import DocumentTokenizer

SHARD_BYTES = 1 << 30  # large, because clusters limit file counts; no document is split
_LOCATION = np.dtype([(name, "<i8") for name in ("ordinal", "task", "offset", "length")])
_LOCATIONS_AT_ONCE = 1 << 12
_NEGATED = bytes.maketrans(b"\0\1", b"\1\0")


class _Shard(NamedTuple):
    name: str
    locations: Path  # a file of _LOCATION rows: where the split's documents are in the task files
    documents: range
    size: int


def assemble(
    tasks: Sequence[TaskFile],
    folder: Path,
    tokenizer: DocumentTokenizer,
    selection: Selection,
    made_from: dict[str, Any],
    chat_template: str,
    workers: int,
) -> Manifest:
    """Write the shards, indexes and tokenizer into `folder`. Shards already there are kept."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        if selection.deduplicate:
            find_duplicates(tasks, scratch / "duplicates")
        indexes, counts = _index(tasks, scratch, tokenizer, selection)
        if not counts["train"]:  # a tiny corpus was all held out: train on it instead
            everything = dataclasses.replace(selection, validation_share=0)
            indexes, counts = _index(tasks, scratch, tokenizer, everything)

        shards = [shard for index in indexes for shard in index.shards]
        jobs = [partial(_write_shard, x, folder, scratch, tasks, tokenizer) for x in shards]
        written = iter(run_jobs(jobs, workers, "write shards", sum(x.size for x in shards)))
        splits = {x.split: x.finish(folder, [next(written) for _ in x.shards]) for x in indexes}
        stored_tokenizer = tokenizer.save(folder, chat_template)

        skipped = Counter({outcome: n for outcome, n in counts.items() if outcome not in SPLITS})
        for task in tasks:
            skipped.update(task.skipped)
        read = skipped.total() + sum(split.documents for split in splits.values())
        reasons = {reason: count for reason, count in sorted(skipped.items()) if count}
        made = Manifest(tokenizer.dtype.name, stored_tokenizer, splits, read, reasons, made_from)
        checksums = join_checksums(folder, made.indexes_and_shards(), scratch)
    return dataclasses.replace(made, checksums=checksums)


class _SplitIndex:
    """Assigns a split's documents to shards and offsets, without reading their tokens."""

    def __init__(
        self, split: str, scratch: Path, tasks: Sequence[TaskFile], tokenizer: DocumentTokenizer
    ) -> None:
        self.split, self._tokenizer, self.documents, self.tokens = split, tokenizer, 0, 0
        self._tasks, self._has_flags = tasks, has_flags(tasks)
        self._rows, self._locations = scratch / f"{split}.index", scratch / f"{split}.locations"
        self.shards: list[_Shard] = []
        for path in (self._rows, self._locations):
            path.write_bytes(b"")

    def add(self, locations: np.ndarray) -> None:
        while len(locations):
            if not self.shards or self.shards[-1].size >= SHARD_BYTES:
                name, first = f"{self.split}-{len(self.shards):06d}.tar", self.documents
                self.shards.append(_Shard(name, self._locations, range(first, first), 0))
            shard, lengths = (
                self.shards[-1],
                locations["length"] + len(self._tokenizer.prefix_ids) + 1,
            )
            sizes = member_bytes(lengths, self._tokenizer.dtype)
            sizes += self._has_flags * member_bytes(lengths, FLAG)
            starts = shard.size + sizes.cumsum() - sizes
            count = int(np.searchsorted(starts, SHARD_BYTES))
            rows = np.empty(len(locations), INDEX_ROW)
            rows["start"], rows["length"] = self.tokens + lengths.cumsum() - lengths, lengths
            rows["shard"], rows["offset"] = len(self.shards) - 1, starts + DATA_OFFSET
            rows["ordinal"] = locations["ordinal"]
            for path, values in ((self._rows, rows), (self._locations, locations)):
                with path.open("ab") as file:
                    file.write(values[:count].tobytes())
            self.documents += count
            self.tokens += int(lengths[:count].sum())
            self.shards[-1] = shard._replace(
                documents=range(shard.documents.start, self.documents),
                size=shard.size + int(sizes[:count].sum()),
            )
            locations = locations[count:]

    def finish(self, folder: Path, shards: list[StoredFile]) -> Split:
        by_length = self._rows.with_suffix(".length-index")
        write_length_index(self._rows, by_length)
        index, length_index = (
            hash_file(folder, path.rename(folder / path.name).name, path.parent)
            for path in (self._rows, by_length)
        )
        answers = self._count_answers() if self._has_flags else None
        return Split(self.documents, self.tokens, index, length_index, shards, answers)

    def _count_answers(self) -> Answers:
        count = targets = longest_text = 0
        for shard in self.shards:
            for _, _, flags in _documents(shard, self._tasks, self._tokenizer):
                count, targets = count + flags.count(b"\0\1"), targets + flags.count(1, 1)
                longest_text = longest_text if 0 in flags else max(longest_text, len(flags))
        return Answers(count, targets, longest_text)


def has_flags(tasks: Sequence[TaskFile]) -> bool:
    """Whether the shards store target flags, as they do if any document has answers."""
    return any(task.flags_at is not None for task in tasks)


def _index(
    tasks: Sequence[TaskFile], scratch: Path, tokenizer: DocumentTokenizer, selection: Selection
) -> tuple[list[_SplitIndex], dict[str, int]]:
    indexes = [_SplitIndex(split, scratch, tasks, tokenizer) for split in SPLITS]
    counts, first = np.zeros(len(OUTCOMES), np.int64), 0
    for number, task in enumerate(tasks):
        position = 0
        for rows in task.rows():
            duplicate = None
            if selection.deduplicate:
                duplicate = np.fromfile(scratch / "duplicates", bool, len(rows), offset=first)
            outcome, locations = (
                outcomes(rows, selection, duplicate),
                np.empty(len(rows), _LOCATION),
            )
            locations["ordinal"], locations["task"] = np.arange(first, first + len(rows)), number
            locations["length"] = lengths = rows["length"]
            locations["offset"] = position + lengths.cumsum() - lengths
            for which, index in enumerate(indexes):
                index.add(locations[outcome == which])
            counts += np.bincount(outcome, minlength=len(OUTCOMES))
            first, position = first + len(rows), position + int(lengths.sum())
    return indexes, dict(zip(OUTCOMES, counts.tolist(), strict=True))


def _write_shard(
    shard: _Shard,
    folder: Path,
    scratch: Path,
    tasks: Sequence[TaskFile],
    tokenizer: DocumentTokenizer,
    advance: ProgressCallback,
) -> StoredFile:
    if (folder / shard.name).exists():
        advance(shard.size)
    else:
        with atomic_file(folder / shard.name, folder.parent) as file:
            for content in itertools.chain(_samples(shard, tasks, tokenizer), [END_OF_ARCHIVE]):
                file.write(content)
                advance(len(content))
    return hash_file(folder, shard.name, scratch)


def _samples(
    shard: _Shard, tasks: Sequence[TaskFile], tokenizer: DocumentTokenizer
) -> Iterator[bytes]:
    pending = bytearray()
    for ordinal, ids, flags in _documents(shard, tasks, tokenizer):
        pending += member(ordinal, ids, tokenizer.dtype)
        if flags:
            pending += member(ordinal, flags, FLAG)
        if len(pending) >= 1 << 20:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)


def _documents(
    shard: _Shard, tasks: Sequence[TaskFile], tokenizer: DocumentTokenizer
) -> Iterator[tuple[int, bytes, bytes]]:
    """Each document's ordinal, ids and target flags as they are stored, with the added tokens."""
    dtype, size, is_flagged = tokenizer.dtype, tokenizer.dtype.itemsize, has_flags(tasks)
    prefix, eos = (np.array(x, dtype).tobytes() for x in (tokenizer.prefix_ids, tokenizer.eos_id))
    for number, locations in itertools.groupby(_locations(shard), lambda location: location[1]):
        task, first = tasks[number], sum(x.documents for x in tasks[:number])
        with task.path.open("rb", buffering=1 << 18) as file, task.path.open("rb") as flags_file:
            for ordinal, _, offset, length in locations:
                file.seek(offset * size)
                if task.flags_at is None:
                    flags = b"\1" * (length + 1) if is_flagged else b""
                else:
                    flags_file.seek(task.flags_at + offset + ordinal - first)
                    flags = flags_file.read(length + 1).translate(_NEGATED)
                # BOS is flagged as the first token is, so a document with no prompt has no 0.
                flags = flags[:1] * len(tokenizer.prefix_ids) + flags
                yield ordinal, prefix + file.read(length * size) + eos, flags


def _locations(shard: _Shard) -> Iterator[tuple[int, ...]]:
    for first in shard.documents[::_LOCATIONS_AT_ONCE]:
        count = min(_LOCATIONS_AT_ONCE, shard.documents.stop - first)
        yield from np.fromfile(
            shard.locations, _LOCATION, count, offset=first * _LOCATION.itemsize
        ).tolist()
