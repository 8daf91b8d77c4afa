"""Detect a file's format, by its content first and its name second, and pick the reader."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath

from data_prep.plain_text import as_text

from .archives import read_tar
from .chats import content_of
from .columnar import read_arrow, read_parquet, row_groups
from .json_lines import NOT_BLANK, lines_before, parse, read_json_lines
from .json_values import read_json_values
from .megatron import index_of, read_megatron
from .records import Bad, BadFileError, InputStream, Record
from .streams import COMPRESSED_SUFFIXES, decompressor, open_bytes, read_lines, read_whole
from .tables import read_table

Reader = Callable[[InputStream], Iterator[Record]]

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl", ".json"}
_NOT_TEXT = {
    suffix: kind
    for kind, suffixes in {
        "a spreadsheet": ".xls .xlsx .ods",
        "an archive other than tar": ".zip .7z .rar .warc .wet",
        "compressed with LZ4": ".lz4",
        "a formatted document": ".pdf .doc .docx .odt .rtf .epub",
        "half of a Megatron data set, whose .bin and .idx must be local files side by side": ".idx",
        "a binary file": ".bin .npy .npz .pt .pkl .safetensors .pyc .so .png .jpg .jpeg .gif",
    }.items()
    for suffix in suffixes.split()
}
_SIGNATURES = {
    b"%PDF-": "a PDF document",
    b"PK\x03\x04": "a zip archive",
    b"version https://git-lfs": "a Git LFS pointer to a file that was not downloaded",
}
_HEAD_BYTES = 4096
_MAX_ARCHIVE_DEPTH = 3


def read_records(stream: InputStream, depth: int = 0) -> Iterator[Record]:
    try:
        yield from _choose_reader(stream, depth)(stream)
    except BadFileError as error:
        yield error.bad


def max_parts(stream: InputStream) -> int:
    """The most parts that the file can be split into, to be read in parallel."""
    with contextlib.suppress(BadFileError), stream.open() as file, as_text(file) as text:
        reader = _choose_reader(stream)
        if reader is read_parquet:
            return max(1, row_groups(stream))
        plain = text.encoding.startswith("utf-8") and not decompressor(file.read(16))
        if reader is read_megatron or (reader is read_json_lines and plain):
            return stream.size
    return 1


def locate(bad: Bad, stream: InputStream) -> Bad:
    """Renumber `bad` from the start of the file instead of its part. This reads up to the part."""
    if stream.part and bad.unit == "line" and bad.number:
        return bad._replace(number=bad.number + lines_before(stream))
    return bad


def _choose_reader(stream: InputStream, depth: int = 0) -> Reader:
    if index_of(stream):
        return read_megatron
    name = stream.name.lower()
    suffix = PurePath(
        name.rpartition(".")[0] if name.endswith(COMPRESSED_SUFFIXES) else name
    ).suffix
    head = _head(stream)
    kind = next((x for signature, x in _SIGNATURES.items() if head.startswith(signature)), None)
    if kind := kind or _NOT_TEXT.get(suffix):
        raise BadFileError(
            Bad("not_text", f"it is {kind}. Convert it, or leave it out of the inputs.")
        )
    if head.startswith(b"PAR1\x15") or suffix in (".parquet", ".pq"):
        return read_parquet
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")) or suffix in (".arrow", ".feather"):
        return read_arrow
    if depth < _MAX_ARCHIVE_DEPTH and (
        re.match(rb"ustar( +)?\0", head[257:]) or suffix in (".tar", ".tgz")
    ):
        return partial(read_tar, read=partial(read_records, depth=depth + 1))
    if suffix in (".csv", ".tsv"):
        return partial(read_table, delimiter="," if suffix == ".csv" else "\t")

    first = _first_character(head)
    if suffix not in _JSON_SUFFIXES:
        likely = first == "{" or (not suffix and b'\n{"' in head)
        return read_json_lines if likely and _looks_like_json_lines(stream) else read_whole
    if first == "[":
        return read_json_values
    line = next(iter(_first_lines(stream, 1)), "").strip()
    spans_lines = line == "{" or (
        suffix == ".json" and not line.endswith("}") and not _looks_like_json_lines(stream)
    )
    return read_json_values if spans_lines else read_json_lines


def _head(stream: InputStream) -> bytes:
    """The first decompressed bytes. Errors are left to the reader, which can name the line."""
    with contextlib.suppress(BadFileError), open_bytes(stream) as binary:
        return binary.read(_HEAD_BYTES)
    return b""


def _first_character(head: bytes) -> str:
    """The first character that is not blank, if any."""
    text = as_text(io.BufferedReader(io.BytesIO(head)))
    text.reconfigure(errors="ignore")  # `head` may end in the middle of a character
    found = NOT_BLANK.search(text.read())
    return found[0] if found else ""


def _first_lines(stream: InputStream, count: int) -> list[str]:
    """The first lines that are not blank."""
    with contextlib.closing(read_lines(stream)) as lines:
        return [line.rstrip() for line in itertools.islice(filter(NOT_BLANK.search, lines), count)]


def _looks_like_json_lines(stream: InputStream) -> bool:
    """Whether the first lines are JSON records, even if the very first is broken."""
    found = {}
    for number, line in enumerate(_first_lines(stream, 3)):
        with contextlib.suppress(ValueError, RecursionError):
            if line.startswith("{"):
                found[number] = parse(line)
    return len(found) > 1 or not isinstance(content_of(found.get(0), stream.text_key, 1), Bad)
