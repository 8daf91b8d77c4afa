"""Sequences of whole documents, for `data.packing=best_fit`. Like `Windows`, they need no replay.

The documents are dealt out to a few pools in order of length, so each pool is a fair sample. An
epoch shuffles the pools, the windows of each, and which documents of nearly one length go where.
At the end of a pool only whole documents have been seen, and a run with another sequence length
can go on from there.

A data set with answers is always packed so, since an answer needs its whole prompt. If a document
with a prompt is longer than a window, only its first window has targets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_prep.dataset import Dataset
from pretrain.model.loss import IGNORED

from .bin_packing import Group, Pattern, best_fit, contents, group_by_length
from .windows import POOLS, Window, shuffled

# In a pool. Smaller ones would pack and mix badly.
_FEWEST_WINDOWS, _FEWEST_DOCUMENTS = 1024, 32


class PackedPosition(NamedTuple):
    """A place in one epoch of a stream."""

    epoch: int
    seed: int
    pools: int  # the epoch has this many;
    first_pool: int  # the windows start with this one of its order,
    length: int  # have this many tokens,
    taken: int  # and this many of them have been used

    @property
    def is_epoch_start(self) -> bool:
        return self.first_pool == self.taken == 0


class _Pool(NamedTuple):
    number: int
    patterns: list[Pattern]

    @property
    def windows(self) -> int:
        return self.patterns[-1].windows.stop


class PackedWindows:
    """A stream's windows of whole documents, numbered from `start` and on through the epochs."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        length: int,
        seed: int,
        min_length: int = 0,
        start: PackedPosition | None = None,
        epoch: int = 0,  # to begin with, if there is no `start`
    ) -> None:
        self.dataset, self.split, self.min_length = dataset, split, min_length
        self.length, self.seed = length, seed
        # EOS is only a target, and needs no room. Documents with answers give it room even so,
        # as `concatenate` does, because generated ones are made to fill a sequence with it.
        self._target_only = 0 if dataset.has_answers else 1
        documents = dataset.count(split, min_length)
        self.tokens = dataset.tokens(split, min_length) - self._target_only * documents
        if truncated := self._truncated(length):
            shortest = dataset.length(split, truncated - 1)
            self.tokens -= dataset.tokens(split, shortest) - truncated * length
        most = min(POOLS, self.tokens // length // _FEWEST_WINDOWS, documents // _FEWEST_DOCUMENTS)
        self.pools = max(1, most)
        self.new_epoch_reason: str | None = None
        self.start = self._epoch(epoch) if start is None else self._for_this_length(start)
        self._packed = self._pack(length, {self.pools, self.start.pools})
        self.count = _windows(self._packed[self.pools])
        self._first_count = _windows(_order(self._packed, self.start))

    @property
    def padding(self) -> float:
        """The share of an epoch's tokens that is padding."""
        return 1 - self.tokens / (self.count * self.length)

    def position(self, number: int) -> PackedPosition:
        taken = self.start.taken + number
        if taken < self._first_count:
            return self.start._replace(taken=taken)
        epochs, taken = divmod(taken - self._first_count, self.count)
        return self._epoch(self.start.epoch + 1 + epochs)._replace(taken=taken)

    def epochs(self, number: int) -> float:
        """Passes over the stream before window `number`, those of earlier runs included."""
        at = self.position(number)
        left = _windows(_order(self._packed, at)) - at.taken
        return at.epoch + 1 - left / _windows(self._packed[at.pools])

    def read(self, number: int) -> Window:
        """The window of this number, which may be short."""
        parts = [self._read_piece(*piece) for piece in self._pieces(number)]
        return Window._make(map(np.concatenate, zip(*parts, strict=True)))

    def ranges(self, number: int) -> Iterator[tuple[int, int]]:
        """Where a window's tokens lie in the stream: one range for each document."""
        for rank, start, stop, _ in self._pieces(number):
            first = self.dataset.document_start(self.split, rank, self.min_length)
            yield first + start, first + stop

    def _read_piece(self, rank: int, start: int, stop: int, length: int) -> Window:
        dataset, end = self.dataset, min(stop + 1, length)
        ids = dataset.read_document(self.split, rank, start, end)
        targets = np.full(stop - start, IGNORED)
        targets[: len(ids) - 1] = ids[1:]
        if dataset.has_answers:
            is_target = dataset.read_targets(self.split, rank, 0, end)
            has_its_prompt = start == 0 or is_target.all()
            targets[: len(ids) - 1][~(is_target[start + 1 :] & has_its_prompt)] = IGNORED
        return Window(ids[: stop - start], targets, np.arange(stop - start) == 0)

    def _pieces(self, number: int) -> Iterator[tuple[int, int, int, int]]:
        """Each document of a window: its rank by length, its tokens' range, and its length."""
        at = self.position(number)
        order = _order(self._packed, at)
        index, place = _locate(order, at.taken)
        pool = order[index]
        key = f"{at.seed}:{at.epoch}:{pool.number}"
        for pieces, slot in contents(pool.patterns, shuffled(place, pool.windows, key)):
            ranks, parts = pieces.ranks, pieces.parts
            drawn = shuffled(slot, pieces.total, f"{key}:{ranks.start}:{parts.start}")
            rank, start = ranks[drawn // len(parts)], parts[drawn % len(parts)] * self.length
            length = self.dataset.length(self.split, rank)
            yield rank, start, min(start + self.length, length - self._target_only), length

    def _truncated(self, length: int) -> int:
        """How many documents are too long for a window, and longer than all that have no prompt."""
        if not self.dataset.has_answers:
            return 0
        shortest = max(length, self.dataset.answers(self.split).longest_text) + 1
        return self.dataset.count(self.split, max(self.min_length, shortest))

    def _epoch(self, epoch: int) -> PackedPosition:
        return PackedPosition(epoch, self.seed, self.pools, 0, self.length, 0)

    def _for_this_length(self, at: PackedPosition) -> PackedPosition:
        if at.length == self.length:
            return at
        first = at.first_pool
        if at.taken:  # to the end of the open pool, which only the old packing can tell
            first += _locate(_order(self._pack(at.length, {at.pools}), at), at.taken - 1)[0] + 1
        if first == 0:
            return self._epoch(at.epoch)
        if first < at.pools:
            return at._replace(first_pool=first, length=self.length, taken=0)
        self.new_epoch_reason = "the rest of its last cannot be packed at another length"
        return self._epoch(at.epoch + 1)

    def _pack(self, length: int, counts: set[int]) -> dict[int, list[_Pool]]:
        """Pack the stream into each of these numbers of pools."""
        stream = (self.dataset, self.split, self.min_length)
        groups = group_by_length(*stream, length, self._truncated(length), self._target_only)
        return {
            pools: [_Pool(n, best_fit(_dealt(groups, n, pools), length)) for n in range(pools)]
            for pools in counts
        }


def _dealt(groups: list[Group], pool: int, pools: int) -> Iterator[Group]:
    for ranks, size in groups:
        if own := ranks[(pool - ranks.start) % pools :: pools]:
            yield Group(own, size)


def _order(packed: dict[int, list[_Pool]], at: PackedPosition) -> list[_Pool]:
    """The pools that `at.taken` counts through."""
    key = f"{at.seed}:{at.epoch}"
    return [packed[at.pools][shuffled(n, at.pools, key)] for n in range(at.first_pool, at.pools)]


def _windows(pools: list[_Pool]) -> int:
    return sum(pool.windows for pool in pools)


def _locate(pools: list[_Pool], window: int) -> tuple[int, int]:
    """The index of a window's pool, and the window's place in that pool."""
    index = 0
    while window >= pools[index].windows:
        index, window = index + 1, window - pools[index].windows
    return index, window
