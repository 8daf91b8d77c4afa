"""`metrics.jsonl`: one line for each step, in order. Only its last line can be cut off."""

import itertools
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .rows import lines_backwards, parse_line, read_rows

METRICS = "metrics.jsonl"
TIME = "unix_time"
MOST_SKIPS_IN_A_ROW = 10  # so many steps with no finite gradient end a job


def append_metrics(run_dir: Path, row: Mapping[str, float | None]) -> None:
    """Add `row`, which has a `step`, and the time. JSON has no NaN or infinity: they are null."""
    plain = {name: _plain(value) for name, value in row.items()}
    plain.setdefault(TIME, round(time.time(), 3))
    with (run_dir / METRICS).open("a") as file:
        file.write(json.dumps(plain) + "\n")


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """Every row, less one that is still being written."""
    return list(read_rows(run_dir / METRICS, parse_row))


def last_rows(run_dir: Path, count: int) -> list[dict[str, Any]]:
    """The last `count` rows, in order. It reads only the end of the file."""
    if not (run_dir / METRICS).exists():
        return []
    with (run_dir / METRICS).open("rb") as file:
        rows = filter(None, (parse_row(line) for _, line in lines_backwards(file)))
        return list(itertools.islice(rows, count))[::-1]


def has_diverged(run_dir: Path) -> bool:
    """Whether the metrics end as those of a job that gave up for want of a finite gradient."""
    norms = [row.get("grad_norm", 0) for row in last_rows(run_dir, MOST_SKIPS_IN_A_ROW)]
    return norms == [None] * MOST_SKIPS_IN_A_ROW


def parse_row(line: bytes) -> dict[str, Any] | None:
    """The row on a line, or None unless it is a JSON object with a `step`."""
    row = parse_line(line)
    return row if row and type(row.get("step")) is int else None


def rewind_metrics(run_dir: Path, step: int) -> None:
    """Drop the rows after `step`, which will be trained again, and any line that was cut off."""
    with (run_dir / METRICS).open("a+b") as file:
        end = end_of_step(file, step) if step else 0
        file.truncate(end)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            file.write(b"\n")


def end_of_step(file: BinaryIO, step: int) -> int:
    """The offset after the last row up to `step`. It reads only what comes after that row."""
    for end, line in lines_backwards(file):
        if (row := parse_row(line)) and row["step"] <= step:
            return end
    return 0


def _plain(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return value if type(value) is int else float(value)
