"""A user's encoding that uses everything: an option, random parameters, a buffer, all outputs."""

import torch
from torch import nn

from pretrain.model.builtin_encodings import Rope
from pretrain.model.encoding import Encoded, Encoding


class Wobble(Encoding):
    def __init__(self, site, strength=0.1):
        super().__init__(site)
        self.strength = strength
        self.rope = Rope(site, base=100.0)
        self.pace = nn.Linear(site.width, site.heads)
        self.shield = nn.Parameter(torch.randn(site.kv_heads, 1, site.head_size))
        self.register_buffer("phase", torch.rand(site.heads, 1))

    def forward(self, x, q, k, positions):
        heads, kv_heads = self.site.own_heads, self.site.own_kv_heads
        rate = self.strength * (positions[:, None] + self.phase[heads].float()).sin().square()
        exposure = (k * self.shield[kv_heads]).float().sum(-1).sigmoid()
        tick = self.pace(x).float().mT[:, heads].sigmoid()
        q, k, *_ = self.rope(x, q, k, positions)
        return Encoded(q, k, rate, exposure, tick)

    def auxiliary_loss(self, x, encoded):
        return encoded.tick.square()
