"""A whole ring on one device: the real code of every hop, with queues in place of NCCL."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from bench_attention import TOLERANCE
from torch import Tensor

from decay_attention import operators, zigzag_split
from decay_attention.arguments import Inputs
from decay_attention.context import routes
from decay_attention.context.boundaries import Boundaries


class _Member(NamedTuple):
    """All that the ring asks of a process group."""

    rank: Callable[[], int]
    size: Callable[[], int]


class LocalRing:
    """Each rank is a thread, and one runs at a time: Triton's interpreter has global state.

    They call the operators' bodies, since autograd has one thread for a GPU, and a rank that
    waited in it would stop the others.
    """

    def __init__(
        self, inputs: Inputs, d_out: Tensor, window: int | None, size: int, backend: str
    ) -> None:
        self._window = window
        self._size, self._backend, self._turn = size, backend, threading.Lock()
        self._inboxes: dict[tuple[int, ...], SimpleQueue[Tensor | None]] = {}
        self._shards = [[self._shard(x, rank) for x in (d_out, *inputs)] for rank in range(size)]
        self._boundaries: list[Any] = [(None, None)] * size
        if backend == "varlen":
            doc_ids = inputs.doc_ids.cpu()
            self._boundaries = [
                Boundaries.of(doc_ids, rank, size).to(d_out.device) for rank in range(size)
            ]

    def __call__(self) -> list[Tensor]:
        """The output and the gradients, with the ranks' shards end to end; the sinks' is summed."""
        ranks = range(self._size)
        tags = (routes._KEYS_TAG, routes._GRADIENTS_TAG)
        self._inboxes = {link: SimpleQueue() for link in itertools.product(ranks, ranks, tags)}
        with (
            mock.patch.object(routes, "_transfer", self._transfer),
            mock.patch.object(dist.distributed_c10d, "_resolve_process_group", self._member),
            ThreadPoolExecutor(self._size) as threads,
        ):
            futures = [threads.submit(self._run_rank, rank) for rank in ranks]
            try:
                for future in as_completed(futures):
                    future.result()
            finally:  # after a failure, the others would wait for good
                for inbox in self._inboxes.values():
                    inbox.put(None)
        by_result = zip(*(x.result() for x in futures), strict=True)
        return [torch.cat(x, 2) if x[0].ndim > 1 else torch.stack(x).sum(0) for x in by_result]

    def in_shard_order(self, whole: Tensor) -> Tensor:
        if whole.ndim == 1:
            return whole
        return torch.cat([self._shard(whole, rank) for rank in range(self._size)], 2)

    def _shard(self, x: Tensor | None, rank: int) -> Any:
        if x is None:
            return None
        if x.ndim == 1:  # every rank has all the sinks
            return x.detach()
        return zigzag_split(x.detach(), rank, self._size, dim=min(2, x.ndim - 1))

    def _member(self, name: str) -> _Member:
        return _Member(lambda: int(name), lambda: self._size)

    def _run_rank(self, rank: int) -> list[Tensor]:
        d_out, *inputs = self._shards[rank]
        settings = (self._window, None, TOLERANCE, self._backend, str(rank), "ring")
        arguments = (*inputs, *self._boundaries[rank], *settings)
        with self._turn:
            out, lse, distance, _ = operators.forward(*arguments)
            return [out, *operators.backward(d_out, out, lse, distance, *arguments)]

    def _transfer(
        self, message: Tensor | None, room: Tensor | None, group: _Member, shift: int, tag: int
    ) -> Callable[[], Tensor | None]:
        rank = group.rank()
        if message is not None:
            self._inboxes[rank, (rank + shift) % self._size, tag].put(message.clone())

        def wait() -> Tensor | None:
            if room is None:
                return None
            self._turn.release()
            received = self._inboxes[(rank - shift) % self._size, rank, tag].get()
            self._turn.acquire()
            if received is None:
                raise RuntimeError("another rank has failed")
            return received

        return wait
