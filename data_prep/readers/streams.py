"""Open an input as bytes or as text, decompressing it if needed."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

from backports import zstd

from data_prep.plain_text import as_text

from . import records
from .multistream import MultiStream
from .records import SURROGATE, Bad, BadFileError, InputStream, over_limit

CHUNK = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}  # for `zstd --long` files
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(
        MultiStream(file, lambda: zstd.ZstdDecompressor(options=_LONG_WINDOWS), tail=False)
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: io.BufferedReader(
        MultiStream(file, bz2.BZ2Decompressor)
    ),
    rb"\xfd7zXZ\0": lambda file: io.BufferedReader(
        MultiStream(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), padding=4)
    ),
}


def decompressor(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """What opens a file that begins with `head`, if it is compressed. Suffixes often lie."""
    return next((x for signature, x in _DECOMPRESSORS.items() if re.match(signature, head)), None)


@contextlib.contextmanager
def open_bytes(stream: InputStream, line: Callable[[], int | None] = lambda: None) -> Iterator[Any]:
    """The decompressed content. `line` returns the current line number, for error messages."""
    with stream.open() as raw:
        file: Any = raw
        head = file.peek(16)
        try:
            if len(head) < 2 and stream.name.lower().endswith(COMPRESSED_SUFFIXES):
                raise EOFError  # an empty download
            yield decompress(file) if (decompress := decompressor(head)) else file
        except EOFError:
            problem = "the compressed file is cut off. Copy or download it again."
            raise BadFileError(Bad("cut_off", problem, line())) from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if getattr(error, "errno", None):  # an I/O error, which --skip-bad must not skip
                raise
            problem = f"the compressed file is damaged ({error}). Copy or download it again."
            raise BadFileError(Bad("damaged", problem, line())) from None


@contextlib.contextmanager
def open_text(stream: InputStream, line: Callable[[], int | None]) -> Iterator[io.TextIOWrapper]:
    """The content, decompressed and decoded. Pass what is read from it to `check_text`."""
    with open_bytes(stream, line) as binary, as_text(binary) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            problem = f"not valid {error.encoding} ({error.reason}). Copy it again, or use UTF-8."
            raise BadFileError(Bad("not_unicode", problem)) from None


def read_lines(stream: InputStream) -> Generator[str, None, None]:
    """Yield the lines, which only CR and LF end. An overlong one is cut to `MAX_RECORD` + 1."""
    number, limit = 1, records.MAX_RECORD
    with open_text(stream, lambda: number) as text:
        while line := text.readline(limit + 1):
            yield line
            while len(line) > limit and not line.endswith(("\n", "\r")):
                line = text.readline(limit + 1)
            number += 1


def check_text(text: str, number: int) -> Bad | None:
    """Refuse text that is too long, binary or not valid Unicode. It begins at line `number`."""
    if len(text) > records.MAX_RECORD:
        return over_limit(number)
    if (place := text.find("\0")) >= 0:
        problem = (
            "a NUL byte, so this is a binary file, or UTF-16 without a byte order mark. Save it "
            "as UTF-8, or leave it out of the inputs."
        )
        return Bad("not_text", problem, number + text.count("\n", 0, place))
    if not text.isascii() and (bad := SURROGATE.search(text)):
        column = bad.start() - text.rfind("\n", 0, bad.start())
        problem = (
            f"not valid UTF-8 or UTF-16 at column {column}. Convert the file, for example with "
            "`iconv -f WINDOWS-1252 -t UTF-8`, or leave it out."
        )
        return Bad("not_unicode", problem, number + text.count("\n", 0, bad.start()))
    return None


def read_whole(stream: InputStream) -> Iterator[str | Bad]:
    """A text file, as one document."""
    chunks: list[str] = []
    size = 0
    with open_text(stream, lambda: None) as text:
        while size <= records.MAX_RECORD and (chunk := text.read(CHUNK)):
            chunks.append(chunk)
            size += len(chunk)
            if "\0" in chunk:
                break
    if size > records.MAX_RECORD:
        yield over_limit()
    else:
        whole = "".join(chunks)
        yield check_text(whole, 1) or whole
