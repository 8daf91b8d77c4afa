"""The bytes of a webdataset shard.

Each sample's headers come from a cached template, made by `tarfile` and numpy. webdataset's own
writer is slower than tokenizing for short documents, and imports torch.
"""

import functools
import io
import tarfile
from typing import Any

import numpy as np

NPY_HEADER = 128
DATA_OFFSET = tarfile.BLOCKSIZE + NPY_HEADER  # of the first token, within a sample
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
FLAG = np.dtype(bool)  # whether a token is a target
_SUFFIXES = {"u": ".npy", "b": ".targets.npy"}  # by the kind of the array
_KEY_DIGITS = 12
_CHECKSUM = slice(148, 154)


def member_bytes(lengths: Any, dtype: np.dtype) -> Any:
    """The bytes that arrays of these lengths take in a shard, with headers and padding."""
    return -(-(DATA_OFFSET + lengths * dtype.itemsize) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE


def sample_key(ordinal: int) -> bytes:
    """The bytes that a sample begins with."""
    return b"%0*d" % (_KEY_DIGITS, ordinal)


def member(ordinal: int, array: bytes, dtype: np.dtype) -> bytes:
    """The tar member `<ordinal>.npy` for token ids, or `<ordinal>.targets.npy` for flags."""
    before, checksum, after, padding = _template(len(array), dtype.str)
    key = sample_key(ordinal)
    return b"".join((key, before, b"%06o" % (checksum + sum(key)), after, array, padding))


@functools.lru_cache(maxsize=1 << 13)
def _template(size: int, dtype: str) -> tuple[bytes, int, bytes, bytes]:
    info = tarfile.TarInfo("0" * _KEY_DIGITS + _SUFFIXES[np.dtype(dtype).kind])
    info.size, info.mode = NPY_HEADER + size, 0o444
    header, array = info.tobuf(tarfile.USTAR_FORMAT), io.BytesIO()
    shape = (size // np.dtype(dtype).itemsize,)
    np.lib.format.write_array_header_1_0(
        array, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    assert array.tell() == NPY_HEADER
    return (
        header[_KEY_DIGITS : _CHECKSUM.start],
        int(header[_CHECKSUM], 8) - sum(header[:_KEY_DIGITS]),
        header[_CHECKSUM.stop :] + array.getvalue(),
        bytes(-info.size % tarfile.BLOCKSIZE),
    )
