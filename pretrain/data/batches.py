"""Mix the sources' windows into batches. A step's batch depends on no layout or other step."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decay_attention.context.boundaries import Boundaries
from pretrain.checkpoint.phases import Positions
from pretrain.model.loss import IGNORED

from .cut_answers import check_answers_fit
from .packed_windows import PackedPosition, PackedWindows
from .sources import Source
from .windows import Position, Window, Windows


class Batch(NamedTuple):
    """Sequences of one length. Every field is [sequences, tokens]."""

    tokens: Tensor
    targets: Tensor  # IGNORED where the next token is another document's, a prompt's, or none
    doc_ids: Tensor
    positions: Tensor  # from 0 in each document
    has_next: Tensor  # whether the document goes on, target or not; False on padding


class MicroBatch(NamedTuple):
    """One ring rank's shard of a `Batch`, for one pass."""

    tokens: Tensor
    targets: Tensor
    doc_ids: Tensor
    positions: Tensor
    has_next: Tensor
    boundaries: Boundaries | None = None  # for the backend that needs them

    def to(self, device: torch.device) -> "MicroBatch":
        fields: list[Any] = [None if x is None else x.to(device) for x in self]
        return MicroBatch(*fields)


def pack(windows: Sequence[Window | None], length: int) -> Batch:
    """Stack windows into a batch. A short window is padded, and None is all padding."""
    tokens = np.zeros((len(windows), length), np.int64)
    targets, begins = np.full_like(tokens, IGNORED), np.zeros(tokens.shape, bool)
    has_next = np.zeros_like(begins)
    for row, window in enumerate(windows):
        if window is not None:
            size = len(window.tokens)
            tokens[row, :size], targets[row, :size], begins[row, :size] = window
            begins[row, size : size + 1] = True
            has_next[row, :size] = np.append(~begins[row, 1:size], window.targets[-1] != IGNORED)
    begins[:, 0] = False
    index = np.arange(length)
    positions = index - np.maximum.accumulate(begins * index, 1)
    arrays = (tokens, targets, begins.cumsum(1), positions, has_next)
    return Batch._make(map(torch.from_numpy, arrays))


class Mix:
    """A phase's sequences, numbered from 0, with the sources evenly interleaved by weight."""

    def __init__(
        self, sources: Sequence[Source], length: int, seed: int, origin: Positions
    ) -> None:
        self.sources, self.origin = [source for source in sources if source.weight], origin
        for source in self.sources:
            check_answers_fit(source, length)
        self.windows = [windows_of(x, length, seed, origin.get(x.stream)) for x in self.sources]
        weights = [Fraction(repr(source.weight)) for source in self.sources]
        # Each source takes its share of what those before it leave.
        self._shares = [weight / sum(weights[n:]) for n, weight in enumerate(weights)]

    def counts(self, sequences: int) -> list[int]:
        """How many of the first `sequences` come from each source."""
        counts = []
        for share in self._shares:
            counts.append(math.floor(sequences * share + Fraction(1, 2)))
            sequences -= counts[-1]
        return counts

    def locate(self, sequence: int) -> tuple[int, int]:
        """A sequence's source, by index, and its number among that source's windows."""
        pairs = zip(self.counts(sequence), self.counts(sequence + 1), strict=True)
        return next((n, before) for n, (before, after) in enumerate(pairs) if after > before)

    def read(self, sequence: int) -> Window:
        source, number = self.locate(sequence)
        return self.windows[source].read(number)

    def has_targets(self, sequences: range) -> bool:
        """Whether any of these sequences has a target. Only a source with answers is read."""
        return any(
            not self.sources[source].dataset.has_answers
            or self.windows[source].read(number).has_targets
            for source, number in map(self.locate, sequences)
        )

    def positions(self, sequences: int) -> Positions:
        """Each stream's position after `sequences`. One that this run does not use stays put."""
        taken = zip(self.sources, self.windows, self.counts(sequences), strict=True)
        return self.origin | {x.stream: windows.position(n)._asdict() for x, windows, n in taken}


def windows_of(
    source: Source, length: int, seed: int, stored: dict[str, int] | None = None
) -> Windows | PackedWindows:
    """A source's sequences, from its beginning or from a position that a checkpoint has."""
    kind: Any = PackedWindows if source.is_packed else Windows
    build = functools.partial(kind, source.dataset, "train", length, seed, source.min_length)
    if stored is None:
        return build()
    at = position_of(stored)
    if isinstance(at, PackedPosition) == source.is_packed:
        return build(start=at)
    if at.is_epoch_start:
        return build(epoch=at.epoch)
    # The two packings take documents in unrelated orders, so neither can leave out what was seen.
    windows = build(epoch=at.epoch + 1)
    windows.new_epoch_reason = "its last had another data.packing"
    return windows


def position_of(stored: dict[str, int]) -> Position | PackedPosition:
    return PackedPosition(**stored) if "pools" in stored else Position(**stored)
