"""A faster linear layer for exactly two rows on a CPU, which is what a PCD step of one prompt has.

With two rows, MKL's x·Wᵀ takes 1.6 times as long as with one, while its W·xᵀ takes no longer.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from pretrain.patching import replaced


@contextmanager
def fast_two_row_linear(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is not nn.Linear or "forward" in vars(layer):
                continue
            if all(x.is_cpu and x.dtype == torch.float32 for x in layer.parameters()):
                stack.enter_context(replaced(layer, "forward", functools.partial(_forward, layer)))
        yield


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.numel() != 2 * layer.in_features:
        return nn.Linear.forward(layer, x)
    out = (layer.weight @ x.reshape(2, -1).T).T.contiguous().view(*x.shape[:-1], -1)
    return out if layer.bias is None else out + layer.bias
