"""The bytes of a webdataset shard.

Each sample's headers come from a cached template, made by `tarfile` and numpy. webdataset's own
writer is slower than tokenizing for short documents, and imports torch.
"""

import functools
import io
import tarfile

import numpy as np

NPY_HEADER = 128
DATA_OFFSET = tarfile.BLOCKSIZE + NPY_HEADER  # of the first token, within a sample
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
_KEY_DIGITS = 12
_CHECKSUM = slice(148, 154)


def sample_bytes(lengths: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The bytes that documents of these lengths take in a shard, with headers and padding."""
    return -(-(DATA_OFFSET + lengths * dtype.itemsize) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE


def sample_key(ordinal: int) -> bytes:
    """The bytes that a sample begins with."""
    return b"%0*d" % (_KEY_DIGITS, ordinal)


def sample(ordinal: int, tokens: bytes, dtype: np.dtype) -> bytes:
    """The tar member `<ordinal>.npy`."""
    before, checksum, after, padding = _template(len(tokens), dtype.str)
    key = sample_key(ordinal)
    return b"".join((key, before, b"%06o" % (checksum + sum(key)), after, tokens, padding))


@functools.lru_cache(maxsize=1 << 13)
def _template(size: int, dtype: str) -> tuple[bytes, int, bytes, bytes]:
    member = tarfile.TarInfo("0" * _KEY_DIGITS + ".npy")
    member.size, member.mode = NPY_HEADER + size, 0o444
    header, array = member.tobuf(tarfile.USTAR_FORMAT), io.BytesIO()
    shape = (size // np.dtype(dtype).itemsize,)
    np.lib.format.write_array_header_1_0(
        array, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    assert array.tell() == NPY_HEADER
    return (
        header[_KEY_DIGITS : _CHECKSUM.start],
        int(header[_CHECKSUM], 8) - sum(header[:_KEY_DIGITS]),
        header[_CHECKSUM.stop :] + array.getvalue(),
        bytes(-member.size % tarfile.BLOCKSIZE),
    )
