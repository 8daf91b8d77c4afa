"""Tell which steps to skip because their gradient norm is far above the recent ones."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from pretrain.config.training import TrainConfig

MOST_IN_A_ROW = 10


class SpikeGuard:
    """Finds spikes in the gradient norm, alike on each rank. Checkpoints keep its recent norms."""

    def __init__(self, train: TrainConfig, norms: Iterable[float] = (), in_a_row: int = 0) -> None:
        self._sigmas, self._fewest = train.spike_sigmas, train.spike_window // 2
        self.norms, self.in_a_row = deque(norms, train.spike_window), in_a_row

    def limit(self) -> float:
        """The greatest norm with which the next step is taken."""
        if not self._sigmas or len(self.norms) < self._fewest:
            return math.inf
        mean = statistics.fmean(self.norms)
        variance = math.fsum((x - mean) ** 2 for x in self.norms) / (len(self.norms) - 1)
        return mean + self._sigmas * math.sqrt(variance)

    def record(self, norm: float) -> bool:
        """Return whether `norm` is a spike, and keep it if not: a kept one would hide the next."""
        if not math.isfinite(norm):
            return False
        if norm <= self.limit():
            self.norms.append(norm)
            self.in_a_row = 0
            return False
        self.in_a_row += 1
        if self.in_a_row == MOST_IN_A_ROW:  # the level itself has moved, so learn it anew
            self.norms.clear()
        return True
