"""Give the layers their gates' parameters in float32, in a model of 16 bits.

DeepSpeed keeps all of a model's parameters in one dtype. In bfloat16, a strength of 16 moves in
steps of 0.125, so the model would not see what its float32 master weight has learned.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrain.model.compiling import with_parameters
from pretrain.model.transformer import Transformer
from pretrain.model.weights import is_gate, shards
from pretrain.parallel import patches


class Float32Gates:
    """Float32 copies of the gates. Build it before the engine rounds them; then `set_masters`."""

    def __init__(self, model: Transformer) -> None:
        self._replicas = model.replicas
        self._values: dict[nn.Parameter, Tensor] = {}
        if model.config.params_dtype == torch.float32:
            return
        gates = (x for x, (part, *_) in shards(model) if is_gate(part.name))
        self._values = {x: x.detach().clone() for x in gates}
        for layer in model.decoder.layers:
            attention = layer.self_attention
            parts = filter(None, (attention.encoding, attention.local_mixing))
            layer.forward = with_parameters(layer.forward, self._in_float32, *parts)

    def set_masters(self, engine: Any) -> None:
        for parameter, values in self._values.items():
            own, master = _own_master(engine, parameter, values)
            master.copy_(own)

    def update(self, engine: Any) -> None:
        """Gather the master weights, after they have changed. All replicas call this."""
        if not (tensors := list(self._values.values())):
            return
        sizes = [x.numel() for x in tensors]
        whole = tensors[0].new_zeros(sum(sizes))
        for parameter, part in zip(self._values, whole.split(sizes), strict=True):
            own, master = _own_master(engine, parameter, part)
            own.copy_(master)
        dist.all_reduce(whole, group=self._replicas)
        torch._foreach_copy_([x.view(-1) for x in tensors], whole.split(sizes))

    def _in_float32(self, parameter: nn.Parameter) -> Tensor:
        return _StandIn.apply(parameter, self._values[parameter])


def _own_master(engine: Any, parameter: nn.Parameter, values: Tensor) -> tuple[Tensor, Tensor]:
    """The part of `values` whose master weights this rank holds, and those weights."""
    start, states = patches.own_fragment(engine, parameter, ()) or (
        0,
        {"weight": values.new_empty(0)},
    )
    master = states["weight"].detach().view(-1)
    own = values.view(-1)[start : start + len(master)]
    return own, master[: len(own)]  # ZeRO-3 pads its last part


class _StandIn(torch.autograd.Function):
    """Has the float32 values, and passes their gradient on to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, values: Tensor) -> Tensor:
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
