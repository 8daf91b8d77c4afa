"""Count the pairs that the Triton kernels would compute, by building their schedules alone."""

import contextlib
import warnings
from collections.abc import Iterator
from unittest import mock

import torch
import triton
from torch import Tensor

from decay_attention import choose_backend, zigzag_split
from decay_attention.arguments import Inputs, causal_block, pruned, scale_of, with_clock
from decay_attention.backends import load_backend
from decay_attention.block import Block, cut
from decay_attention.context.zigzag import hop_tokens
from decay_attention.triton import schedule_kernels as triton_schedule_kernels
from decay_attention.triton.schedule import Schedule
from decay_attention.triton.tuning import entry_name, table


@torch.no_grad()
def scheduled_pairs(tensors: dict[str, Tensor], tolerance: float, ring: int = 1) -> Tensor:
    """[3, batch, heads]: for each of sm_90's kernels, over all ranks. `tensors` has a decay."""
    inputs = with_clock(Inputs._make(map(tensors.get, Inputs._fields)))
    q, totals = inputs.q, 0
    gates = next(gate for gate in ("clock", "exposure", "rate") if gate in tensors)
    tuning = table()[entry_name(90, q.shape[-1], gates)]
    backend = load_backend(choose_backend(q, decay=True))  # it gives the floors
    shards = [
        pruned(causal_block(_shard(inputs, rank, ring), scale_of(q, None)), tolerance, ring)
        for rank in range(ring)
    ]
    for rank in range(ring):
        hops, result, forward = list(_hops(shards, rank)), None, []
        for block, rows in hops:
            running = None if result is None else cut(result, rows)
            with _in_long_chunks():
                schedule = Schedule(block, None if running is None else running.lse, None)
                forward.append(schedule.key_runs(tuning.forward))
            merged = backend.forward(block, running, torch.float32)[0]
            result = result or merged
        for (block, rows), runs in zip(hops, forward, strict=True):
            with _in_long_chunks():
                schedule = Schedule(block, result.lse[:, :, rows], None)
                backward = (
                    schedule.key_runs(tuning.query_backward),
                    schedule.query_runs(tuning.key_backward),
                )
            totals += torch.stack([x.pairs.sum(-1) for x in (runs, *backward)])
    return totals


def _shard(inputs: Inputs, rank: int, size: int) -> Inputs:
    return Inputs._make(
        None if x is None else zigzag_split(x, rank, size, min(2, x.ndim - 1)) for x in inputs
    )


def _hops(shards: list[Block], rank: int) -> Iterator[tuple[Block, slice]]:
    """The blocks of one rank, and which of its queries each covers."""
    own = shards[rank]
    yield own, slice(None)
    for hop in range(1, len(shards)):
        rows, columns = hop_tokens(own.keys.k.shape[2], rank, hop)
        queries, keys = cut(own.queries, rows), cut(shards[rank - hop].keys, columns)
        yield own._replace(queries=queries, keys=keys, causal=False), rows


@contextlib.contextmanager
def _in_long_chunks() -> Iterator[None]:
    """The interpreter pays by the program, and the schedule does not depend on their size."""
    with contextlib.ExitStack() as stack:
        if triton.knobs.runtime.interpret:
            stack.enter_context(mock.patch.object(triton_schedule_kernels.CHUNK, "value", 4096))
            stack.enter_context(mock.patch.object(triton_schedule_kernels.OWN_TILES, "value", 512))
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # of a rate of 0
        yield
