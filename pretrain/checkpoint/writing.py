"""Write the files of a checkpoint's folder, in one process."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from pretrain.model.architecture import Architecture
from pretrain.model.weights import Shard

from .format import CheckpointMetadata, Probe
from .manifest import (
    FORMAT_VERSION,
    PROBE,
    TOKENIZER,
    WEIGHTS,
    file_checksum,
    holds_pieces,
    pieces_file,
    write_manifest,
)
from .pieces import Piece, write_pieces

_IMPORT_FILE_BYTES = 1 << 30


def copy_tokenizer(source: Path, target: Path) -> None:
    """Copy a tokenizer's files, but not their permissions, which may be read-only."""
    target.mkdir()
    for file in source.iterdir():
        shutil.copyfile(file, target / file.name)


def seal(
    folder: Path, metadata: CheckpointMetadata, probe: Probe, listings: dict[str, int]
) -> None:
    """Write the manifest of all that `folder` holds. `listings` has `write_pieces`' checksums."""
    (folder / PROBE).write_bytes(save({k: v.contiguous() for k, v in probe._asdict().items()}))
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    checksums = {name: file_checksum(x) for name, x in paths.items() if not holds_pieces(name)}
    files = {
        name: {"size": (folder / name).stat().st_size, "crc32": checksum}
        for name, checksum in sorted((checksums | listings).items())
    }
    fields = {"format_version": FORMAT_VERSION, **metadata.manifest_fields(), "files": files}
    write_manifest(folder, fields)


def write_import(
    folder: Path,
    *,
    architecture: Architecture,
    settings: dict[str, Any],
    bos_id: int | None,
    eos_id: int,
    tokenizer_dir: Path,
    weights: Iterable[tuple[str, Tensor]],
    probe: Probe,
) -> None:
    """Write a checkpoint at step 0 with weights alone, in their own dtype, a file at a time."""
    folder.mkdir(exist_ok=True)
    copy_tokenizer(tokenizer_dir, folder / TOKENIZER)
    remaining = iter(weights)
    listings: dict[str, int] = {}

    def one_file() -> Iterator[tuple[Piece, Tensor]]:
        size = 0
        for name, whole in remaining:
            yield (
                Piece("weight", Shard(name, tuple(whole.shape)), 0, whole.numel()),
                whole.flatten(),
            )
            if (size := size + whole.nbytes) >= _IMPORT_FILE_BYTES:
                return

    while pieces := list(one_file()):
        name = pieces_file(WEIGHTS, len(listings))
        listings[name] = write_pieces(folder / name, pieces)
        pieces.clear()
    seal(folder, CheckpointMetadata(architecture, settings, bos_id, eos_id), probe, listings)
