"""A split's index sorted longest first, so that a `min_length` filter selects a prefix of it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_prep.external_sort import RUN_ROWS, sorted_rows
from data_prep.shards.manifest import INDEX_ROW

MAX_LENGTH = np.iinfo(np.int64).max
# `shortfall` is MAX_LENGTH − length, so that an ascending sort puts the longest first.
SORTED_ROW = np.dtype([(name, ">i8") for name in ("shortfall", "ordinal", "shard", "offset")])


def write_length_index(index: Path, target: Path) -> None:
    position = 0
    with target.open("wb") as file:
        for chunk in sorted_rows(_sort_keys(index), SORTED_ROW, target.parent):
            rows = np.empty(len(chunk), INDEX_ROW)
            for name in ("ordinal", "shard", "offset"):
                rows[name] = chunk[name]
            rows["length"] = MAX_LENGTH - chunk["shortfall"]
            rows["start"] = position + rows["length"].cumsum() - rows["length"]
            position += int(rows["length"].sum())
            file.write(rows.tobytes())


def _sort_keys(index: Path) -> Iterator[np.ndarray]:
    with index.open("rb") as file:
        while len(rows := np.fromfile(file, INDEX_ROW, RUN_ROWS)):
            keys = np.empty(len(rows), SORTED_ROW)
            for name in ("ordinal", "shard", "offset"):
                keys[name] = rows[name]
            keys["shortfall"] = MAX_LENGTH - rows["length"]
            yield keys
