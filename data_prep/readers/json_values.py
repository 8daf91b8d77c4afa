"""JSON that is not in lines: arrays of records, or records that span lines, as `jq` prints them."""

import io
import json
from collections.abc import Iterator
from typing import Any

from . import records
from .chats import content_of
from .json_lines import NOT_BLANK, broken_json
from .records import BadFileError, InputStream, Record, over_limit
from .streams import CHUNK, open_text

_NEAR_THE_END = 16  # characters; an error this near the buffer's end may only be a cut-off token


def read_json_values(stream: InputStream) -> Iterator[Record]:
    scanner = _JsonScanner()
    with open_text(stream, lambda: scanner.line) as scanner.text:
        while first := scanner.peek():
            if first != "[":
                yield scanner.record(stream.text_key)
                continue
            scanner.expect("[")
            while scanner.peek() != "]":
                yield scanner.record(stream.text_key)
                if scanner.peek() != "]":
                    scanner.expect(",")
            scanner.expect("]")


class _JsonScanner:
    """Parses one value at a time with `json.JSONDecoder`, buffering about one record."""

    text: io.TextIOWrapper

    def __init__(self) -> None:
        self.line, self._buffer, self._position, self._decoder = 1, "", 0, json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while not (found := NOT_BLANK.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            error = json.JSONDecodeError("Expecting ',' or ']'", self._buffer, self._position)
            raise BadFileError(broken_json(error, self.line))
        self._position += 1

    def record(self, text_key: str) -> Record:
        line = self.line
        return content_of(self._value(), text_key, line)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._buffer) - _NEAR_THE_END or "Unterminated" in error.msg
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                if not (cut and self._read_more()):
                    raise BadFileError(broken_json(error, line)) from None
            except (ValueError, RecursionError) as error:
                raise BadFileError(broken_json(error, self.line)) from None
            else:
                if end < len(self._buffer) or not self._read_more():  # a number may continue
                    self._advance(end)
                    return value

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._position, to)
        self._position = to

    def _read_more(self) -> bool:
        size = len(self._buffer) - self._position
        if size > records.MAX_RECORD:
            raise BadFileError(over_limit(self.line))
        more = self.text.read(min(max(CHUNK, size), records.MAX_RECORD + 1 - size))
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
