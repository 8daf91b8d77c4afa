"""JSON Lines. An uncompressed UTF-8 file can be split into parts by byte range."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

from .chats import content_of
from .records import Bad, InputStream, Record
from .streams import CHUNK, check_text, read_lines

NOT_BLANK = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have BOMs in the middle


def read_json_lines(stream: InputStream) -> Iterator[Record]:
    """Yield a part's records. Lines count from its start; add `lines_before` for the file's."""
    for number, line in enumerate(read_lines(_part_stream(stream)), 1):
        if bad := check_text(line, number):
            yield bad
        elif NOT_BLANK.search(line):
            try:
                yield content_of(parse(line), stream.text_key, number)
            except (ValueError, RecursionError) as error:
                yield broken_json(error, number)


def lines_before(stream: InputStream) -> int:
    with stream.open() as file:
        left, count = _line_start(file, stream.part_range(stream.size).start), 0
        file.seek(0)
        while chunk := file.read(min(left, CHUNK)):
            left, count = left - len(chunk), count + chunk.count(b"\n")
    return count


def parse(line: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        # orjson refuses NaN, which json.dumps writes, perhaps in a field that we ignore.
        return json.loads(line.lstrip("\ufeff").rstrip("\r\n"))


def broken_json(error: Exception, number: int) -> Bad:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')}, near {near!r}"
    return Bad("broken_json", f"broken JSON ({cause}). Mend or remove the record.", number)


def _part_stream(stream: InputStream) -> InputStream:
    """The lines that begin in this part's byte range, as a stream of their own."""
    if stream.parts == 1:
        return stream

    def open_part() -> BinaryIO:
        file, own = stream.open(), stream.part_range(stream.size)
        start, stop = _line_start(file, own.start), _line_start(file, own.stop)
        file.seek(start)
        return io.BufferedReader(_ByteRange(file, stop - start))

    return stream._replace(open=open_part)


def _line_start(file: BinaryIO, offset: int) -> int:
    if offset == 0:
        return file.seek(0)
    file.seek(offset - 1)
    while (line := file.readline(CHUNK)) and not line.endswith(b"\n"):
        pass
    return file.tell()


class _ByteRange(io.RawIOBase):
    """The next `size` bytes of a UTF-8 file, as a file of their own.

    A BOM comes first. Without it, a damaged first line could pass for UTF-16 or for gzip.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._left, self._bom = file, size, codecs.BOM_UTF8

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer) - len(self._bom), self._left))
        data, self._bom, self._left = self._bom + content, b"", self._left - len(content)
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
