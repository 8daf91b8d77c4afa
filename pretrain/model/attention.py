"""The attention module that megatron-core's transformer layer calls."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, nn

from decay_attention.arguments import Inputs
from decay_attention.block import for_heads
from decay_attention.context.boundaries import Boundaries
from decay_attention.context.zigzag import zigzag_before, zigzag_cummax, zigzag_cumsum
from decay_attention.operators import Attended
from decay_attention.ring import attend
from pretrain.config.training import AttentionConfig

from .architecture import Architecture, UserClasses
from .auxiliary_losses import AuxiliaryWeights, with_loss
from .counters import Counters
from .encoding import Encoded
from .length_scale import LengthScale, blank
from .local_mixing import mixed, remembered
from .norm import RMSNorm
from .reach import reach_penalty


class Packing(NamedTuple):
    """What the layers know of a micro-batch's zigzag shard. The tensors are [batch, tokens]."""

    doc_ids: Tensor
    positions: Tensor
    has_next: Tensor  # False on padding and a document's last token, whose outputs nothing reads
    boundaries: Boundaries | None
    # Attention's results by layer, from the forward pass until recompute takes them.
    kept: dict[int, Attended] | None
    weights: AuxiliaryWeights | None  # None outside training

    @property
    def is_penalised(self) -> bool:
        return self.weights is not None and self.weights.reach_penalty > 0


class Prepared(NamedTuple):
    """What attention takes from the projections. The last two are [batch, own heads, tokens]."""

    encoded: Encoded
    v: Tensor
    penalised_rate: Tensor | None
    encoding_loss: Tensor | None


class ParallelAttention(nn.Module):
    def __init__(
        self,
        config: Any,
        layer_number: int,
        pg_collection: Any,
        architecture: Architecture,
        custom: UserClasses,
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
        self.layer, self.counters, self.custom = layer_number - 1, counters, "encoding" in custom
        self.encoding, self.local_mixing, self.sinks, self.output_gate = architecture.build_parts(
            self.layer, custom, config.params_dtype, rank, ranks
        )
        self.window, self.trained_length = (
            architecture.window(self.layer),
            architecture.trained_length,
        )
        self.length_scale = architecture.layer_scale(self.layer)
        self.cutoff = architecture.layer_cutoff(self.layer)

    def forward(self, x: Tensor, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        """Return the output, [tokens / tensor ranks, batch, width] as x is, and no bias."""
        packing = packed_seq_params
        prepared, gate = self.project(x, packing.positions, packing.is_penalised)
        return self.combine(self.attend(prepared, packing), gate), None

    def project(
        self, x: Tensor, positions: Tensor, is_penalised: bool
    ) -> tuple[Prepared, Tensor | None]:
        """Project x to attention's inputs, and to the output gate's logits if there is one."""
        x = gather_from_sequence_parallel_region(x, group=self.tensor_group)
        heads = self.qkv(x)[0].unflatten(-1, (-1, self.head_size))
        q, k, v = (part.permute(1, 2, 0, 3) for part in heads.split(self.qkv_heads, 2))
        x, own, before = x.transpose(0, 1), self.encoding.site.own_heads, None
        gate = None if self.output_gate is None else self.output_gate(x, own)
        if (mixing := self.local_mixing) is not None:
            before = zigzag_before(remembered(mixing, q, k, v), mixing.lookback, self.ring)
        return self.prepare(x, q, k, v, before, positions, is_penalised), gate

    def prepare(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        before: Tensor | None,
        positions: Tensor,
        is_penalised: bool,
    ) -> Prepared:
        if self.local_mixing is not None and before is not None:
            q, k, v = mixed(self.local_mixing, x, (q, k, v), before, positions)
        # Built anew, since torch 2.11 cannot return `_replace`'s result from a compiled function.
        encoded = Encoded(*self.encoding(x, self.q_norm(q), self.k_norm(k), positions))
        rate = None
        if is_penalised and encoded.rate is not None:
            rate = self.encoding.penalised_rate(x, encoded.rate)
        loss = self.encoding.auxiliary_loss(x.float(), encoded) if self.custom else None
        return Prepared(encoded, v, rate, loss)

    def combine(self, out: Tensor, gate: Tensor | None) -> Tensor:
        if gate is not None:
            out = out * gate.sigmoid().to(out.dtype)[..., None]
        return self.output(out.permute(2, 0, 1, 3).flatten(2).contiguous())[0]

    def attend(self, prepared: Prepared, packing: Packing) -> Tensor:
        encoded, v = prepared.encoded, prepared.v
        q, k, rate, exposure, tick = encoded
        if self.custom:
            rate, exposure, tick = map(self._non_negative, (rate, exposure, tick))
        clock = None if tick is None else zigzag_cumsum(tick, self.ring)
        # Only a checkpoint's probe, which is one document, can be longer than the trained length.
        is_longer = q.shape[2] * self.ring.size() > (self.trained_length or math.inf)
        if self.cutoff and is_longer and rate is not None:
            rate = self.cutoff.rates(self.encoding, rate, clock, packing.positions)
        inputs = Inputs(q, k.to(v.dtype), v, rate, exposure, clock, packing.doc_ids, None)
        sinks = None if self.sinks is None else self.sinks[self.encoding.site.own_heads]
        if (scale := self.length_scale) and is_longer:
            q = self._scaled_queries(scale, Encoded(q, k, rate, exposure, tick), inputs, packing)
        result = self._attend(
            inputs._replace(q=q.to(v.dtype), sinks=sinks),
            window=self.window,
            boundaries=packing.boundaries,
            kept=packing.kept.pop(self.layer) if packing.kept and torch.is_grad_enabled() else None,
        )
        if not torch.is_grad_enabled():  # in validation, or the first of recompute's two passes
            if packing.kept is not None:
                packing.kept[self.layer] = result
            return result.out
        self.counters.pairs[self.layer] += result.pairs.sum()
        if self.counters.watch_gates:
            self.counters.add_gates(self.encoding, encoded, packing.has_next)
        return self._with_losses(result.out, prepared, packing)

    def _with_losses(self, out: Tensor, prepared: Prepared, packing: Packing) -> Tensor:
        if (weights := packing.weights) is None:
            return out
        losses = {"encoding_loss": prepared.encoding_loss}
        if prepared.penalised_rate is not None and self.trained_length:
            nats = prepared.penalised_rate * self._mean_step(prepared.encoded, packing.positions)
            losses["reach_penalty"] = weights.reach_penalty * reach_penalty(
                nats, self.trained_length
            )
        for name, by_token in losses.items():
            if by_token is not None:
                total = by_token.float().where(packing.has_next[:, None], 0).sum()
                self.counters.add_loss(name, self.layer, total)
                out = with_loss(out, total, weights.scale)
        return out

    @torch.no_grad()
    def _mean_step(self, encoded: Encoded, positions: Tensor) -> Tensor | float:
        """The mean of exposure × tick over each query's document so far."""
        heads = encoded.q.shape[1]
        factors = [for_heads(x, heads) for x in (encoded.exposure, encoded.tick) if x is not None]
        if not factors:
            return 1.0
        steps, positions = functools.reduce(torch.mul, factors), positions[:, None]
        total = zigzag_cumsum(steps, self.ring)
        at_start = zigzag_cummax((total - steps).where(positions == 0, 0), self.ring)
        return ((total - at_start) / (positions + 1)).float()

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
