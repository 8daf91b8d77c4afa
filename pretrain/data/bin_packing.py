"""Pack documents into windows by best fit, longest first, without listing either.

Documents are named by their rank in the length index, so those of nearly one length are a range.
Best fit places a whole range at once, and its result is ranges of windows that are filled alike.
So the work depends on the spread of the lengths, and not on how many documents there are.
"""

import bisect
import heapq
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from data_prep.dataset import Dataset

_MOST_SLACK = 0.002  # of the tokens: the padding that comes of rounding lengths up


class Group(NamedTuple):
    """Documents that need equally many windows. Each is given the room of the longest."""

    ranks: range
    size: int  # the tokens of each that take room


class Pieces(NamedTuple):
    """Pieces of one size: these `parts` of each document of `ranks`. Part n starts n windows in."""

    size: int
    ranks: range
    parts: range

    @property
    def total(self) -> int:
        return len(self.ranks) * len(self.parts)


class Slots(NamedTuple):
    """The places of some `Pieces`: window w holds `each` of them, from `base + w × each` on."""

    pieces: Pieces
    base: int
    each: int


class Pattern(NamedTuple):
    """Windows that are filled alike."""

    room: int
    windows: range
    slots: tuple[Slots, ...]


def group_by_length(
    dataset: Dataset, split: str, min_length: int, length: int, truncated: int, target_only: int
) -> list[Group]:
    """Group the documents by length, longest first, so that rounding up wastes little.

    The group that wastes most is halved until then. The `truncated` longest documents get one
    window each. The last `target_only` tokens of any other take no room.
    """
    heap = [(0, 0, truncated)] if truncated else []
    slack, first, documents = 0, truncated, dataset.count(split, min_length)

    def size(rank: int) -> int:
        return length if rank < truncated else dataset.length(split, rank) - target_only

    def add(first: int, stop: int) -> None:
        nonlocal slack
        waste = (size(first) - size(stop - 1)) * (stop - first)
        heapq.heappush(heap, (-waste, first, stop))
        slack += waste

    while first < documents:  # no group spans a multiple of `length`, so no window is left empty
        whole = (size(first) - 1) // length * length
        stop = min(documents, dataset.count(split, whole + 1 + target_only))
        add(first, stop)
        first = stop
    most = _MOST_SLACK * dataset.tokens(split, min_length)
    while slack > most:
        gain, first, stop = heapq.heappop(heap)
        slack += gain
        add(first, (first + stop) // 2)
        add((first + stop) // 2, stop)
    return [Group(range(a, b), size(a)) for a, b in sorted(entry[1:] for entry in heap)]


def best_fit(groups: Iterable[Group], length: int) -> list[Pattern]:
    """Put each piece into the fullest window that has room. The result is in window order."""
    room = attrgetter("room")
    waiting = sorted(_cut(groups, length), key=lambda pieces: -pieces.size)
    patterns = [Pattern(length, range(sum(pieces.total for pieces in waiting)), ())]
    for pieces in waiting:
        left = pieces.total
        while left:
            old = patterns.pop(bisect.bisect_left(patterns, pieces.size, key=room))
            each = min(old.room // pieces.size, left)
            filled, rest = old.windows[: left // each], old.windows[left // each :]
            slots = Slots(pieces, pieces.total - left - filled.start * each, each)
            new = Pattern(old.room - each * pieces.size, filled, (*old.slots, slots))
            bisect.insort(patterns, new, key=room)
            if rest:
                bisect.insort(patterns, Pattern(old.room, rest, old.slots), key=room)
            left -= each * len(filled)
    return sorted((x for x in patterns if x.slots), key=lambda x: x.windows.start)


def contents(patterns: list[Pattern], window: int) -> Iterator[tuple[Pieces, int]]:
    """Each piece of a window, as its kind and its number among that kind."""
    pattern = patterns[bisect.bisect(patterns, window, key=lambda x: x.windows.stop)]
    for pieces, base, each in pattern.slots:
        for number in range(base + window * each, base + (window + 1) * each):
            yield pieces, number


def _cut(groups: Iterable[Group], length: int) -> Iterator[Pieces]:
    """Cut each group's documents into whole windows and a remainder."""
    for ranks, size in groups:
        whole = (size - 1) // length
        if whole:
            yield Pieces(length, ranks, range(whole))
        yield Pieces(size - whole * length, ranks, range(whole, whole + 1))
