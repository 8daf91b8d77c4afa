"""How the ring's keys reach the ranks that need them, and how their gradients get home.

On hop h a rank works on the keys of the rank h before it, while the next hop's are in flight.
Making a route starts its first transfer.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..block import Keys, cut
from .messages import contents, empty_message, packed
from .zigzag import hop_chunks, hop_tokens

_KEYS_TAG, _GRADIENTS_TAG = 0, 1


class KeyGradients(NamedTuple):
    k: Tensor
    v: Tensor
    exposure: Tensor | None
    clock: Tensor | None


class Relay:
    """Whole shards go from neighbour to neighbour, and their gradients follow them around."""

    def __init__(self, own: Keys, group: Any) -> None:
        self._own, self._group = own, group
        self._arrival = self._pass_on(packed(own), _KEYS_TAG)

    def visitors(self) -> Iterator[tuple[int, Keys]]:
        """Yield each hop, and those of its keys that this rank's queries may see."""
        size = self._group.size()
        for hop in range(1, size):
            message = self._arrival()
            if hop < size - 1:
                self._arrival = self._pass_on(message, _KEYS_TAG)
            yield hop, cut(Keys._make(contents(message, self._own)), self._columns(hop))

    def gradients(self, totals: KeyGradients) -> Iterator[tuple[int, Keys, KeyGradients]]:
        """Yield `visitors` with zeros to add their gradients to. Ours are added to `totals`."""
        dtype, arrival = totals.k.dtype, None
        for hop, keys in self.visitors():
            message = empty_message(totals).zero_()
            yield hop, keys, cut(KeyGradients(*contents(message, totals)), self._columns(hop))
            if arrival is not None:  # what the ranks before us found for these keys
                message.view(dtype).add_(arrival().view(dtype))
            arrival = self._pass_on(message, _GRADIENTS_TAG)
        assert arrival is not None
        _add(totals, arrival())

    def _columns(self, hop: int) -> slice:
        return hop_tokens(self._own.k.shape[2], self._group.rank(), hop)[1]

    def _pass_on(self, message: Tensor, tag: int) -> Callable[[], Tensor]:
        return _transfer(message, torch.empty_like(message), self._group, 1, tag)


class Direct:
    """Each rank gets, straight from their owners, only the keys that its window reaches.

    Early chunks go up the ring and late ones down, so a relay would take those all the way around.
    """

    def __init__(self, own: Keys, group: Any, window: int) -> None:
        self._own, self._group, self._window = own, group, window
        # Ranks `hop` and 0 stand for all that get an early chunk and a late one. Every rank has the
        # same list, since NCCL needs transfers started in one order.
        self._hops = [
            hop
            for hop in range(1, group.size())
            if self._columns(hop, hop) or self._columns(0, hop)
        ]
        self._arrivals = [self._send_keys(hop) for hop in self._hops[:1]]

    def visitors(self) -> Iterator[tuple[int, Keys]]:
        return ((hop, keys) for hop, keys in self._every_hop() if keys is not None)

    def gradients(self, totals: KeyGradients) -> Iterator[tuple[int, Keys, KeyGradients]]:
        returning: list[tuple[Any, Callable[[], Tensor]]] = []
        for hop, keys in self._every_hop():
            ours, theirs = self._parts(totals, hop)
            message = None
            if keys is not None:
                message = empty_message(theirs).zero_()
                yield hop, keys, KeyGradients(*contents(message, theirs))
            _add_returned(returning)
            room = ours and empty_message(ours)
            returning.append((ours, _transfer(message, room, self._group, -hop, _GRADIENTS_TAG)))
        _add_returned(returning)

    def _every_hop(self) -> Iterator[tuple[int, Keys | None]]:
        for index, hop in enumerate(self._hops):
            message, theirs = self._arrivals.pop()(), self._parts(self._own, hop)[1]
            self._arrivals += map(self._send_keys, self._hops[index + 1 : index + 2])
            yield hop, theirs and Keys._make(contents(message, theirs))

    def _send_keys(self, hop: int) -> Callable[[], Tensor]:
        ours, theirs = self._parts(self._own, hop)
        message, room = ours and packed(ours), theirs and empty_message(theirs)
        return _transfer(message, room, self._group, hop, _KEYS_TAG)

    def _parts(self, shard: Any, hop: int) -> list[Any]:
        """The part of a shard that this rank lends on a hop, and one like that which it borrows."""
        rank, size = self._group.rank(), self._group.size()
        parts = (self._columns(borrower, hop) for borrower in ((rank + hop) % size, rank))
        return [cut(shard, slice(x.start, x.stop)) if x else None for x in parts]

    def _columns(self, rank: int, hop: int) -> range:
        return reached(self._own.k.shape[2], rank, self._group.size(), hop, self._window)


def reached(length: int, rank: int, size: int, hop: int, window: int) -> range:
    """Which tokens of a hop's shard the window of `rank`'s queries reaches."""
    keys = hop_chunks(length, rank, size, hop, window)[1]
    stop = hop_tokens(length, rank, hop)[1].indices(length)[1]
    return range(stop - sum(map(len, keys)), stop)


def _add(totals: KeyGradients, message: Tensor) -> None:
    for total, part in zip(totals, contents(message, totals), strict=True):
        if total is not None:
            total.add_(part)


def _add_returned(returning: list[tuple[Any, Callable[[], Tensor]]]) -> None:
    while returning:
        totals, arrival = returning.pop()
        message = arrival()
        if totals is not None:
            _add(totals, message)


def _transfer(
    message: Tensor | None, room: Any, group: dist.ProcessGroup, shift: int, tag: int
) -> Callable[[], Tensor]:
    """Start sending to the rank `shift` ahead, and filling `room` from the one as far behind.

    Either may be None. The function returned waits for both, and gives `room`.
    """
    rank, size = group.rank(), group.size()
    operations = [
        dist.P2POp(operation, tensor, group=group, tag=tag, group_peer=peer % size)
        for operation, tensor, peer in (
            (dist.isend, message, rank + shift),
            (dist.irecv, room, rank - shift),
        )
        if tensor is not None
    ]
    requests = dist.batch_isend_irecv(operations) if operations else []

    def wait() -> Tensor:
        while requests:
            requests.pop(0).wait()
        operations.clear()  # held until here: the transfer reads the message
        return room

    return wait
