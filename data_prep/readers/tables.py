"""CSV and TSV, as programs and spreadsheets save them."""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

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
from .streams import check_text, read_lines

_MAX_HEADER_LINE = 20  # titles and notes may come before the header


def read_table(stream: InputStream, delimiter: str) -> Iterator[Record]:
    """Yield a CSV or TSV file's records. `delimiter` is the one that its name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD + 1))
    lines = _PushbackLines(read_lines(stream))
    header, dialect = _find_header(lines, stream.text_key, delimiter)
    if not header:
        return
    if delimiter == dialect["delimiter"] == "\t" and _has_no_quoting(stream, len(header)):
        dialect["quoting"] = csv.QUOTE_NONE
    columns = {name: header.index(name) for name in _needed(header, stream.text_key)}
    last, delimiter = max(columns.values()), dialect["delimiter"]
    is_text = bool(matching_keys(header, stream.text_key))
    answers = {x: header.index(x) for x in answer_fields(header, stream.text_key).values()}
    rows = csv.reader(lines, strict=True, **dialect)
    while True:
        number = lines.begin_record()
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            lines.push_back(1)
            problem = f"broken CSV ({error}). Quote the field, and double any quote inside it."
            yield Bad("broken_csv", problem, number)
            continue
        if bad := check_text("".join(lines.record), number):
            yield bad
        elif any(row[len(header) :]) or (len(row) <= last and "".join(row).strip()):
            problem = (
                f"the row has {len(row)} fields and the header {len(header)}. Quote a field that "
                f"holds {delimiter!r}, or remove the row."
            )
            yield Bad("broken_csv", problem, number)
        elif row != header and (any(row) or len(row) == len(header) == 1) and len(row) > last:
            cells = {name: row[n] for name, n in answers.items() if n < len(row)}
            if is_text and (row[last] or not any(cells.values())):  # an empty cell is no field
                yield row[last]
            else:
                yield content_of(cells, stream.text_key, number)


def _needed(header: list[str], key: str) -> list[str]:
    """The text column, or else those of records with answers. Empty if that is ambiguous."""
    text = matching_keys(header, key)
    names = text or list(answer_fields(header, key).values())
    return names if len(text) < 2 and all(header.count(name) == 1 for name in names) else []


class _PushbackLines:
    """A line iterator with pushback, so that reading can resume after a badly quoted record."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._number, self._size = lines, 1, 0
        self._pending: deque[str] = deque()
        self.record: list[str] = []

    def __iter__(self) -> "_PushbackLines":
        return self

    def __next__(self) -> str:
        line = self._pending.popleft() if self._pending else next(self._lines)
        self.record.append(line)
        self._size += len(line)
        if self._size > records.MAX_RECORD:
            raise BadFileError(over_limit(self._number))
        return line

    def peek(self) -> str:
        if not self._pending:
            self._pending.extend(itertools.islice(self._lines, 1))
        return self._pending[0] if self._pending else ""

    def begin_record(self) -> int:
        self._number, self.record, self._size = self._number + len(self.record), [], 0
        return self._number

    def push_back(self, first: int) -> None:
        self._pending.extendleft(reversed(self.record[first:]))
        del self.record[first:]


def _find_header(
    lines: _PushbackLines, key: str, suggested: str
) -> tuple[list[str], dict[str, Any]]:
    """The first line with the needed fields, and its dialect. Both are empty for a blank file."""
    first: list[str] = []
    for line in itertools.islice(lines, _MAX_HEADER_LINE):
        if bad := check_text(line, len(lines.record)):
            raise BadFileError(bad)
        for delimiter in (suggested, ",", ";", "\t", "|"):
            dialect: dict[str, Any] = {
                "delimiter": delimiter,
                "skipinitialspace": f"{delimiter} " in line,
            }
            *above, header = (next(csv.reader([x], **dialect), []) for x in lines.record)
            # If an earlier line has as many fields, this is a data row that happens to hold `key`.
            is_a_row = any(sum(map(bool, row)) >= max(2, sum(map(bool, header))) for row in above)
            needed = _needed(header, key)
            # "Messages" may be a title. As a column's name, it has an array below it.
            is_chats = matching_keys(needed, "messages") == needed != matching_keys(header, key)
            if needed and not is_a_row and not (is_chats and "[" not in lines.peek()):
                return header, dialect
            first = first or [name for name in header if name.strip()]
    if first:
        raise BadFileError(
            Bad("no_text", missing_key_message(key, first, "the header needs one column"), 1)
        )
    return [], {}


def _has_no_quoting(stream: InputStream, fields: int) -> bool:
    """Whether a TSV file was written with no quoting, so that a quote is only text.

    A file counts as unquoted if every line has all its fields, and it has a quote that no CSV
    writer would produce.
    """
    lines = _PushbackLines(read_lines(stream))
    _find_header(lines, stream.text_key, "\t")
    quotes_all, stray = '"' in lines.record[-1], False
    with contextlib.suppress(BadFileError):  # `read_table` reports it
        for line in lines:
            lines.begin_record()
            cells = line.rstrip("\r\n").split("\t")
            if line.strip() and len(cells) != fields:
                return False
            for cell in (cell for cell in cells if '"' in cell):
                whole = re.fullmatch(r'"((?:[^"]++|"")*+)"', cell)
                if whole:
                    stray |= not quotes_all and whole[1] != "" and '"' not in whole[1]
                elif fields > 1:
                    stray = True
                else:  # with one column, this may be inside a quoted text, which doubles its quotes
                    stray |= '"' in cell.strip('"').replace('""', "")
    return stray
