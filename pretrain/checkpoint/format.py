"""Read a checkpoint, in any process. pretrain/checkpoint/README.md describes the format.

It is safetensors and JSON. torch.distributed.checkpoint keeps its index in a pickle, and opening
someone's checkpoint must not run their code.
"""

import dataclasses
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from safetensors.torch import load
from torch import Tensor

from pretrain.model.architecture import Architecture

from .manifest import (
    OPTIMIZER_STATE,
    PROBE,
    USER_FILES,
    explaining_damage,
    holds_pieces,
    read_manifest,
    write_manifest,
)
from .phases import Phase, Positions
from .pieces import Piece, StoredPiece, join_pieces, list_pieces
from .upgrading import upgraded_manifest

_STORED_AS = {"optimizer_steps": "adam_steps"}  # the manifest's key, whatever the optimizer
_PHASES = TypeAdapter(list[Phase])


class Probe(NamedTuple):
    """The saved model's logits for one short sequence. Exports are checked against them."""

    tokens: Tensor  # [tokens]
    ids: Tensor  # [some of the vocabulary]
    logits: Tensor  # [tokens, ids], float32


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    """All that a manifest says of the model and its training, apart from its files."""

    architecture: Architecture
    settings: dict[str, Any]  # a `Config.record()`
    bos_id: int | None
    eos_id: int
    step: int = 0
    optimizer_steps: int = 0  # `step`, less the steps that were skipped
    milestone: bool = False
    warmup_steps: int = 0  # as the run has had them, whatever share of its steps that now is
    unpenalised_steps: int = 0  # likewise, those before the reach penalty
    recent_norms: list[float] = dataclasses.field(default_factory=list)  # of the steps taken
    spikes_in_a_row: int = 0
    first_seq_len: int | None = None  # of the run that began the model; None if it was imported
    phases: list[Phase] = dataclasses.field(default_factory=list)  # an import has none
    positions: Positions = dataclasses.field(default_factory=dict)  # at this step

    def manifest_fields(self) -> dict[str, Any]:
        return {_STORED_AS.get(key, key): x for key, x in dataclasses.asdict(self).items()}


class Checkpoint(CheckpointMetadata):
    """A checkpoint on disk. Opening checks its manifest; a tensor is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path, self._manifest = path, read_manifest(path)
        with explaining_damage(self.path):
            names = (field.name for field in dataclasses.fields(CheckpointMetadata))
            stored = upgraded_manifest(
                self._manifest, USER_FILES["encoding"] in self._manifest["files"]
            )
            fields = {name: stored[_STORED_AS.get(name, name)] for name in names}
            fields["architecture"] = Architecture(**fields["architecture"])
            fields["phases"] = _PHASES.validate_python(fields["phases"])
            super().__init__(**fields)

    @property
    def has_optimizer_state(self) -> bool:
        return any(name.startswith(OPTIMIZER_STATE) for name in self._manifest["files"])

    def optimizer_states(self) -> set[str]:
        """The names of what the optimizer keeps for each parameter."""
        return {state for state, tensors in self._pieces.items() if tensors} - {"weight"}

    def user_sources(self) -> dict[str, str]:
        """The files of the user's own classes, by the key of `model` that names each."""
        held = {key: name for key, name in USER_FILES.items() if name in self._manifest["files"]}
        return {key: (self.path / name).read_text(encoding="utf-8") for key, name in held.items()}

    def probe(self) -> Probe:
        return Probe(**load((self.path / PROBE).read_bytes()))

    def names(self, state: str = "weight") -> list[str]:
        return list(self._pieces[state])

    def has(self, name: str, state: str = "weight") -> bool:
        return name in self._pieces[state]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._pieces["weight"][name][0].piece.shard.shape

    def read(self, name: str, state: str = "weight") -> Tensor:
        """One whole float32 tensor. `state` is `weight`, or one of `optimizer_states()`."""
        stored = self._pieces[state][name]
        with explaining_damage(self.path):
            return join_pieces(stored)

    def read_piece(self, piece: Piece) -> Tensor:
        """One piece's values. It reads little more than those, whatever layout wrote them."""
        stored = self._pieces[piece.state][piece.shard.name]
        with explaining_damage(self.path):
            whole = join_pieces([entry for entry in stored if entry.piece.may_overlap(piece)])
        return piece.of(whole)

    def verify_weights(self) -> None:
        pieces = self._pieces["weight"].values()
        with explaining_damage(self.path):
            for entry in (entry for stored in pieces for entry in stored):
                entry.read()

    def drop_optimizer_state(self) -> None:
        files = {
            k: v for k, v in self._manifest["files"].items() if not k.startswith(OPTIMIZER_STATE)
        }
        write_manifest(self.path, self._manifest | {"files": files})
        for file in self.path.glob(f"{OPTIMIZER_STATE}-*"):
            file.unlink()

    @cached_property
    def _pieces(self) -> dict[str, dict[str, list[StoredPiece]]]:
        pieces: dict[str, dict[str, list[StoredPiece]]] = defaultdict(dict)
        with explaining_damage(self.path):
            for name in filter(holds_pieces, self._manifest["files"]):
                for entry in list_pieces(self.path / name, self._manifest["files"][name]["crc32"]):
                    pieces[entry.piece.state].setdefault(entry.piece.shard.name, []).append(entry)
        return pieces
