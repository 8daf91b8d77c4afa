"""Causal attention with a learned decay, on one device or split across many.

    logit[i, j] = scale · q_i·k_j − rate_i · exposure_j · (clock_i − clock_j)

The names below are the whole public surface.
"""

from .backends import choose_backend
from .context.zigzag import zigzag_cumsum, zigzag_positions, zigzag_split
from .decoding import decoding_step, key_bounds
from .interface import Stats, attention
from .ring import ring_attention

__all__ = [
    "Stats",
    "attention",
    "choose_backend",
    "decoding_step",
    "key_bounds",
    "ring_attention",
    "zigzag_cumsum",
    "zigzag_positions",
    "zigzag_split",
]
