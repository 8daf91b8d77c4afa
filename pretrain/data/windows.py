"""Cut one stream of documents into sequences, in an order that needs no table and no replay.

An epoch shuffles the stream's blocks, cuts the result into windows, and shuffles the windows within
each of a few pools. So at the end of a pool a whole number of blocks has been seen, and a run with
another sequence length can go on from there.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_prep.dataset import Dataset
from pretrain.model.loss import IGNORED

POOLS = 16
_FEWEST_BLOCKS = 1024
_WINDOWS_IN_BLOCK = 16  # if the stream is large enough
_LARGEST_BLOCK = 1 << 18  # tokens


class Window(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    begins: np.ndarray  # whether a document begins at that token

    @property
    def has_targets(self) -> bool:
        return bool((self.targets != IGNORED).any())


class Position(NamedTuple):
    """A place in one epoch of a stream."""

    epoch: int
    seed: int
    block: int  # tokens in a block
    offset: int  # the windows start this far into the shuffled blocks,
    length: int  # have this many tokens,
    taken: int  # and this many of them have been used

    @property
    def is_epoch_start(self) -> bool:
        return self.offset == self.taken == 0


class Windows:
    """A stream's windows of `length` tokens, numbered from `start` and on through the epochs."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        length: int,
        seed: int,
        min_length: int = 0,
        start: Position | None = None,
        epoch: int = 0,  # to begin with, if there is no `start`
    ) -> None:
        self.dataset, self.split, self.min_length = dataset, split, min_length
        self.length, self.seed = length, seed
        self.tokens = max(0, dataset.tokens(split, min_length) - 1)  # the last is only a target
        self.count = -(-self.tokens // length)
        # Small blocks mix better, and large ones leave room for a later run's longer windows.
        roomy = min(_WINDOWS_IN_BLOCK * length, self.tokens // POOLS)
        most = min(_LARGEST_BLOCK, max(self.tokens // _FEWEST_BLOCKS, roomy)) // length
        self.new_epoch_reason: str | None = None
        self.block = length << max(0, most.bit_length() - 1)
        self.start = self._epoch(epoch) if start is None else self._for_this_length(start)

    def position(self, number: int) -> Position:
        taken = self.start.taken + number
        if taken < self._windows(self.start):
            return self.start._replace(taken=taken)
        epochs, taken = divmod(taken - self._windows(self.start), self.count)
        return self._epoch(self.start.epoch + 1 + epochs)._replace(taken=taken)

    def epochs(self, number: int) -> float:
        """Passes over the stream before window `number`, those of earlier runs included."""
        at = self.position(number)
        return at.epoch + (at.offset + at.taken * at.length) / self.tokens

    def read(self, number: int) -> Window:
        """The window of this number. An epoch's last may be short."""
        parts = []
        for start, stop in self.ranges(number):
            ids, documents = self.dataset.read(self.split, start, stop + 1, self.min_length)
            ends = documents[1:] != documents[:-1]
            parts.append((ids[:-1], np.where(ends, IGNORED, ids[1:]), np.append(True, ends[:-1])))
        return Window._make(map(np.concatenate, zip(*parts, strict=True)))

    def ranges(self, number: int) -> Iterator[tuple[int, int]]:
        """Where a window's tokens lie in the stream."""
        at = self.position(number)
        key, size = f"{at.seed}:{at.epoch}", self._pool(at)
        pool, place = divmod(at.taken, size)
        windows = min(size, self._windows(at) - pool * size)
        start = at.offset + (pool * size + shuffled(place, windows, f"{key}:{pool}")) * at.length
        stop, blocks = min(start + at.length, self.tokens), self.tokens // at.block
        while start < stop:
            block, inside = divmod(start, at.block)
            if block < blocks:  # the short block stays at the end
                block = shuffled(block, blocks, key)
            first, tokens = block * at.block + inside, min(stop - start, at.block - inside)
            yield first, first + tokens
            start += tokens

    def _epoch(self, epoch: int) -> Position:
        return Position(epoch, self.seed, self.block, 0, self.length, 0)

    def _for_this_length(self, at: Position) -> Position:
        if at.length == self.length:
            return at
        pool = self._pool(at)
        seen = at.offset + -(-at.taken // pool) * pool * at.length  # to the end of the open pool
        if seen == 0:
            return self._epoch(at.epoch)
        offset = -(-seen // at.block) * at.block
        # A block's end cuts a document, so windows that would often cross one need new blocks.
        if at.block % self.length > 0 and at.block < 4 * self.length:
            self.new_epoch_reason = "its last was cut too finely to go on"
        if offset >= self.tokens or self.new_epoch_reason:
            return self._epoch(at.epoch + 1)
        return at._replace(offset=offset, length=self.length, taken=0)

    def _windows(self, at: Position) -> int:
        return -(-(self.tokens - at.offset) // at.length)

    def _pool(self, at: Position) -> int:
        blocks = self.tokens // at.block
        return max(1, max(blocks // POOLS, min(POOLS, blocks // 4)) * at.block // at.length)


def shuffled(index: int, count: int, key: str) -> int:
    """Entry `index` of a random permutation of `count`, with no table: a Feistel network."""
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for round_number in range(6):
            digest = hashlib.blake2b(
                f"{key}:{round_number}:{right}".encode(), digest_size=8
            ).digest()
            left, right = right, left ^ (int.from_bytes(digest, "big") % (1 << bits))
        index = left << bits | right
        if index < count:  # otherwise walk on along the cycle, which comes back into range
            return index
