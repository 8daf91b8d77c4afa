"""JSON Lines files that a job appends to, and may be killed in the middle of a line."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from data_prep.atomic import atomic_file
from pretrain.errors import UserError

Row = dict[str, Any]
_BLOCK = 1 << 16


def read_rows(path: Path, loads: Callable[[bytes], Any] = json.loads) -> Iterator[Row]:
    """The file's rows, if it exists. Blank lines and a last line that was cut off are skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (row := parse_line(line, loads)) is not None:
                yield row
            elif is_damaged(line):
                raise UserError(f"{path}:{number}: not a row of this file; remove that line")


def parse_line(line: bytes, loads: Callable[[bytes], Any] = json.loads) -> Row | None:
    """The JSON object on a line, or None if it holds anything else."""
    try:
        row = loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def is_damaged(line: bytes) -> bool:
    """Whether a line that did not parse has lost a row. A blank or cut-off one has not."""
    return line.endswith(b"\n") and not line.isspace()


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """Add rows, after dropping a last line that was cut off."""
    with path.open("a+b") as file:
        end = file.tell()
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            last = next(lines_backwards(file))[1]
            file.truncate(end - len(last)) if parse_line(last) is None else file.write(b"\n")
        for row in rows:
            file.write(json.dumps(_finite(row)).encode() + b"\n")


def replace_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic_file(path) as file:
        file.writelines(json.dumps(_finite(row)).encode() + b"\n" for row in rows)


def lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with the offset of its end, last line first."""
    position, head = file.seek(0, os.SEEK_END), b""
    while position:
        size = min(position, max(_BLOCK, len(head)))
        position = file.seek(position - size)
        block = file.read(size) + head
        lines, end = block.splitlines(keepends=True), position + len(block)
        head = lines.pop(0) if position and lines else b""  # it may begin in an earlier block
        for line in reversed(lines):
            yield end, line
            end -= len(line)


def _finite(value: Any) -> Any:
    """The value with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
