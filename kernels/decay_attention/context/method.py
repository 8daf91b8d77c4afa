"""What a way to split the sequence must do. `method_table.py` lists those that there are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..arguments import Inputs
from ..block import Backend, Chunks, Segments
from ..operators import Attended
from .zigzag import zigzag_cumsum, zigzag_positions

# Attention with its backward pass: (inputs, a process group or None, a kept result or None).
Operator = Callable[[Inputs, Any, Attended | None], Attended]


class Method:
    """A way to split the sequence, which takes and returns zigzag shards.

    A subclass moves tensors in one of two places. Around the operator, in `attend`, autograd keeps
    what arrived. Inside it, autograd keeps only the rank's own shards: there the operator makes an
    instance and calls its `forward` and `backward`, as a `Backend`'s, on the rank's own block.
    What is sent must not depend on values, or ranks that prune differently would deadlock.
    """

    def __init__(self, backend: Backend, ring: str, documents: Sequence[Segments] | None) -> None:
        """`documents` has an entry for each of `blocks`, if the host knows them."""
        self.backend, self.group, self.documents = backend, group_named(ring), documents

    @staticmethod
    def obstacle(kv_heads: int, size: int) -> str | None:
        """Say why these heads cannot be split over `size` ranks, or return None."""
        return None

    @staticmethod
    def blocks(length: int, rank: int, size: int) -> list[Chunks]:
        """Where the blocks that a rank computes lie, if each shard has `length` tokens."""
        whole = [range(length * size)]
        return [(whole, whole)]

    @staticmethod
    def attend(operator: Operator, inputs: Inputs, group: Any, kept: Attended | None) -> Attended:
        return operator(inputs, group, kept)

    def positions(self, inputs: Inputs) -> Tensor:
        """The positions of the rank's keys in the whole sequence, [batch, 1, n]."""
        if inputs.key_mask is not None:
            return zigzag_cumsum(inputs.key_mask[:, None], self.group)
        (batch, _, n, _), rank, size = inputs.k.shape, self.group.rank(), self.group.size()
        return zigzag_positions(size * n, rank, size, inputs.k.device).expand(batch, 1, n)

    def segments(self, block: int) -> Segments | None:
        return None if self.documents is None else self.documents[block]


def group_named(name: str) -> dist.ProcessGroup:
    """Find a process group by its name, which is how operators take one."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
