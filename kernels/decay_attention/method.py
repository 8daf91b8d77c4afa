"""What a way to split the sequence must do. `method_table.py` lists those that there are."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .arguments import Inputs
from .block import Backend, Block, Chunks, Gradients, Partial, Segments, Upstream

# Of the operators. An exported model has a copy of these files, which must not replace them.
NAMESPACE = re.sub(r"\W", "_", __package__ or "", flags=re.ASCII)

Documents = Sequence[Segments] | None  # for each of `Method.blocks`, if the host knows them


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor
    distance: Tensor  # as in `Partial`, of the rows that this rank computed
    pairs: Tensor


# Attention with its backward pass: (inputs, a process group or None, a kept result or None).
Operator = Callable[[Inputs, Any, Attended | None], Attended]


class Method:
    """Attention on one device. A subclass takes and returns zigzag shards.

    It moves tensors in one of two places. Around the operator, in `attend`, autograd keeps what
    arrived. Inside it, in `forward` and `backward`, autograd keeps only the rank's own shards.
    What is sent must not depend on values, or ranks that prune differently would deadlock.
    """

    def obstacle(self, kv_heads: int, size: int) -> str | None:
        """Why it cannot split these heads over `size` ranks."""
        return None

    def blocks(self, length: int, rank: int, size: int) -> list[Chunks]:
        """Where the blocks that a rank computes lie, if each shard has `length` tokens."""
        whole = [range(length * size)]
        return [(whole, whole)]

    def attend(
        self, operator: Operator, inputs: Inputs, group: Any, kept: Attended | None
    ) -> Attended:
        return operator(inputs, group, kept)

    def forward(
        self, backend: Backend, own: Block, group: Any, documents: Documents
    ) -> tuple[Partial, Tensor]:
        """As `Backend.forward`. `own` is the rank's queries against its own keys."""
        return backend.forward(with_segments(own, documents, 0), None, own.queries.q.dtype)

    def backward(
        self, backend: Backend, own: Block, upstream: Upstream, group: Any, documents: Documents
    ) -> Gradients:
        """The gradients of `own`'s queries and keys, from all ranks."""
        block = with_segments(own, documents, 0)
        return backend.backward(block, upstream, None, own.queries.q.dtype)


def with_segments(block: Block, documents: Documents, index: int) -> Block:
    return block if documents is None else block._replace(segments=documents[index])
