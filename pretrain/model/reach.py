"""The reach penalty, which makes queries forget, and the cutoff, which spares those that retrieve.

docs/encodings.md has the maths. This file is copied into exports.
"""

from typing import NamedTuple

from torch import Tensor

from .builtin_encodings import QDecay
from .encoding import Encoding

_NATS = 8  # a query that decays this much over the trained length pays half the penalty


def reach_penalty(nats_per_token: Tensor, trained_length: int) -> Tensor:
    """Each query's penalty: 1 with no decay, and near 0 if it forgets within a few tokens."""
    return 1 / (1 + nats_per_token * (trained_length / _NATS))


class Cutoff(NamedTuple):
    """Past the trained length, turns off a decay that was too gentle to matter within it."""

    nats: float  # over the trained length
    trained_length: int

    def rates(
        self, encoding: Encoding, rate: Tensor, clock: Tensor | None, positions: Tensor
    ) -> Tensor:
        """Return `rate` with the gentle decays at 0. `clock` starts at 0 in each document."""
        seen = positions[:, None] + 1
        nats_per_token = rate if clock is None else rate * (clock / seen)
        is_cut = (seen > self.trained_length) & (nats_per_token * self.trained_length < self.nats)
        if isinstance(encoding, QDecay):  # a floor holds, be it the model's, an ablation's or PCD's
            is_cut = is_cut & (encoding.floor == 0)
        return rate.masked_fill(is_cut, 0)
