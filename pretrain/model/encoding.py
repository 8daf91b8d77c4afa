"""What a position encoding is. One class, in plain torch, serves the trainer and the export."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn


@dataclass(frozen=True)
class Site:
    """Where an encoding sits in the model.

    Sizes are the whole model's. Make parameters for all heads, and index them with `own_heads` or
    `own_kv_heads` in `forward`: that is all it takes to train under tensor parallelism.
    """

    layer: int  # from 0
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    own_heads: slice
    own_kv_heads: slice
    # The keys of `model.rope`, so that `Rope(site, **site.rope)` rotates as an imported model does.
    rope: dict[str, Any] = field(default_factory=dict, hash=False)
    slope_order: str = "standard"  # `model.slope_order`, which `Alibi` and `Fox` follow


class Encoded(NamedTuple):
    """logit[i, j] = scale · q_i·k_j − rate_i · exposure_j · (the ticks after j, up to i)"""

    q: Tensor
    k: Tensor
    rate: Tensor | None = None  # [batch, own heads, tokens], ≥ 0; None means no decay
    exposure: Tensor | None = None  # [batch, own kv heads, tokens], ≥ 0; None means 1
    tick: Tensor | None = None  # [batch, own heads, tokens], ≥ 0; None means 1


class Encoding(nn.Module):
    """The base of position encodings, and itself NoPE. Options are keywords after `site`."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        """Encode positions, token by token: a call may see any part of the sequence.

        x: [batch, tokens, width], the layer's normed input
        q: [batch, own heads, tokens, head_size]
        k: [batch, own kv heads, tokens, head_size]
        positions: [batch, tokens], int64, from 0 in each document
        """
        return Encoded(q, k)

    def auxiliary_loss(self, x: Tensor, encoded: Encoded) -> Tensor | None:
        """Return an extra loss, [batch, own heads, tokens]. `encoded` is `forward`'s result.

        Training adds its mean over the layers, the heads and the batch's tokens.
        """
        return None

    def penalised_rate(self, x: Tensor, rate: Tensor) -> Tensor:
        """`rate`, as the reach penalty takes it. Override it to give that another gradient."""
        return rate

    def query_gate(self, rate: Tensor) -> Tensor | None:
        """The gate g behind a `rate` that `forward` returned, in its shape; None if there is none.

        It serves statistics only.
        """
        return None
