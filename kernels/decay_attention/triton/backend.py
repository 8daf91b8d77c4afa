"""The Triton backend: build a block's schedule, and launch the kernels over it."""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import backends
from ..block import Block, Gradients, Partial, Upstream, is_learned
from .kernels import forward_kernel, key_backward_kernel, query_backward_kernel
from .schedule import Runs, Schedule, Side
from .tables import GRAIN, padded, scalars, vectors
from .tuning import Launch, table, tuning_for

table()  # so that a bad one is refused when the backend is chosen, before any work


def forward(block: Block, running: Partial | None, dtype: torch.dtype) -> tuple[Partial, Tensor]:
    launch, block = tuning_for(block).forward, _readable_block(block)
    q, rate = block.queries[:2]
    result = running or Partial(_vectors_like(q, dtype), _scalars_like(q), _scalars_like(rate))
    with on_device(q):
        schedule = Schedule(block, None if running is None else running.lse, None)
        runs = schedule.key_runs(launch)
        _launch(forward_kernel, launch, schedule, runs, (q,), result, add=running is not None)
    return result, runs.pairs.sum(-1)


def backward(
    block: Block, upstream: Upstream, totals: Gradients | None, dtype: torch.dtype
) -> Gradients:
    tuning, block, add = tuning_for(block), _readable_block(block), totals is not None
    upstream = upstream._replace(d_out=readable(upstream.d_out), out=readable(upstream.out))
    (q, rate, query_clock, *_), (k, v, exposure, key_clock, *_) = block.queries, block.keys
    learned = is_learned(key_clock)
    totals = totals or Gradients(
        q=_vectors_like(q, dtype),
        rate=_scalars_like(rate),
        query_clock=_scalars_like(query_clock if learned else None),
        k=_vectors_like(k, dtype),
        v=_vectors_like(v, dtype),
        exposure=_scalars_like(exposure),
        key_clock=_scalars_like(key_clock if learned else None),
    )
    with on_device(q):
        schedule = Schedule(block, upstream.lse, upstream)
        launch, held = tuning.query_backward, (q, upstream.d_out)
        runs = schedule.key_runs(launch)
        _launch(query_backward_kernel, launch, schedule, runs, held, totals[:3], add)
        launch = tuning.key_backward
        runs = schedule.query_runs(launch)
        _launch(key_backward_kernel, launch, schedule, runs, (k, v), totals[3:], add)
    return totals


def on_device(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()


def readable(x: Tensor) -> Tensor:
    """Copy only the vectors that the kernels cannot read as they are."""
    if triton.knobs.runtime.interpret and x.dtype == torch.bfloat16:
        x = x.float()  # the interpreter's bfloat16 products are wrong
    return x.contiguous() if x.stride(3) != 1 or x.stride(2) * GRAIN.value >= 2**31 else x


def _readable_block(block: Block) -> Block:
    queries, keys = block.queries, block.keys
    return block._replace(
        queries=queries._replace(q=readable(queries.q)),
        keys=keys._replace(k=readable(keys.k), v=readable(keys.v)),
    )


def _vectors_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, dtype))


def _scalars_like(x: Tensor | None) -> Any:
    return None if x is None else x.new_empty(x.shape[:3], dtype=torch.float32)


def _suits_tma(x: Tensor) -> bool:
    offsets = (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3]))
    return all(offset % 16 == 0 for offset in offsets) and 0 not in x.stride()


def _launch(
    kernel: Any,
    launch: Launch,
    schedule: Schedule,
    runs: Runs,
    held: tuple[Tensor, ...],
    results: tuple[Tensor | None, ...],
    add: bool,
) -> None:
    """Launch a kernel. Each program holds a tile of `held`, and writes that tile of `results`."""
    block, sides = schedule.block, (schedule.queries, schedule.keys)
    own, other = sides[::-1] if kernel is key_backward_kernel else sides
    tma = launch.tma and all(map(_suits_tma, other.streamed))
    tile = [1, 1, launch.other, padded(schedule.d)]
    kernel[own.order.slots // launch.own, held[0].shape[1], schedule.batch](
        *map(vectors, held),
        *(TensorDescriptor.from_tensor(x, tile) if tma else vectors(x) for x in other.streamed),
        *(vectors(x) if x is not None and x.ndim == 4 else scalars(x) for x in results),
        *_tables(own),
        *_tables(other),
        *runs,
        scale=block.scale,
        length=other.streamed[0].shape[2],
        group=schedule.group,
        classes=other.order.classes,
        undecayed=schedule.undecayed,
        D=schedule.d,
        OWN=launch.own,
        OTHER=launch.other,
        DECAY=block.queries.rate is not None,
        EXPOSED=block.keys.exposure is not None,
        SPLIT_CLOCK=is_learned(block.keys.clock),
        TMA=tma,
        ADD=add,
        num_warps=launch.warps,
        num_stages=launch.stages,
        # As in schedule.py. The other architectures' kernels do not need it.
        maxnreg=255 if backends.architecture(held[0].device) == 100 else None,
    )


def _tables(side: Side) -> tuple[Tensor, Tensor, int]:
    return side.indices, side.scalars, side.order.slots
