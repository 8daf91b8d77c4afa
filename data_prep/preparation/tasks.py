"""Divide the inputs into tasks, and read a task. The data set does not depend on the division."""

import contextlib
import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from data_prep import builtin
from data_prep.errors import DataError
from data_prep.readers import InputStream, Record, max_parts, read_records
from data_prep.sources import remote
from data_prep.sources.inputs import InputFile, is_path, local_file

# The task size is a power of two in this range, chosen to give 64 to 128 tasks. Then a killed job
# loses little work, and the task files are few.
MIN_TASK_BYTES, MAX_TASK_BYTES = 1 << 22, 1 << 30
_MIN_FILE_BYTES = 4096  # opening a file takes about as long as reading this much


class Part(NamedTuple):
    """Part `number` of the `total` that a file is split into."""

    file: InputFile
    number: int
    total: int

    @property
    def size(self) -> int:
        return self.file.size // self.total


class TokenizeTask(NamedTuple):
    parts: list[Part]
    size: int


def plan_tasks(files: Sequence[InputFile], text_key: str) -> list[TokenizeTask]:
    total = sum(max(file.size, _MIN_FILE_BYTES) for file in files)
    limit = min(max(1 << (total >> 7).bit_length(), MIN_TASK_BYTES), MAX_TASK_BYTES)
    groups: list[list[Part]] = []
    room = 0
    for file in files:
        count = -(-file.size // limit) if not remote.is_url(file.location) else 1
        if count > 1 and is_path(file.location):
            with _explaining_read_errors(file):
                count = min(
                    count, max_parts(_input_stream(Part(file, 0, 1), file.location, text_key))
                )
        for part in (Part(file, number, max(count, 1)) for number in range(max(count, 1))):
            cost = max(part.size, _MIN_FILE_BYTES)
            if cost > room:
                groups.append([])
                room = limit
            groups[-1].append(part)
            room -= cost
    return [TokenizeTask(parts, sum(part.size for part in parts)) for parts in groups]


def digest(files: Iterable[InputFile]) -> str:
    """A hash of the files' paths, sizes and versions, in order."""
    hashed = hashlib.sha256()
    for file in files:
        place = os.path.realpath(file.location) if is_path(file.location) else file.location
        hashed.update(ascii((place, file.size, file.version)).encode())
    return hashed.hexdigest()


def read_task(
    task: TokenizeTask, text_key: str, scratch: Path | None, advance: Callable[[int], object]
) -> Generator[tuple[InputStream, Record], None, None]:
    """Yield a task's records. `advance` gets byte counts, which add up to the task's size."""
    for part in task.parts:
        progress = _PartProgress(part.size, advance)
        if builtin.is_builtin(part.file.location):
            yield from _generate(part, progress.add)
        else:
            with _local_copy(part.file, scratch) as path, _explaining_read_errors(part.file):
                stream = _input_stream(part, path, text_key, progress.add)
                for record in read_records(stream):
                    yield stream, record
        progress.add(part.size)


def _generate(part: Part, count: Callable[[int], object]) -> Iterator[tuple[InputStream, Record]]:
    corpus = builtin.parse_generated(part.file.location)
    stream = InputStream(part.file.name, part.file.size, io.BytesIO, "", part.number, part.total)
    for text in corpus.texts(stream.part_range(corpus.documents)):
        count(corpus.length)
        yield stream, text


def _input_stream(
    part: Part, path: str, text_key: str, count: Callable[[int], object] = lambda _: None
) -> InputStream:
    class CountingFile(io.FileIO):
        def readinto(self, buffer: Any) -> int:
            size = super().readinto(buffer) or 0
            count(size)
            return size

    def open_file() -> BinaryIO:
        return io.BufferedReader(CountingFile(path), 1 << 16)

    size = Path(path).stat().st_size
    return InputStream(part.file.name, size, open_file, text_key, part.number, part.total)


class _PartProgress:
    """Caps the reported bytes at the part's size, because a reader may read some bytes twice."""

    def __init__(self, size: int, advance: Callable[[int], object]) -> None:
        self._left, self._advance = size, advance

    def add(self, size: int) -> None:
        size = min(size, self._left)
        self._left -= size
        self._advance(size)


@contextlib.contextmanager
def _local_copy(file: InputFile, scratch: Path | None) -> Iterator[str]:
    if remote.is_url(file.location):
        with tempfile.NamedTemporaryFile(dir=scratch, prefix="download-") as copy:
            remote.download(file.location, file.size, Path(copy.name))
            yield copy.name
    else:
        yield file.location
        with _explaining_read_errors(file):
            if local_file(file.location) != file:
                raise DataError(
                    f"{file.name} changed while it was read. Run again once it is still."
                )


@contextlib.contextmanager
def _explaining_read_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {file.name}: {error.strerror or error}.") from None
