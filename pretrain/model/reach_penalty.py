"""A cost for looking far back, so that a query keeps its decay unless the loss needs it off.

docs/encodings.md has the maths.
"""

from typing import NamedTuple

from torch import Tensor


class ReachPenalty(NamedTuple):
    weight: float  # of one query, in one head of one layer
    length: int

    def apply(self, rate: Tensor, counted: Tensor, loss_scale: Tensor) -> Tensor:
        """Return the penalty's sum, and add its gradient to `rate`'s in the backward pass.

        A term of the loss would have to pass through recompute and the later pipeline stages.
        """
        share = counted[:, None] / (1 + rate.detach() * self.length)
        gradient = share.square() * (-self.weight * self.length * loss_scale)
        if rate.requires_grad:
            rate.register_hook(lambda others: others + gradient)
        return self.weight * share.sum()
