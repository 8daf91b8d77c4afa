"""The query-key pairs that attention computes, and how evenly they fall on the ranks."""

import collections
import functools
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from decay_attention.arguments import cutoff_of
from pretrain.config import Config
from pretrain.config.run import experiment_settings
from pretrain.errors import UserError
from pretrain.runs.folder import read_record
from pretrain.runs.metrics import last_rows
from pretrain.training.sizes import ModelSizes

from .contexts import Contexts

_SEQUENCES, _QUERIES = 64, 1024  # the sample that stands for a step
_TILE = 128  # keys: our kernels compute whole tiles, which add about half this at each end
_STEPS_READ = 10
# The share of queries with a rate of 0 in the `recall` preset: means of three seeds, on real text.
_OFF_WITHOUT_PENALTY, _OFF_WITH_PENALTY = 0.25, 0.04


class LayerPairs(NamedTuple):
    """Keys for each query and head, summed over the layers of one kind."""

    decays: bool
    mean: float
    busiest: float  # on the rank of a tensor × context group that has most
    remote: float  # the share that lies in other chunks of the zigzag than the query
    packed: float  # the share under a window or in rows of several documents, which cuDNN refuses


class Pairs:
    """Estimates the pairs that a model's attention computes, in all and on each rank.

    A query computes the keys of its document that its window and its decay's first reach allow,
    but a share `off` of the queries have no decay. If a run has measured its `share` of the causal
    triangle, `off` is chosen to give that.
    """

    def __init__(
        self,
        model: ModelSizes,
        config: Config,
        contexts: Contexts,
        off: float = 0.0,
        share: float | None = None,
    ) -> None:
        sizes, self._length = model.sizes, config.train.seq_len
        self._contexts = contexts.keys[:_SEQUENCES]
        # The proof's ceiling is √d for unit norms, and its floor about 0.
        nats = math.sqrt(sizes.head_size) + cutoff_of(self._length, config.attention.tolerance)
        self._kinds = collections.Counter(
            (tuple(nats / x if x else math.inf for x in cost.decay), sizes.window(layer))
            for layer, cost in enumerate(model.encodings(1, 1))
        )
        self._heads, self._triangle = sizes.heads, sizes.layers * (self._length + 1) / 2
        self._off, self._scale = off, 1.0
        if share is not None:
            least, most = self._share(0), self._share(1)
            self._off = np.clip((share - least) / (most - least), 0, 1) if most > least else 0
            self._scale = share / self._share(self._off)
        self.share = self._scale * self._share(self._off)
        self.unpruned_share = self._share(1)
        self._means = [self._scale * x.mean() for x in self._keys(self._off, 2)]
        self._in_layout = functools.cache(self._split)

    def in_layout(self, config: Config) -> list[LayerPairs]:
        """The pairs of each kind of layer, as they fall on the config's ranks."""
        parallel = config.parallel
        if parallel.context_method == "all_to_all":
            return self._in_layout(parallel.tensor * parallel.context, 1)
        return self._in_layout(parallel.tensor, parallel.context)

    def _split(self, head_blocks: int, shards: int) -> list[LayerPairs]:
        found, chunks = [], 2 * shards
        own = self._queries(chunks) % (self._length // chunks) + 1
        is_packed = self._contexts[:, -1] < self._length
        kinds = zip(self._kinds.items(), self._keys(self._off, chunks), self._means, strict=True)
        for ((reaches, window), layers), keys, mean in kinds:
            by_chunk = keys.reshape(len(keys), head_blocks, -1, chunks, len(own) // chunks)
            by_chunk = by_chunk.sum((2, 4))
            by_rank = by_chunk[..., :shards] + by_chunk[..., : shards - 1 : -1]
            busiest = by_rank.max((1, 2)).mean() / by_rank.mean()
            remote = np.maximum(keys / layers - own, 0).sum() / (keys / layers).sum()
            packed = 1.0 if window else keys[is_packed].sum() / keys.sum()
            found.append(LayerPairs(bool(reaches), mean, mean * busiest, remote, packed))
        return found

    def _share(self, off: float) -> float:
        return sum(keys.mean() for keys in self._keys(off, 2)) / self._triangle

    def _keys(self, off: float, chunks: int) -> list[np.ndarray]:
        """Count the keys of each kind of layer, as [sequences, heads, sampled queries]."""
        found, queries = [], self._queries(chunks)
        contexts = self._contexts[:, None, queries]
        for (reaches, window), layers in self._kinds.items():
            seen = np.minimum(contexts, window or math.inf).repeat(self._heads, 1)
            if reaches:
                reached = np.minimum(seen, np.array(reaches)[:, None])
                seen = np.minimum(reached + off * (seen - reached) + _TILE, queries + _TILE / 2)
            found.append(layers * seen)
        return found

    def _queries(self, chunks: int) -> np.ndarray:
        """The positions of the sampled queries: evenly spaced, with as many in each chunk."""
        count = chunks * math.ceil(_QUERIES / chunks)
        return ((np.arange(count) + 0.5) * self._length / count).astype(int)


def trained_off_share(model: ModelSizes, config: Config) -> float:
    """The share of queries whose decay is assumed to be off, as a mean over the run's steps."""
    if not any(x.learned for x in model.encodings(1, 1)):
        return 0.0
    penalised = 1 - config.train.reach_penalty_start if config.train.reach_penalty else 0
    return penalised * _OFF_WITH_PENALTY + (1 - penalised) * _OFF_WITHOUT_PENALTY


def measured_share(run: Path, config: Config) -> float:
    """The mean of `pairs/layer_N` over a run's last steps."""
    record = read_record(run)
    theirs, ours = experiment_settings(record.parameters()), experiment_settings(config.record())
    for key in ("train.seq_len", "model.encoding", "model.layer_encodings", "model.layer_windows"):
        if str(theirs[key]) != str(ours[key]):
            raise UserError(
                f"--pairs: {run} has {key}={theirs[key]}, and its share of pairs does not hold for "
                f"{ours[key]}; train a few steps with that, and give that run"
            )
    since = [start.step for start in record.starts if "train.seq_len" in start.changes][-1]
    rows = [row for row in last_rows(run, _STEPS_READ) if row["step"] > since]
    shares = [x for row in rows for name, x in row.items() if name.startswith("pairs/")]
    if not shares or not all(isinstance(x, int | float) and 0 < x < math.inf for x in shares):
        raise UserError(f"--pairs: {run} has no pairs in its last steps' metrics; train it further")
    return statistics.fmean(shares)
