"""Write the checksums that let a reader verify a few bytes of a file without the rest of it."""

import hashlib
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from data_prep.atomic import atomic_file
from data_prep.shards.manifest import CHECKSUMS, StoredFile

BLOCK = 4096  # bytes; a page, which is the least that a read takes from a disk anyway
CHECKSUM = np.dtype("<u4")


def block_checksums(data: bytes) -> list[int]:
    view = memoryview(data)
    return [zlib.crc32(view[n : n + BLOCK]) for n in range(0, len(data), BLOCK)]


def hash_file(folder: Path, name: str, scratch: Path) -> StoredFile:
    """Describe a file, and leave its blocks' checksums in `scratch` for `join_checksums`."""
    hashed = hashlib.sha256()
    with (folder / name).open("rb") as file, (scratch / f"{name}.crc32").open("wb") as checksums:
        while data := file.read(256 * BLOCK):
            hashed.update(data)
            checksums.write(np.array(block_checksums(data), CHECKSUM).tobytes())
        return StoredFile(name, file.tell(), hashed.hexdigest())


def join_checksums(folder: Path, files: Iterable[StoredFile], scratch: Path) -> StoredFile:
    with atomic_file(folder / CHECKSUMS, scratch) as joined:
        for file in files:
            with (scratch / f"{file.name}.crc32").open("rb") as checksums:
                shutil.copyfileobj(checksums, joined)
    return StoredFile.describe(folder, CHECKSUMS)
