"""A run's history: phases, each with one batch size, length and mix. `--change` begins another.

Every checkpoint has the phases up to its step, so going back to one also takes the history back.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pretrain.config.data import DataConfig

Positions = dict[str, dict[str, int]]  # each stream's position, as a checkpoint stores it


def stream_key(fingerprint: str, min_length: int, max_length: int | None) -> str:
    """A key for a source's documents and their order, whatever its name or path."""
    return f"{fingerprint}:{min_length}" + (f":{max_length}" if max_length else "")


def stream_parts(key: str) -> tuple[str, int, int | None]:
    """The arguments of `stream_key`."""
    fingerprint, least, *most = key.split(":")
    return fingerprint, int(least), int(most[0]) if most else None


@dataclasses.dataclass(frozen=True)
class StoredSource:
    fingerprint: str
    weight: float
    min_length: int
    path: str = dataclasses.field(compare=False)  # where it last was: a data set may be moved
    max_length: int | None = None

    @property
    def stream(self) -> str:
        return stream_key(self.fingerprint, self.min_length, self.max_length)


@dataclasses.dataclass(frozen=True)
class Phase:
    """A stretch of steps with one batch size, length and mix: all that decides their batches."""

    seed: int
    global_batch: int
    seq_len: int
    packing: str
    sources: dict[str, StoredSource]  # by name, in the order of the mix
    origin: Positions  # when it began
    steps_before: int = 0
    tokens_before: int = 0

    @classmethod
    def first(
        cls, settings: dict[str, Any], fingerprints: dict[str, str], origin: Positions
    ) -> "Phase":
        """The first phase of a run that begins with `settings`, a `Config.record()`."""
        data, train = DataConfig(**settings["data"]), settings["train"]
        sources = {
            name: StoredSource(
                fingerprints[name], x.weight, x.min_length, str(x.path), x.max_length
            )
            for name, x in data.named_sources().items()
        }
        sizes = train["global_batch"], train["seq_len"]
        return cls(settings["seed"], *sizes, data.packing, sources, origin)

    def sequences(self, step: int) -> range:
        """The numbers of a step's sequences, which count from 0 in each phase."""
        own = step - self.steps_before
        return range((own - 1) * self.global_batch, own * self.global_batch)

    def tokens(self, step: int) -> int:
        """The tokens that the whole run has trained on, up to and including `step`."""
        return self.tokens_before + self.sequences(step).stop * self.seq_len


def continued(
    phases: Sequence[Phase], step: int, positions: Positions, wanted: Phase
) -> list[Phase]:
    """The history of a run that goes on from `step` with the batches of `wanted`."""
    *earlier, last = phases

    def wanted_after(steps: int, origin: Positions) -> Phase:
        tokens = last.tokens(steps)
        return dataclasses.replace(wanted, origin=origin, steps_before=steps, tokens_before=tokens)

    same = wanted_after(last.steps_before, last.origin)
    return [*earlier, same] if same == last else [*phases, wanted_after(step, positions)]


def phase_of(phases: Sequence[Phase], step: int) -> Phase:
    """The phase that a step belongs to. Steps count from 1."""
    return next(phase for phase in reversed(phases) if phase.steps_before < step)
