"""Several tensors in one buffer of bytes, so that they travel as one message.

`like` gives the tensors' shapes and dtypes, with None for one that a call does not have.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes; kernels load aligned tensors faster, and are compiled for them


def empty_message(like: Sequence[Any], *ranks: int) -> Tensor:
    """Allocate a message for tensors `like` these: [bytes], or [ranks, bytes] for a collective."""
    return like[0].new_empty(*ranks, _starts(like)[-1], dtype=torch.uint8)


def contents(message: Tensor, like: Sequence[Any]) -> list[Any]:
    """Views of a message. Each has the message's `ranks` first, if it has them."""

    def view(x: Tensor, start: int) -> Tensor:
        return message[..., start : start + x.nbytes].view(x.dtype).unflatten(-1, x.shape)

    return [None if x is None else view(x, at) for x, at in zip(like, _starts(like), strict=False)]


def packed(tensors: Sequence[Any]) -> Tensor:
    message = empty_message(tensors)
    for place, tensor in zip(contents(message, tensors), tensors, strict=True):
        if tensor is not None:
            place.copy_(tensor)
    return message


def _starts(tensors: Sequence[Any]) -> list[int]:
    """Where each tensor starts in a message, and where the message ends."""
    sizes = (0 if x is None else x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors)
    return list(itertools.accumulate(sizes, initial=0))
