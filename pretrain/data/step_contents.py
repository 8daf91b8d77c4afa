"""Which documents a step of a run has. Like the batch itself, that is computed and not stored."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from data_prep.dataset import Dataset
from data_prep.shards.manifest import MANIFEST
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.phases import Phase, phase_of
from pretrain.errors import UserError
from pretrain.model.loss import IGNORED
from pretrain.runs.folder import read_record

from .batches import Mix
from .max_length import DatasetUpTo
from .sources import Source


class Excerpt(NamedTuple):
    """The part of one document that lies in one sequence."""

    sequence: int  # in the batch, from 0
    source: str
    document: int  # its place in the data set, in input order and from 0
    start: int  # among the document's tokens, which include those that were added
    stop: int
    length: int  # of the whole document
    tokens: list[int]
    text: str
    targets: list[int]  # for each of `tokens`: 1 if the loss counts its prediction of the next


class StepContents:
    """The documents in one step's batch. `elsewhere` are data sets that have since moved."""

    def __init__(self, run_dir: Path, step: int, elsewhere: Sequence[Path] = ()) -> None:
        record = read_record(run_dir)
        steps = int(record.parameters()["train.steps"])
        if not 1 <= step <= steps:
            raise UserError(f"--step: {run_dir} has steps 1 to {steps:,}; choose one of those")
        phases = record.phases or _phases_of_checkpoint(run_dir)
        self.step, self.phase = step, phase_of(phases, step)
        moved = {dataset.fingerprint: dataset for dataset in map(Dataset, elsewhere)}
        known = {source.fingerprint for phase in phases for source in phase.sources.values()}
        if others := [x.path for fingerprint, x in moved.items() if fingerprint not in known]:
            raise UserError(f"--data: {run_dir} was not trained on {others[0]}; check the path")
        sources, packing = [], self.phase.packing
        for name, x in self.phase.sources.items():
            if x.weight:
                found = moved.get(x.fingerprint) or _find(name, x.fingerprint, phases)
                dataset = DatasetUpTo(found.path, x.max_length)
                sources.append(Source(name, dataset, x.weight, x.min_length, packing, x.max_length))
        self.mix = Mix(sources, self.phase.seq_len, self.phase.seed, self.phase.origin)

    def excerpts(self) -> Iterator[Excerpt]:
        file = self.mix.sources[0].dataset.tokenizer_dir / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(file))
        for row, sequence in enumerate(self.phase.sequences(self.step)):
            index, window = self.mix.locate(sequence)
            source = self.mix.sources[index]
            counted = iter((self.mix.read(sequence).targets != IGNORED).astype(int).tolist())
            for start, stop in self.mix.windows[index].ranges(window):
                for document, first, length, tokens in _by_document(source, start, stop):
                    text = tokenizer.decode(tokens, skip_special_tokens=False)
                    place = first, first + len(tokens), length
                    targets = list(itertools.islice(counted, len(tokens)))
                    yield Excerpt(row, source.name, document, *place, tokens, text, targets)


def _by_document(
    source: Source, start: int, stop: int
) -> Iterator[tuple[int, int, int, list[int]]]:
    ids, numbers = source.dataset.read("train", start, stop, source.min_length)
    documents, offsets = np.unique(numbers, return_index=True)
    for number, offset, part in zip(documents, offsets, np.split(ids, offsets[1:]), strict=True):
        ordinal, begins, length = source.dataset.locate("train", number, source.min_length)
        yield ordinal, start + int(offset) - begins, length, part.tolist()


def _phases_of_checkpoint(run_dir: Path) -> list[Phase]:
    """The newest checkpoint's phases, for a `run.json` that has none."""
    if newest := latest_checkpoint(run_dir):
        return newest.phases
    raise UserError(f"{run_dir} does not tell its batches yet; start it again, and then inspect it")


def _find(name: str, fingerprint: str, phases: list[Phase]) -> Dataset:
    sources = (source for phase in reversed(phases) for source in phase.sources.values())
    paths = [Path(source.path) for source in sources if source.fingerprint == fingerprint]
    for path in paths:
        if (path / MANIFEST).exists() and (dataset := Dataset(path)).fingerprint == fingerprint:
            return dataset
    raise UserError(f"the source {name} is no longer in {paths[0]}; give its folder as --data")
