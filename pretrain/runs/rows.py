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
    """All but a last line that was cut off."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row
            elif is_damaged(line):
                raise UserError(f"{path}:{number}: not a JSON object; remove that line")


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a+b") as file:
        end = file.tell()
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            last = next(lines_backwards(file))[1]
            file.write(b"\n") if _is_json(last) else file.truncate(end - len(last))
        for row in rows:
            file.write(json.dumps(_finite(row)).encode() + b"\n")


def replace_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic_file(path) as file:
        file.writelines(json.dumps(_finite(row)).encode() + b"\n" for row in rows)


def is_damaged(line: bytes) -> bool:
    """For a line that did not parse. A blank one, or a last one that was cut off, is harmless."""
    return line.endswith(b"\n") and not line.isspace()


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


def _is_json(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they are null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
