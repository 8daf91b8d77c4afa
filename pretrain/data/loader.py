"""One rank's share of each batch, read a step ahead in a thread."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decay_attention import zigzag_positions
from decay_attention.context.boundaries import Boundaries
from pretrain.checkpoint.phases import Phase
from pretrain.config import Config
from pretrain.model.loss import IGNORED

from .batches import Batch, MicroBatch, Mix, pack
from .packed_windows import PackedWindows
from .sources import Source
from .windows import Window, Windows


class RankBatch(NamedTuple):
    micro_batches: list[MicroBatch]
    # [4, sources]: how many tokens have a target, the sum of their contexts, how many have a next
    # token, and the padding. The last is that of whole sequences, so every ring rank counts it.
    context: Tensor


class RingSharder:
    """Cuts one ring rank's part out of a micro-batch, on the CPU."""

    def __init__(self, config: Config, rank: int, backend: str) -> None:
        self._place, self._bounded = (rank, config.parallel.context), "varlen" in backend
        self._method = config.parallel.context_method
        self._columns = zigzag_positions(config.train.seq_len, *self._place).numpy()

    def shard(self, whole: Batch) -> MicroBatch:
        # In numpy: torch would start a second pool of threads beside the training's.
        shards = [torch.from_numpy(x.numpy().take(self._columns, 1)) for x in whole]
        if not self._bounded:
            return MicroBatch._make([*shards, None])
        return MicroBatch._make([*shards, Boundaries.of(whole.doc_ids, *self._place, self._method)])


def validation_sequences(source: Source, config: Config) -> list[Callable[[], Window]]:
    """A function to read each sequence that a source is scored on."""
    dataset, limit = source.dataset, config.validation.sequences
    if not dataset.count("validation", source.min_length):
        return []
    kind = PackedWindows if dataset.has_answers else Windows
    windows = kind(dataset, "validation", config.train.seq_len, 0, source.min_length)
    readers = (functools.partial(windows.read, number) for number in range(windows.count))
    return list(islice((x for x in readers if not dataset.has_answers or x().has_targets), limit))


class DataLoader:
    def __init__(
        self,
        config: Config,
        sources: Sequence[Source],
        phase: Phase,
        mix: Mix,
        data_rank: int,
        sharder: RingSharder,
        device: torch.device,
    ) -> None:
        self._config, self._sources, self._phase, self._mix = config, sources, phase, mix
        self._data_rank, self._sharder, self._device = data_rank, sharder, device
        self._reader = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[int, Future[RankBatch]] = {}

    def training(self, step: int) -> RankBatch:
        pending = self._ahead.get(step) or self._reader.submit(self._read, step)
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        batches, context = pending.result()
        return RankBatch([x.to(self._device) for x in batches], context.to(self._device))

    def validation(self) -> Iterator[tuple[str, list[MicroBatch]]]:
        """Each source that has validation documents, with the same sequences every time."""
        # Every rank must make as many passes.
        multiple = self._config.parallel.data * self._config.micro_batch
        for name, readers in self._validation_sequences.items():
            if count := len(readers):
                own = self._own(range(-(-count // multiple) * multiple))
                batches = self._micro_batches([readers[n]() if n < count else None for n in own])
                yield name, [x.to(self._device) for x in batches]

    @functools.cached_property
    def _validation_sequences(self) -> dict[str, list[Callable[[], Window]]]:
        return {x.name: validation_sequences(x, self._config) for x in self._sources}

    def _read(self, step: int) -> RankBatch:
        mix, own = self._mix, self._own(self._phase.sequences(step))
        windows = [mix.read(sequence) for sequence in own]
        batches = self._micro_batches(windows)
        counted = np.concatenate([x.targets.numpy() for x in batches]) != IGNORED
        positions = np.concatenate([x.positions.numpy() for x in batches])
        sources = [mix.locate(sequence)[0] for sequence in own]
        padding = [self._config.train.seq_len - len(window.tokens) for window in windows]
        has_next = np.concatenate([x.has_next.numpy() for x in batches])
        sums = (counted.sum(1), (counted * (positions + 1)).sum(1), has_next.sum(1), padding)
        context = [np.bincount(sources, values, len(mix.sources)) for values in sums]
        return RankBatch(batches, torch.from_numpy(np.stack(context)))

    def _own(self, sequences: range) -> range:
        return sequences[self._data_rank :: self._config.parallel.data]

    def _micro_batches(self, windows: Sequence[Window | None]) -> list[MicroBatch]:
        config, size = self._config, self._config.micro_batch
        return [
            self._sharder.shard(pack(windows[first : first + size], config.train.seq_len))
            for first in range(0, len(windows), size)
        ]
