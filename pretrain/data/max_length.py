"""A data set as it would be without its longest documents."""

from pathlib import Path
from typing import Any

import numpy as np

from data_prep.dataset import Dataset
from data_prep.shards.index import Index


class DatasetUpTo(Dataset):
    """Streams and ranks count only the documents of at most `max_length` tokens.

    As with a `min_length`, a stream that leaves any document out is ordered longest first.
    """

    def __init__(self, path: Path, max_length: int | None) -> None:
        super().__init__(path)
        self._max_length = max_length
        for split, index in self._length_indexes.items():
            if max_length and (longer := self.count(split, max_length + 1)):
                self._length_indexes[split] = _Tail(index, longer)

    def __reduce__(self) -> Any:
        return type(self), (self.path, self._max_length)

    def _stream(self, split: str, min_length: int) -> tuple[Index, int]:
        (index, count), by_length = super()._stream(split, min_length), self._length_indexes[split]
        return by_length if isinstance(by_length, _Tail) else index, count


class _Tail(Index):
    """An index from its row `first` on, where rows and tokens count from 0 again."""

    def __init__(self, whole: Index, first: int) -> None:
        self.file, self.shards = whole.file, whole.shards
        self._whole, self._first, self._start = whole, first, whole.tokens(first)

    def __len__(self) -> int:
        return len(self._whole) - self._first

    def rows(self, first: int, stop: int) -> np.ndarray:
        rows = self._whole.rows(self._first + first, self._first + stop).copy()
        rows["start"] -= self._start
        return rows

    def search(self, field: str, value: int, stop: int, first: int = 0, sign: int = 1) -> int:
        value, skipped = value + self._start * (field == "start"), self._first
        return self._whole.search(field, value, skipped + stop, skipped + first, sign) - skipped
