"""Parquet, which can be split by row group, and Arrow. Only the needed columns are read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import records
from .chats import answer_fields, content_of
from .records import (
    Bad,
    BadFileError,
    InputStream,
    Record,
    matching_keys,
    missing_key_message,
    over_limit,
)

_BATCH_BYTES, _BATCH_ROWS = 1 << 24, 256
_MAX_COMPRESSION_RATIO = 100  # real text compresses less than this
_MAX_SCANNED_BYTES = 1 << 25
_FRAME_MAGIC = (0xFD2FB528, 0x184D2204)  # of zstd and LZ4


def row_groups(stream: InputStream) -> int:
    import pyarrow.parquet

    with _open_table(stream, "Parquet") as file:
        return pyarrow.parquet.read_metadata(file).num_row_groups


def read_parquet(stream: InputStream) -> Iterator[Record]:
    import pyarrow.parquet

    with _open_table(stream, "Parquet") as file:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        names, number = _columns(table.schema_arrow.names, stream.text_key), 1
        paths = tuple(f"{name}." for name in names)
        own = stream.part_range(table.num_row_groups)
        for index in range(own.stop):
            group = table.metadata.row_group(index)
            if stream.name.endswith("_metadata") and group.column(0).file_path:
                problem = "it only describes other Parquet files. Leave it out of the inputs."
                raise BadFileError(Bad("not_text", problem))
            if index in own and group.num_rows:
                chunks = map(group.column, range(group.num_columns))
                ours = [x for x in chunks if f"{x.path_in_schema}.".startswith(paths)]
                size = sum(chunk.total_uncompressed_size for chunk in ours)
                stored = sum(chunk.total_compressed_size for chunk in ours)
                if size > 4 * records.MAX_RECORD * group.num_rows or _is_bomb(size, stored):
                    raise BadFileError(over_limit(number, "a row from row"))
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // (1 + size))
                batches = table.iter_batches(rows, [index], names, use_threads=False)
                yield from _records(batches, names, stream.text_key, number)
            number += group.num_rows


def read_arrow(stream: InputStream) -> Iterator[Record]:
    """Yield the records of an Arrow IPC file (Feather), or of a stream as `datasets` writes."""
    import pyarrow

    with _open_table(stream, "Arrow") as file:
        if stream.size <= _MAX_SCANNED_BYTES and _is_bomb(
            _largest_buffer(file.read()), stream.size
        ):
            raise BadFileError(over_limit())
        file.seek(0)
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        names = _columns(reader.schema.names, stream.text_key)
        slices = (x.slice(n, _BATCH_ROWS) for x in batches for n in range(0, len(x), _BATCH_ROWS))
        yield from _records(slices, names, stream.text_key, 1)
        if is_stream and file.read(1):  # pyarrow takes zeros, as from a broken copy, for the end
            raise pyarrow.ArrowInvalid("more bytes follow the end of its rows")


def _records(batches: Any, names: list[str], text_key: str, number: int) -> Iterator[Record]:
    for batch in batches:
        is_all_text = matching_keys(names[:1], text_key) and not batch.column(names[0]).null_count
        needed = names[:1] if is_all_text else names
        for row in zip(*(_values(batch.column(name)) for name in needed), strict=True):
            yield content_of(dict(zip(needed, row, strict=True)), text_key, number, "row")
            number += 1


def _values(column: Any) -> list[Any]:
    import pyarrow

    if column.type in (pyarrow.string(), pyarrow.large_string()):
        column = column.cast(pyarrow.large_binary())  # so that bad UTF-8 fails only its row
    return column.to_pylist()


def _columns(names: list[str], key: str) -> list[str]:
    """The columns to read: any text column, and then those of records with answers."""
    text = matching_keys(names, key) or matching_keys(names, key.partition(".")[0])
    found = [*text, *(x for x in answer_fields(names, key).values() if names.count(x) == 1)]
    if not found or len(text) > 1 or names.count(found[0]) > 1:
        raise BadFileError(
            Bad("no_text", missing_key_message(key, names, "the table needs one column"))
        )
    return found


def _is_bomb(size: int, stored: int) -> bool:
    """Spot a decompression bomb before reading: pyarrow inflates a whole page or buffer at once."""
    return size > max(4 * records.MAX_RECORD, _MAX_COMPRESSION_RATIO * stored)


def _largest_buffer(content: bytes) -> int:
    """The largest decompressed size that a buffer of an Arrow file declares.

    A compressed buffer is 8-byte aligned, and holds that size followed by a zstd or LZ4 frame.
    """
    words = np.frombuffer(content, "<u8", len(content) // 8)
    sizes = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAME_MAGIC)]
    return int(sizes[sizes < 1 << 40].max(initial=0))


@contextlib.contextmanager
def _open_table(stream: InputStream, kind: str) -> Iterator[Any]:
    import pyarrow

    with stream.open() as file:
        try:
            yield file
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            cause = str(error).partition("\n")[0].rstrip(". ")
            problem = f"not a whole {kind} file ({cause}). Copy or download it again."
            raise BadFileError(Bad("damaged", problem)) from None
