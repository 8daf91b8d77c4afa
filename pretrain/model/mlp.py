"""megatron-core's gated MLP, and a faster form of it for the CPU."""

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor
from torch.nn.functional import linear, silu

from pretrain.config import Config

_LINEARS = MLPSubmodules(ColumnParallelLinear, linear_fc2=RowParallelLinear)


def mlp_spec(settings: Config, device_type: str) -> Any:
    parallel = settings.parallel
    # Under ZeRO-3, autograd's views of the weight would keep it whole until the backward pass.
    whole_weights = parallel.tensor == 1 and parallel.zero != 3
    if device_type == "cpu" and whole_weights and not settings.compile_mode(device_type):
        return TwoProductMLP
    return ModuleSpec(MLP, submodules=_LINEARS)


class TwoProductMLP(MLP):
    """Multiply by the gate's half of the first matrix and by the other half separately.

    One product's result is twice as large, which the CPU's allocator is slower to reuse, and its
    gradient has to be copied together from the halves.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config, _LINEARS, ffn_hidden_size=config.ffn_hidden_size)

    def forward(self, x: Tensor, **_: Any) -> tuple[Tensor, None]:
        gate, up = (linear(x, half) for half in self.linear_fc1.weight.chunk(2))
        return self.linear_fc2(silu(gate) * up)
