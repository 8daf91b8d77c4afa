"""Read a checkpoint, in any process. docs/checkpoints.md describes the format.

It is safetensors and JSON. torch.distributed.checkpoint keeps its index in a pickle, and opening
someone's checkpoint must not run their code.
"""

import contextlib
import dataclasses
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from safetensors.torch import load
from torch import Tensor

from data_prep.atomic import atomic_file
from pretrain.config.model_options import USER_KEYS
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture

from .phases import Phase, Positions
from .pieces import Piece, StoredPiece, join_pieces, list_pieces
from .upgrading import upgraded_manifest

FORMAT_VERSION = 3
MANIFEST, TOKENIZER = "manifest.json", "tokenizer"
USER_FILES = {key: f"user_{key}.py" for key in USER_KEYS}
WEIGHTS, OPTIMIZER_STATE = "weights", "moments"  # file name prefixes, fixed by format 1
PROBE = "probe.safetensors"
_STORED_AS = {"optimizer_steps": "adam_steps"}  # the manifest's key, whatever the optimizer
_PHASES = TypeAdapter(list[Phase])


class DamagedCheckpointError(UserError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}); restore it from a copy, or use another")
        self.summary = f"{path} is damaged ({cause})"


class Probe(NamedTuple):
    """The saved model's logits for one short sequence. Exports are checked against them."""

    tokens: Tensor  # [tokens]
    ids: Tensor  # [some of the vocabulary]
    logits: Tensor  # [tokens, ids], float32


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    """What a manifest says, beside its list of files."""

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
    """Opening checks the sizes and the small files. A tensor is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {manifest['format_version']} and this release "
                    f"reads {FORMAT_VERSION}; upgrade decay-pretrain"
                )
            if manifest.pop("crc32") != _manifest_checksum(manifest):
                raise ValueError(f"{MANIFEST} fails its checksum")
            self._manifest = manifest
            names = (field.name for field in dataclasses.fields(CheckpointMetadata))
            stored = upgraded_manifest(manifest, USER_FILES["encoding"] in manifest["files"])
            fields = {name: stored[_STORED_AS.get(name, name)] for name in names}
            fields["architecture"] = Architecture(**fields["architecture"])
            fields["phases"] = _PHASES.validate_python(fields["phases"])
            super().__init__(**fields)
            for name, entry in manifest["files"].items():
                if (path / name).stat().st_size != entry["size"]:
                    raise ValueError(f"{name} should have {entry['size']} bytes")
                if not holds_pieces(name) and file_checksum(path / name) != entry["crc32"]:
                    raise ValueError(f"{name} fails its checksum")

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
        with self._reading():
            return join_pieces(stored)

    def read_piece(self, piece: Piece) -> Tensor:
        """Reads little more than the piece, whatever layout wrote it."""
        stored = self._pieces[piece.state][piece.shard.name]
        with self._reading():
            whole = join_pieces([entry for entry in stored if entry.piece.may_overlap(piece)])
        return piece.of(whole)

    def verify_weights(self) -> None:
        pieces = self._pieces["weight"].values()
        with self._reading():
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
        with self._reading():
            for name in filter(holds_pieces, self._manifest["files"]):
                for entry in list_pieces(self.path / name, self._manifest["files"][name]["crc32"]):
                    pieces[entry.piece.state].setdefault(entry.piece.shard.name, []).append(entry)
        return pieces

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise UserError(f"cannot read {error.filename}; ask its owner for access") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            if transient := re.search(r"Input/output error|Stale file handle", str(error)):
                raise OSError(f"cannot read {self.path}: {transient[0]}") from None  # not damage
            raise DamagedCheckpointError(self.path, error) from None


def pieces_file(kind: str, number: int) -> str:
    return f"{kind}-{number:05d}.safetensors"


def write_manifest(folder: Path, fields: dict[str, Any]) -> None:
    with atomic_file(folder / MANIFEST) as file:
        file.write(json.dumps(fields | {"crc32": _manifest_checksum(fields)}, indent=2).encode())


def _manifest_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def holds_pieces(name: str) -> bool:
    return name.startswith((f"{WEIGHTS}-", f"{OPTIMIZER_STATE}-"))
