"""RoPE's frequencies, and the ways to stretch them. docs/configuration.md has the keys.

Each rounds to float32 where transformers does, so that a stock Llama turns by the same angles: at
position 64K, the last bit of a frequency is 0.004 radians.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RopeScaling:
    """A way to stretch RoPE, with the keys of `model.rope` other than `base`."""

    scaling: str = "none"
    factor: float = 1.0
    original_length: int | None = None
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    pair_factors: Sequence[float] = ()

    def frequencies(self, base: float, size: int) -> Tensor:
        """Return each pair's radians a token, [size / 2], on the CPU."""
        pair = torch.arange(size // 2, dtype=torch.float32, device="cpu")
        period = self.scaled_base(base, size) ** (2 * pair / size)  # tokens to a radian
        match self.scaling:
            case "none" | "ntk":
                return 1 / period
            case "linear":
                return 1 / period / self.factor
            case "yarn":
                kept = 1 - self._yarn_ramp(pair, base, size)
                return 1 / (self.factor * period) * (1 - kept) + 1 / period * kept
            case "llama3":
                plain, low, high = 1 / period, self.low_freq_factor, self.high_freq_factor
                turns = self._length / (2 * math.pi / plain)
                kept = ((turns - low) / (high - low)).clamp(0, 1)
                return (1 - kept) * plain / self.factor + kept * plain
            case "longrope":
                return 1 / (period.new_tensor(self.pair_factors) * period)
        raise ValueError(f"unknown RoPE scaling {self.scaling!r}")

    def scaled_base(self, base: float, size: int) -> float:
        """NTK's base, which slows the slowest pair by `factor`. A lone pair has no base."""
        if self.scaling != "ntk" or size == 2:
            return base
        return base * self.factor ** (size / (size - 2))

    def amplitude(self) -> float:
        """What q and k are each multiplied by."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.scaling == "yarn":
            return 1 + 0.1 * math.log(self.factor)
        if self.scaling == "longrope" and self.factor > 1:
            return math.sqrt(1 + math.log(self.factor) / math.log(self._length))
        return 1.0

    def _yarn_ramp(self, pair: Tensor, base: float, size: int) -> Tensor:
        """Return YaRN's blend: 0 above `beta_fast` turns in the old length, 1 below `beta_slow`."""
        first, last = (
            size * math.log(self._length / (turns * 2 * math.pi)) / (2 * math.log(base))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return ((pair - first) / (last - first or 0.001)).clamp(0, 1)

    @property
    def _length(self) -> int:
        if self.original_length is None:
            raise ValueError(f"{self.scaling} scaling needs original_length")
        return self.original_length
