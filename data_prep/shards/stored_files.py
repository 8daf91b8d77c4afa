"""Read a data set's files, and verify just the blocks that are read.

An older data set has no checksums of blocks, only each file's SHA-256. There a file is hashed
whole, once, if it is small or if something in it looks wrong.
"""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.shards.checksums import BLOCK, CHECKSUM, block_checksums
from data_prep.shards.manifest import Manifest, StoredFile

MAX_GAP = 1 << 13  # bytes; a gap up to this size is cheaper to read than to seek over
SMALL_FILE = 1 << 25  # bytes; hashing this much takes less than 0.1 s
_ZEROS = bytes(BLOCK)
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p


class StoredFiles:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._checksums_file = folder, manifest.checksums
        self._intact: set[str] = set()  # the files that have been hashed whole
        for file in manifest.files():
            self._check_size(file)
        for file in manifest.tokenizer.files:
            self.verify_whole(file)
        self._checksums: dict[str, np.ndarray] = {}
        if manifest.checksums:
            rest = self.map(manifest.checksums, CHECKSUM)
            for file in manifest.indexes_and_shards():
                blocks = -(-file.size // BLOCK)
                self._checksums[file.name], rest = rest[:blocks], rest[blocks:]

    def read(self, file: StoredFile, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Read and verify byte ranges. Nearby ones share a call, which is slow on a shared disk."""
        gaps = (begin - end for (_, end), (begin, _) in itertools.pairwise(ranges))
        edges = [0, *(n for n, gap in enumerate(gaps, 1) if not 0 <= gap <= MAX_GAP), len(ranges)]
        pieces = []
        with self._reading(file), open(f"{self._folder}/{file.name}", "rb") as opened:  # noqa: PTH123
            for low, high in itertools.pairwise(edges):
                base = opened.seek(ranges[low][0] // BLOCK * BLOCK)
                size = min(file.size, -(-ranges[high - 1][1] // BLOCK) * BLOCK) - base
                if len(data := opened.read(size)) < size:
                    raise self.damaged(file, "is cut off")
                self.verify_blocks(file, base // BLOCK, data)
                pieces += [data[begin - base : end - base] for begin, end in ranges[low:high]]
        return pieces

    def map(self, file: StoredFile, dtype: np.dtype) -> np.ndarray:
        """The file's content, which the caller must pass to `verify_blocks` as it uses it."""
        if file.size < dtype.itemsize:  # an empty file cannot be mapped
            return np.empty(0, dtype)
        with self._reading(file):
            content = _mapped(self._folder / file.name, file.size)
        return np.frombuffer(content, dtype, file.size // dtype.itemsize)

    def verify_blocks(self, file: StoredFile, first: int, data: bytes) -> None:
        """Raise if `data`, the file's whole blocks from number `first` on, is damaged."""
        if self._checksums_file:
            found = block_checksums(data)
            stored = self._checksums[file.name][first : first + len(found)].tolist()
            if found != stored:
                self.verify_whole(self._checksums_file)  # so as to name the right file
                block = first + next(n for n, x in enumerate(found) if [x] != stored[n : n + 1])
                raise self.damaged(file, f"fails its checksum near byte {block * BLOCK:,}")
        elif file.size <= SMALL_FILE or _has_empty_block(data):
            self.verify_whole(file)

    def verify_whole(self, file: StoredFile) -> None:
        if file.name not in self._intact:
            with self._reading(file):
                if StoredFile.describe(self._folder, file.name) != file:
                    raise self.damaged(file, "fails its checksum")
            self._intact.add(file.name)

    def is_exact(self, file: StoredFile) -> bool:
        """Whether `verify_blocks` finds any damage to this file, so that no other check helps."""
        return bool(self._checksums_file) or file.name in self._intact

    def damaged(self, file: StoredFile, problem: str) -> DataError:
        return DataError(
            f"{self._folder / file.name} {problem}. Copy or prepare the data set again."
        )

    def _check_size(self, file: StoredFile) -> None:
        with self._reading(file):
            size = (self._folder / file.name).stat().st_size
        if size != file.size:
            problem = "is cut off" if size < file.size else "was changed"
            raise self.damaged(file, f"{problem}: it has {size:,} bytes, not {file.size:,}")

    @contextlib.contextmanager
    def _reading(self, file: StoredFile) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.damaged(file, "is missing") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise DataError(
                    f"cannot open {self._folder / file.name}: {error.strerror}. The data is not at "
                    "fault; raise that limit (see `ulimit -a`)."
                ) from None
            raise self.damaged(file, f"cannot be read ({error.strerror})") from None


def _mapped(path: Path, size: int) -> memoryview:
    """Map a file and close it. Python's `mmap` keeps it open, and a mix may have thousands."""
    length, start = ctypes.c_size_t(size), ctypes.c_long(0)
    with path.open("rb") as file:
        address = _LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    content = (ctypes.c_char * size).from_address(address)
    unmap = weakref.finalize(content, _LIBC.munmap, ctypes.c_void_p(address), length)
    unmap.atexit = False  # a loader's thread may still be reading
    return memoryview(content).toreadonly()


def _has_empty_block(data: bytes) -> bool:
    """Whether a block is all zeros, as after an interrupted copy, or in a run of token 0."""
    return any(data.startswith(_ZEROS, n) for n in range(0, len(data), BLOCK))
