"""Pieces of whole tensors in safetensors files, each with its place and its checksum."""

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from data_prep.atomic import fsync
from pretrain.model.weights import Shard


class Piece(NamedTuple):
    """A contiguous range of a flattened shard: what one ZeRO rank holds of it."""

    state: str  # `weight`, or one of the optimizer's states
    shard: Shard
    offset: int
    length: int

    @property
    def key(self) -> str:
        return f"{self.state}/{self.shard.name}"

    def of(self, whole: Tensor) -> Tensor:
        return self.shard.of(whole).flatten().narrow(0, self.offset, self.length)

    def may_overlap(self, other: "Piece") -> bool:
        if self.shard == other.shard:
            return _overlap(self.offset, self.length, other.offset, other.length)
        if self.shard.dim is None or other.shard.dim is None:
            return True
        return _overlap(self.shard.start, self.shard.size, other.shard.start, other.shard.size)


class StoredPiece(NamedTuple):
    file: Path
    piece: Piece
    checksum: int

    def read(self) -> Tensor:
        """The piece's values. Raises ValueError if the file no longer holds what was written."""
        try:
            with safe_open(self.file, "pt") as file:
                values = file.get_tensor(self.piece.key).clone()  # so that the mapping can go
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{self.file.name}: {error}") from None
        if values.shape != (self.piece.length,) or _checksum(values) != self.checksum:
            raise ValueError(f"{self.piece.key} in {self.file.name} fails its checksum")
        return values


def write_pieces(path: Path, pieces: Iterable[tuple[Piece, Tensor]]) -> int:
    """Write pieces to a file. Return the checksum of its list of them, which holds their own."""
    tensors, entries = {}, []
    for piece, values in pieces:
        tensors[piece.key] = values
        place = piece._asdict() | {"shard": piece.shard._asdict()}
        entries.append(place | {"crc32": _checksum(values)})
    listing = json.dumps(entries)
    save_tensors(path, tensors, {"pieces": listing})
    fsync(path)  # by the rank that wrote it, since another node cannot
    return zlib.crc32(listing.encode())


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """safetensors' `save_file`, but a full disk is an OSError and the umask counts."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)


def list_pieces(path: Path, checksum: int) -> list[StoredPiece]:
    try:
        with safe_open(path, "pt") as file:
            listing = (file.metadata() or {}).get("pieces", "")
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path.name}: {error}") from None
    if zlib.crc32(listing.encode()) != checksum:
        raise ValueError(f"the header of {path.name} fails its checksum")
    stored = []
    for entry in json.loads(listing):
        shard = Shard(**entry["shard"] | {"shape": tuple(entry["shard"]["shape"])})
        piece = Piece(entry["state"], shard, entry["offset"], entry["length"])
        stored.append(StoredPiece(path, piece, entry["crc32"]))
    return stored


def join_pieces(stored: list[StoredPiece]) -> Tensor:
    """The whole tensor in float32. Where no piece lies, it is uninitialised."""
    pieces, whole = [entry.piece for entry in stored], torch.empty(stored[0].piece.shard.shape)
    return join(pieces, lambda index: stored[index].read(), whole)


def join(pieces: list[Piece], values: Callable[[int], Tensor], whole: Tensor) -> Tensor:
    """Fill `whole`, asking for one piece's values at a time."""
    for shard in dict.fromkeys(piece.shard for piece in pieces):
        target = shard.of(whole)
        dense = target if target.is_contiguous() else target.new_empty(target.shape)
        for index, piece in enumerate(pieces):
            if piece.shard == shard:
                dense.view(-1).narrow(0, piece.offset, piece.length).copy_(values(index))
        if dense is not target:
            target.copy_(dense)
    return whole


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.view(torch.uint8).numpy().data)


def _overlap(start: int, size: int, other_start: int, other_size: int) -> bool:
    return start < other_start + other_size and other_start < start + size
