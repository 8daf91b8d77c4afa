"""How many tokens each token of a run can attend to, from a sample of its sequences."""

import itertools
from typing import NamedTuple

import numpy as np

from pretrain.config import Config
from pretrain.data.batches import Mix, pack
from pretrain.data.sources import open_sources
from pretrain.model.loss import IGNORED

_TOKENS, _FEWEST_SEQUENCES, _MOST_SEQUENCES = 1 << 22, 16, 1024


class Contexts(NamedTuple):
    """How many keys each token of some sequences can attend to."""

    keys: np.ndarray  # [sequences, tokens]: those of its own document, up to and with the token
    mean: float  # over the tokens that have a target, as the metric `context` is
    by_source: dict[str, float]


def one_document(config: Config) -> Contexts:
    """The contexts of a sequence that one document fills."""
    length = config.train.seq_len
    return Contexts(np.arange(1, length + 1)[None], (length + 1) / 2, {})


def sampled(config: Config) -> Contexts:
    """Measure the contexts of the run's first sequences, which are as random as any."""
    train = config.train
    mix = Mix(open_sources(config.data), train.seq_len, config.seed, {})
    wanted = np.clip(_TOKENS // train.seq_len, _FEWEST_SEQUENCES, _MOST_SEQUENCES)
    rows, sums = [], np.zeros((len(mix.sources), 2))
    for sequence in range(min(wanted, train.steps * train.global_batch)):
        batch = pack([mix.read(sequence)], train.seq_len)
        rows.append(batch.positions[0].int().numpy() + 1)
        counted = rows[-1][batch.targets[0].numpy() != IGNORED]
        sums[mix.locate(sequence)[0]] += counted.sum(), len(counted)
    named = itertools.compress(zip(mix.sources, sums, strict=True), sums[:, 1])
    by_source = {source.name: total / count for source, (total, count) in named}
    return Contexts(np.stack(rows), sums[:, 0].sum() / max(1, sums[:, 1].sum()), by_source)
