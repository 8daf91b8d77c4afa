"""The attention module that megatron-core's transformer layer calls."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from decay_attention import zigzag_cumsum
from decay_attention.arguments import Inputs
from decay_attention.boundaries import Boundaries
from decay_attention.interface import attend
from decay_attention.operators import Attended
from pretrain.config.training import AttentionConfig

from .architecture import Architecture
from .builtin_encodings import Gate
from .counters import Counters
from .encoding import Encoded, Encoding
from .length_scale import LengthScale, blank
from .norm import RMSNorm


class Packing(NamedTuple):
    """What the layers know of a micro-batch's zigzag shard. The tensors are [batch, tokens]."""

    doc_ids: Tensor
    positions: Tensor
    has_next: Tensor  # False on padding and a document's last token, whose outputs nothing reads
    boundaries: Boundaries | None
    # Attention's results by layer, from the forward pass until recompute takes them.
    kept: dict[int, Attended] | None


class ParallelAttention(nn.Module):
    def __init__(
        self,
        config: Any,
        layer_number: int,
        pg_collection: Any,
        architecture: Architecture,
        custom: type[Encoding] | None,
        settings: AttentionConfig,
        method: str,
        counters: Counters,
        **_: Any,
    ) -> None:
        super().__init__()
        self.tensor_group, self.ring = pg_collection.tp, pg_collection.cp
        self.head_size = architecture.head_size
        self._attend = functools.partial(
            attend, ring=self.ring, method=method,
            tolerance=settings.tolerance, backend=settings.backend,
        )  # fmt: skip
        rank, ranks = self.tensor_group.rank(), self.tensor_group.size()
        heads = (architecture.heads, architecture.kv_heads, architecture.kv_heads)
        self.qkv_heads = [count // ranks for count in heads]

        # The gates need the gathered input too, so `forward` gathers it once for both.
        gathered = copy.copy(config)
        gathered.sequence_parallel = False
        self.qkv = ColumnParallelLinear(
            architecture.width, sum(heads) * self.head_size, bias=architecture.qkv_bias,
            config=gathered, init_method=config.init_method, disable_grad_reduce=True,
        )  # fmt: skip
        self.output = RowParallelLinear(
            architecture.heads * self.head_size, architecture.width, bias=False,
            config=config, init_method=config.init_method,
            input_is_parallel=True, skip_bias_add=True,
        )  # fmt: skip
        norm: Callable[..., nn.Module] = RMSNorm if architecture.qk_norm else nn.Identity
        self.q_norm = norm(self.head_size, architecture.norm_eps)
        self.k_norm = norm(self.head_size, architecture.norm_eps)
        self.encoding = architecture.build_encoding(
            layer_number - 1, custom, config.params_dtype, rank, ranks
        )
        self.custom, self.counters, self.layer = custom is not None, counters, layer_number - 1
        self.window = architecture.window(self.layer)
        self.length_scale = architecture.layer_scale(self.layer)
        zeros = torch.zeros(architecture.heads, dtype=config.params_dtype)
        self.sinks = nn.Parameter(zeros.clone()) if architecture.sinks else None
        self.output_gate = (
            Gate(architecture.width, zeros).to(zeros.dtype) if architecture.output_gate else None
        )

    def encode(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        # Built anew, since torch 2.11 cannot return `_replace`'s result from a compiled function.
        return Encoded(*self.encoding(x, self.q_norm(q), self.k_norm(k), positions))

    def forward(self, x: Tensor, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        """x is [tokens / tensor ranks, batch, width], and so is the result. There is no bias."""
        encoded, v, gate = self.project(x, packed_seq_params.positions)
        return self.combine(self.attend(encoded, v, packed_seq_params), gate), None

    def project(self, x: Tensor, positions: Tensor) -> tuple[Encoded, Tensor, Tensor | None]:
        """The last result is the output gate's logits."""
        x = gather_from_sequence_parallel_region(x, group=self.tensor_group)
        heads = self.qkv(x)[0].unflatten(-1, (-1, self.head_size))
        q, k, v = (part.permute(1, 2, 0, 3) for part in heads.split(self.qkv_heads, 2))
        x, own = x.transpose(0, 1), self.encoding.site.own_heads
        gate = None if self.output_gate is None else self.output_gate(x, own)
        return self.encode(x, q, k, positions), v, gate

    def combine(self, out: Tensor, gate: Tensor | None) -> Tensor:
        if gate is not None:
            out = out * gate.sigmoid().to(out.dtype)[..., None]
        return self.output(out.permute(2, 0, 1, 3).flatten(2).contiguous())[0]

    def attend(self, encoded: Encoded, v: Tensor, packing: Packing) -> Tensor:
        q, k, rate, exposure, tick = encoded
        if self.custom:
            rate, exposure, tick = map(self._non_negative, (rate, exposure, tick))
        clock = None if tick is None else zigzag_cumsum(tick, self.ring)
        inputs = Inputs(q, k.to(v.dtype), v, rate, exposure, clock, packing.doc_ids, None)
        sinks = None if self.sinks is None else self.sinks[self.encoding.site.own_heads]
        scale = self.length_scale
        if scale and q.shape[2] * self.ring.size() > scale.trained_length:  # never in training
            q = self._scaled_queries(scale, Encoded(q, k, rate, exposure, tick), inputs, packing)
        result = self._attend(
            inputs._replace(q=q.to(v.dtype), sinks=sinks),
            window=self.window,
            boundaries=packing.boundaries,
            kept=packing.kept.pop(self.layer) if packing.kept and torch.is_grad_enabled() else None,
        )
        if torch.is_grad_enabled():  # so not in validation, and once under recompute
            self.counters.pairs[self.layer] += result.pairs.sum()
            if self.counters.watch_gates:
                self.counters.add_gates(self.encoding, encoded, packing.has_next)
        elif packing.kept is not None:
            packing.kept[self.layer] = result
        return result.out

    def _scaled_queries(
        self, scale: LengthScale, encoded: Encoded, inputs: Inputs, packing: Packing
    ) -> Tensor:
        def log_keys(window: int | None) -> Tensor:
            q, k = blank(inputs.q.to(inputs.v.dtype)), blank(inputs.k)
            return self._attend(inputs._replace(q=q, k=k, v=k), window=window).lse

        return scale.queries(encoded, packing.positions, log_keys)

    def _non_negative(self, gate: Tensor | None) -> Tensor | None:
        if gate is None:
            return None
        self.counters.negative_gates[self.layer] += (gate < 0).sum()
        return gate.clamp(min=0)
