"""Attention as two `torch.library` operators, which torch.compile calls without looking inside.

`forward` and `backward` are their bodies. Operators cannot return None, so an empty tensor stands
for a result that a call does not have.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import (
    Inputs,
    causal_block,
    check_values,
    positions_of,
    pruned,
    scale_of,
    with_clock,
    without_autocast,
)
from .backends import load_backend
from .block import (
    Backend,
    Block,
    Gradients,
    Partial,
    Segments,
    add_sinks,
    laid_out_like,
    sinks_backward,
    upstream_of,
    working_dtype,
)

# The operators' namespace. An export has a copy of this file, which must not replace them.
NAMESPACE = re.sub(r"\W", "_", __package__ or "", flags=re.ASCII)
# The ways to split a sequence, by name. context/ enters them, so that exports can leave it out.
SPLIT_METHODS: dict[str, Any] = {}
_TENSORS = 11  # `forward` takes this many first
_DIFFERENTIABLE = (0, 1, 2, 3, 4, 5, 8)  # q, k, v, rate, exposure, clock and sinks


class Attended(NamedTuple):
    """The forward operator's results."""

    out: Tensor
    lse: Tensor
    distance: Tensor  # as in `Partial`, of the rows that this rank computed
    pairs: Tensor


def forward(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor | None, exposure: Tensor | None,
    clock: Tensor | None, doc_ids: Tensor | None, key_mask: Tensor | None, sinks: Tensor | None,
    offsets: Tensor | None, sizes: Tensor | None, window: int | None,
    scale: float | None, tolerance: float, backend: str, ring: str | None, method: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Compute `Attended`. `offsets` and `sizes` are `Boundaries`; `ring` names a process group."""
    inputs = Inputs(q, k, v, rate, exposure, clock, doc_ids, key_mask, sinks)
    check_values(inputs)
    worker, block = _work(inputs, offsets, sizes, window, scale, tolerance, backend, ring, method)
    with without_autocast(q.device):
        result, pairs = worker.forward(block, None, q.dtype)
        if sinks is not None:
            result = add_sinks(result, sinks)
    distance = result.lse.new_empty(0) if result.distance is None else result.distance
    out = laid_out_like(_blank(q, backend, "meta"), result.out)
    return out, result.lse.contiguous(), distance.contiguous(), pairs.contiguous()


def backward(
    d_out: Tensor, out: Tensor, lse: Tensor, distance: Tensor,
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor | None, exposure: Tensor | None,
    clock: Tensor | None, doc_ids: Tensor | None, key_mask: Tensor | None, sinks: Tensor | None,
    offsets: Tensor | None, sizes: Tensor | None, window: int | None,
    scale: float | None, tolerance: float, backend: str, ring: str | None, method: str,
) -> list[Tensor]:  # fmt: skip
    """The gradients of q, k and v, and of rate, exposure, clock and sinks where they are given."""
    inputs = Inputs(q, k, v, rate, exposure, clock, doc_ids, key_mask, sinks)
    worker, block = _work(inputs, offsets, sizes, window, scale, tolerance, backend, ring, method)
    upstream = upstream_of(d_out, Partial(out, lse, None if rate is None else distance))
    with without_autocast(q.device):
        gradients = worker.backward(block, upstream, None, q.dtype)
        d_sinks = None if sinks is None else sinks_backward(sinks, upstream, gradients.rate)
    pairs = zip((inputs[n] for n in _DIFFERENTIABLE), (*_by_input(gradients), d_sinks), strict=True)
    return [
        laid_out_like(_blank(x, backend, "meta"), gradient)
        for x, gradient in pairs
        if x is not None and gradient is not None
    ]


forward_operator = torch.library.custom_op(f"{NAMESPACE}::forward", forward, mutates_args=())
backward_operator = torch.library.custom_op(f"{NAMESPACE}::backward", backward, mutates_args=())


@forward_operator.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, rate: Tensor | None, *rest: Any) -> Any:
    lse = q.new_empty(q.shape[:3], dtype=working_dtype(q))
    distance = lse.new_empty(0 if rate is None else lse.shape)
    out = _blank(q, backend=rest[-3])
    return out, lse, distance, q.new_empty(q.shape[:2], dtype=torch.long)


@backward_operator.register_fake
def _backward_shapes(d_out: Tensor, out: Tensor, lse: Tensor, distance: Tensor, *rest: Any) -> Any:
    return [_blank(rest[n], backend=rest[-3]) for n in _DIFFERENTIABLE if rest[n] is not None]


def save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[:3], *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill tensors of zeros for those


def differentiate(ctx: Any, d_out: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    out, lse, distance, *tensors = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * (_TENSORS + len(ctx.settings))
    if d_out is not None:
        found = backward_operator(d_out, out, lse, distance, *tensors, *ctx.settings)
        given = [n for n in _DIFFERENTIABLE if tensors[n] is not None]
        for n, gradient in zip(given, found, strict=True):
            gradients[n] = gradient
    return tuple(gradients)


forward_operator.register_autograd(differentiate, setup_context=save_for_backward)


def _work(
    inputs: Inputs, offsets: Tensor | None, sizes: Tensor | None, window: int | None,
    scale: float | None, tolerance: float, backend: str, ring: str | None, method: str,
) -> tuple[Backend, Block]:  # fmt: skip
    """Return what computes a call, and the block of this rank's queries against its own keys."""
    worker, positions, ranks = load_backend(backend), positions_of, 1
    documents = None if offsets is None or sizes is None else _segments(offsets, sizes)
    if ring is not None:
        worker = split = SPLIT_METHODS[method](worker, ring, documents)
        positions, ranks = split.positions, split.group.size()
    inputs, scale = with_clock(inputs, positions), scale_of(inputs.q, scale)
    block = causal_block(inputs, scale, window=window, positions=positions)
    block = pruned(block, tolerance, ranks)
    return worker, block._replace(segments=documents[0]) if documents and ranks == 1 else block


def _segments(offsets: Tensor, sizes: Tensor) -> list[Segments]:
    """Unpack `Boundaries` into the segments of each block."""
    return [
        Segments(
            own[0, :count],
            own[1, :count],
            m,
            n,
            bool(whole),
            tuple(zip(x[::2], x[1::2], strict=True)),
        )
        for own, (count, m, n, whole, *x) in zip(offsets, sizes.tolist(), strict=True)
    ]


def _by_input(gradients: Gradients) -> tuple[Tensor | None, ...]:
    """Order gradients like `Inputs`. The clock's is the sum of its two roles."""
    q, rate, query_clock, k, v, exposure, clock = gradients
    if clock is not None and query_clock is not None:
        clock = clock.double()
        clock[..., -query_clock.shape[-1] :].add_(query_clock)
    return q, k, v, rate, exposure, clock


def _blank(x: Tensor, backend: str, device: str | None = None) -> Tensor:
    """A result for `x`, with the dtype and strides that the fakes promise.

    torch's own kernels lay their results out like their inputs. The others' are contiguous.
    """
    layout = torch.preserve_format if backend == "varlen" else torch.contiguous_format
    return torch.empty_like(x, device=device, memory_format=layout)
