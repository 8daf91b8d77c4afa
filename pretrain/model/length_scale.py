"""Sharpen the queries that meet more keys than they did in training.

docs/encodings.md has the maths. This file is copied into exports.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .encoding import Encoded

# Given a window or None, each query's ln Σ exp(−decay) over the keys that it sees within it.
LogKeys = Callable[[int | None], Tensor]
_BLANK_SIZE = 8


class LengthScale(NamedTuple):
    kind: str  # "length" counts every key as one, and "reach" counts each by its decay
    trained_length: int
    window: int | None  # the layer's, which is longer than `trained_length`

    def queries(self, encoded: Encoded, positions: Tensor, log_keys: LogKeys) -> Tensor:
        """Return the scaled queries. Within the trained length they keep their bits."""
        q, _, rate, exposure, tick = encoded
        seen = (positions[:, None] + 1).float().clamp(max=self.window or math.inf)
        with torch.no_grad():  # the factor is a constant to whoever fine-tunes
            if self.kind == "length" or rate is None:
                growth = (seen / self.trained_length).log()
            elif exposure is None and tick is None:
                growth = _log_growth(seen, self.trained_length, rate.float())
            else:  # keys fade at rates of their own, so attention has to count them
                growth = log_keys(self.window) - log_keys(self.trained_length)
            factor = 1 + growth.clamp(min=0) / math.log(self.trained_length)
            # A padded row may have no key, and so no growth.
            factor = factor.nan_to_num(1.0).where(seen > self.trained_length, 1.0)
        return (q * factor[..., None]).to(q.dtype)


def blank(vectors: Tensor) -> Tensor:
    """Zeros to stand for q, k or v. A logit is then the decay alone, so the lse is a `LogKeys`."""
    return vectors.new_zeros(*vectors.shape[:3], _BLANK_SIZE)


def _log_growth(seen: Tensor, trained_length: int, rate: Tensor) -> Tensor:
    """Return ln of the decayed count of keys seen, over that count at the trained length."""
    rate = rate.clamp(min=1e-30)  # which gives the limit at 0
    # 1 − exp(−x) = 2t / (1 + t), with t = tanh(x / 2). Inductor's CPU expm1 gives 0 for a small x.
    now, trained = (rate * seen / 2).tanh(), (rate * trained_length / 2).tanh()
    return (now * (1 + trained) / (trained * (1 + now))).log()
