"""A model's whole description, as checkpoints and exports store it. Plain values only."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from .builtin_encodings import builtin_encoding
from .encoding import Encoding, Site
from .length_scale import LengthScale


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    qk_norm: bool
    tie_embeddings: bool
    norm_eps: float
    encoding: str  # the name of the user's class if there is one, or else the first layer's
    encoding_options: dict[str, Any]  # arguments of the user's class, or else config sections
    seed: int
    qkv_bias: bool = False
    builtin_options: dict[str, Any] = field(default_factory=dict)  # the sections, beside a user's
    layer_encodings: list[str] = field(default_factory=list)  # both patterns repeat
    layer_windows: list[int] = field(default_factory=list)  # 0 is no window
    sinks: bool = False
    output_gate: bool = False
    length_scale: str = "none"
    trained_length: int | None = None  # None if it is not known, as for an import
    slope_order: str = "standard"

    @property
    def encodings(self) -> list[str]:
        """Each layer's name."""
        pattern = self.layer_encodings or [self.encoding]
        return [pattern[layer % len(pattern)] for layer in range(self.layers)]

    @property
    def encoding_label(self) -> str:
        return ",".join(self.layer_encodings) or self.encoding

    def window(self, layer: int) -> int | None:
        pattern = self.layer_windows or [0]
        return pattern[layer % len(pattern)] or None

    def layer_scale(self, layer: int) -> LengthScale | None:
        """None if the layer's queries are never scaled."""
        length, window = self.trained_length, self.window(layer)
        if self.length_scale == "none" or length is None or (window and window <= length):
            return None
        return LengthScale(self.length_scale, length, window)

    def build_encoding(
        self,
        layer: int,
        custom: type[Encoding] | None,
        dtype: torch.dtype,
        rank: int = 0,
        ranks: int = 1,
    ) -> Encoding:
        """Build one layer's encoding for a tensor-parallel rank.

        All ranks, and an export, get the same values: parameters in `dtype`, constants in float32.
        """
        heads, kv_heads = (
            slice(rank * count // ranks, (rank + 1) * count // ranks)
            for count in (self.heads, self.kv_heads)
        )
        sizes = (self.layers, self.width, self.heads, self.kv_heads, self.head_size)
        sections = self.builtin_options if custom else self.encoding_options
        rope = dict(sections.get("rope", {}))
        site = Site(layer, *sizes, heads, kv_heads, rope, self.slope_order)
        name = self.encodings[layer]
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self.seed_for(f"encoding.{layer}"))
            default = torch.get_default_dtype()  # transformers sets it to the model's
            torch.set_default_dtype(torch.float32)
            try:
                encoding = (
                    custom(site, **self.encoding_options)
                    if custom and name == self.encoding
                    else builtin_encoding(name, site, sections)
                )
            finally:
                torch.set_default_dtype(default)
        for parameter in encoding.parameters():
            parameter.data = parameter.data.to(dtype)
        return encoding

    def seed_for(self, name: str) -> int:
        """Seeding by name makes every layout, and every encoding, start from the same weights."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}:{name}".encode()).digest()[:7], "big")
