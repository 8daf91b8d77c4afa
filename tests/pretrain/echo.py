"""A user's local mixing that uses everything: an option, parameters, a buffer, q, k and v."""

import torch
from torch import nn

from pretrain.model.local_mixing import LocalMixing


class Echo(LocalMixing):
    lookback = 5

    def __init__(self, site, strength=0.5):
        super().__init__(site)
        self.strength = strength
        self.gate_proj = nn.Linear(site.width, site.heads)
        self.register_buffer("fade", torch.rand(site.kv_heads, 1, 1))

    def forward(self, x, q, k, v):
        share = self.gate_proj(x).mT[:, self.site.own_heads, :, None].sigmoid()
        fade = self.fade[self.site.own_kv_heads]
        return (
            q.now + share * q.back(2),
            k.now + fade * k.back(5),
            v.now + self.strength * v.back(1),
        )
