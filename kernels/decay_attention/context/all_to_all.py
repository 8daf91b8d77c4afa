"""All-to-all: ranks trade their shards of all heads for whole sequences of a few, and back.

Rank r gets the r-th block of key/value heads, with their query heads, and attends as one device.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..arguments import Inputs
from ..operators import NAMESPACE, Attended
from .messages import contents, empty_message
from .method import Method, Operator, group_named
from .zigzag import deal_shards, join_shards


class AllToAll(Method):
    @staticmethod
    def obstacle(kv_heads: int, size: int) -> str | None:
        if kv_heads % size:
            return f"cannot deal {kv_heads} key/value heads out to {size} ranks"
        return None

    @staticmethod
    def attend(operator: Operator, inputs: Inputs, group: Any, kept: Attended | None) -> Attended:
        heads, name = inputs.q.shape[1], group.group_name
        share = heads // group.size()
        own = slice(group.rank() * share, (group.rank() + 1) * share)
        *shards, sinks = inputs
        given = [x for x in shards if x is not None]
        floats = len([x for x in given if x.is_floating_point()])  # these come first
        # Only the shard of a result is kept, and it joins the inputs' message.
        results = [] if kept is None else [kept.out, kept.lse]
        arrived = iter(_exchange(given + results, floats, True, name))
        tensors = [None if x is None else next(arrived) for x in shards]
        whole = Inputs._make([*tensors, None if sinks is None else sinks[own]])

        if kept is None:
            result = operator(whole, None, None)
            out, lse = _exchange([result.out, result.lse], 1, False, name)
        else:
            by_head = Attended(next(arrived), next(arrived), kept.distance, kept.pairs[:, own])
            result = operator(whole, None, by_head)
            out, lse = _KeptShard.apply(result.out, kept.out, name), kept.lse
        return Attended(out, lse, result.distance, pad(result.pairs, (own.start, heads - own.stop)))


def exchange(
    tensors: list[Tensor], differentiable: int, to_heads: bool, ranks: str
) -> list[Tensor]:
    """Turn [batch, heads, shard, ...] into [batch, heads / size, sequence, ...], or back.

    Every rank gets the whole of a [batch, shard]. The first `differentiable` have gradients.
    """
    group = group_named(ranks)
    size = group.size()
    like = [_part(x, to_heads, size) for x in tensors]
    message = empty_message(like, size)
    for places, x in zip(contents(message, like), tensors, strict=True):
        if to_heads:
            places.copy_(x if x.ndim == 2 else _by_rank(x, size))
        else:
            deal_shards(x, places)
    received = torch.empty_like(message)
    dist.all_to_all_single(received, message, group=group)
    del message, places
    if to_heads:
        return [join_shards(x) for x in contents(received, like)]
    results = _exchanged_shapes(tensors, differentiable, to_heads, ranks)
    for result, parts in zip(results, contents(received, like), strict=True):
        _by_rank(result, size).copy_(parts)
    return results


def _part(x: Tensor, to_heads: bool, size: int) -> Tensor:
    """A slice of `x` with the shape that one rank sends to another."""
    if not to_heads:
        return x[:, :, : x.shape[2] // size]
    return x if x.ndim == 2 else x[:, : x.shape[1] // size]


def _by_rank(x: Tensor, size: int) -> Tensor:
    return x.unflatten(1, (size, -1)).transpose(0, 1)


_exchange = torch.library.custom_op(f"{NAMESPACE}::exchange", exchange, mutates_args=())


@_exchange.register_fake
def _exchanged_shapes(
    tensors: list[Tensor], differentiable: int, to_heads: bool, ranks: str
) -> list[Tensor]:
    size = group_named(ranks).size()

    def shape(batch: int, *rest: int) -> tuple[int, ...]:
        if len(rest) == 1:
            return batch, rest[0] * size
        if to_heads:
            return batch, rest[0] // size, rest[1] * size, *rest[2:]
        return batch, rest[0] * size, rest[1] // size, *rest[2:]

    return [x.new_empty(shape(*x.shape)) for x in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings = inputs[1:]
    ctx.mark_non_differentiable(*output[inputs[1] :])
    ctx.set_materialize_grads(False)  # or autograd would fill tensors of zeros for those


def _differentiate(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    count, to_heads, ranks = ctx.settings
    found = list(gradients[:count])
    if found[0] is not None:  # attention gives all of them, or none
        found = _exchange(found, count, not to_heads, ranks)
    return [*found, *[None] * (len(gradients) - count)], None, None, None


_exchange.register_autograd(_differentiate, setup_context=_save)


class _KeptShard(torch.autograd.Function):
    """The exchange of `out` from heads to shards, when its result is at hand."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, shard: Tensor, ranks: str) -> Tensor:
        ctx.ranks = ranks
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, d_shard: Tensor) -> tuple[Tensor, None, None]:
        return _exchange([d_shard], 1, True, ctx.ranks)[0], None, None
