"""How the Triton kernels find their data.

A side is a block's queries or its keys. Its tokens sit in slots, and a tile is a run of slots. Each
side has three tables, by batch and query head, with the fields below:
    indices  int32   [fields, slots]
    scalars  float32 [fields, slots]
    summary  float64 [fields, slots / STRIP]: the greatest value in each strip of slots
The caller's tensors come as (pointer, strides). Offsets are 64-bit, except inside a streamed tile.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: N803

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .tuning import TILES

STRIP, GRAIN = tl.constexpr(min(TILES)), tl.constexpr(max(TILES))
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
NO_PEAK = tl.constexpr(-3e38)  # finite, so that a row with no key yet has no NaN


def _fields(count: int) -> list[Any]:
    """Constants that number a table's `count` fields, and then `count` itself."""
    return [tl.constexpr(number) for number in range(count + 1)]


# TOKEN is −1 in an unused slot, and SHOWN is −1 on padding too. A slot sees the other side's SHOWN
# tokens from FIRST up to, but without, STOP. Causality, documents and the window come down to
# those two.
TOKEN, SHOWN, FIRST, STOP, INDICES = _fields(4)
# A clock is the sum of two floats, whose differences keep float64's precision. GATE is a query's
# rate or a key's exposure. The forward pass has a query's CEILING where the backward has its LSE.
# A rate, CEILING and LSE are in base 2, as the logits are.
CLOCK, CLOCK_REST, GATE, LSE, DELTA, DISTANCE, QUERY_SCALARS = _fields(6)
CEILING, KEY_SCALARS = LSE, tl.constexpr(3)
# A least value is stored negated. LEAST_SHOWN counts the −1s, and LEAST_TOKEN does not.
# Queries have the least clock and the most reach; keys the most clock and the least exposure.
(
    LEAST_SHOWN, LEAST_TOKEN, MOST_TOKEN, LEAST_FIRST, MOST_FIRST, LEAST_STOP, MOST_STOP,
    NEAREST_CLOCK, WIDEST_GATE, SUMMARIES,
) = _fields(9)  # fmt: skip


def vectors(x: Tensor | None) -> tuple[Any, ...] | None:
    """A kernel's argument for [batch, heads, tokens, d]: the tensor and strides. d is dense."""
    return None if x is None else (x, *x.stride()[:3])


def scalars(x: Tensor | None) -> tuple[Any, ...] | None:
    """A kernel's argument for [batch, heads or 1, tokens] or [batch, tokens], with its strides.

    Triton compiles anew for a stride that is 1 or no multiple of 16, which depends on the length.
    So strides go in sixteenths.
    """
    if x is None:
        return None
    x = x if x.ndim == 3 else x[:, None]
    batch, head, token = (16 * stride for stride in x.stride())
    return x, batch, head * (x.shape[1] > 1), token


@triton.constexpr_function
def padded(size):
    return max(16, triton.next_power_of_2(size))


@triton.jit
def place():
    """This program's batch, head and their flat index, in a grid of (parts, heads, batch)."""
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    return batch, head, batch * tl.num_programs(1) + head


@triton.jit
def scalars_at(X, batch, head, tokens):
    return X[0] + (batch * X[1] + head * X[2] + tl.cast(tokens, tl.int64) * X[3]) // 16


@triton.jit
def load_scalars(X, batch, head, tokens, other):
    """Load one number for each token. Token −1 gives `other`."""
    return tl.load(scalars_at(X, batch, head, tokens), tokens >= 0, other)


@triton.jit
def store_scalars(X, batch, head, tokens, values, ADD: tl.constexpr):
    if ADD:
        values += load_scalars(X, batch, head, tokens, 0.0)
    tl.store(scalars_at(X, batch, head, tokens), values, tokens >= 0)


@triton.jit
def _vectors_at(X, batch, head, tokens, D: tl.constexpr):
    columns = tl.arange(0, padded(D))[None, :]
    rows = X[0] + batch * X[1] + head * X[2] + tokens.to(tl.int64) * X[3]
    return rows[:, None] + columns, (tokens >= 0)[:, None] & (columns < D)


@triton.jit
def load_vectors(X, batch, head, tokens, D: tl.constexpr):
    """Load one vector for each token. Token −1 gives zeros."""
    pointers, mask = _vectors_at(X, batch, head, tokens, D)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_vectors(X, batch, head, tokens, values, D: tl.constexpr, ADD: tl.constexpr):
    pointers, mask = _vectors_at(X, batch, head, tokens, D)
    if ADD:  # loading them would spill registers; with one writer, the order of sums is fixed
        tl.atomic_add(pointers, values, mask, sem="relaxed")
    else:
        tl.store(pointers, values.to(X[0].dtype.element_ty), mask)


@triton.jit
def field(table, FIELD: tl.constexpr, slots, where):
    return tl.load(table + FIELD * slots + where)


@triton.jit
def row_cutoffs(rate, cutoff, tail):
    """`cutoffs` of block.py. A rate of 0 or NaN gets the plain cutoff."""
    geometric = tail + tl.log(1 + 1 / tl.abs(rate))
    return tl.where(geometric < cutoff, geometric, cutoff)
