"""A checkpoint's manifest: its metadata, and the size and checksum of each of its files."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_prep.atomic import atomic_file
from pretrain.config.model_options import USER_KEYS
from pretrain.errors import UserError

from .paths import UnusableCheckpointError

FORMAT_VERSION = 3
MANIFEST, TOKENIZER = "manifest.json", "tokenizer"
USER_FILES = {key: f"user_{key}.py" for key in USER_KEYS}
WEIGHTS, OPTIMIZER_STATE = "weights", "moments"  # file name prefixes, fixed by format 1
PROBE = "probe.safetensors"


class DamagedCheckpointError(UnusableCheckpointError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause})", "restore it from a copy, or use another")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest as stored, after a check of all sizes and of the small files' checksums."""
    with explaining_damage(folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {manifest['format_version']} and this release "
                f"reads {FORMAT_VERSION}; upgrade decay-pretrain"
            )
        if manifest.pop("crc32") != _manifest_checksum(manifest):
            raise ValueError(f"{MANIFEST} fails its checksum")
        for name, entry in manifest["files"].items():
            if (folder / name).stat().st_size != entry["size"]:
                raise ValueError(f"{name} should have {entry['size']} bytes")
            if not holds_pieces(name) and file_checksum(folder / name) != entry["crc32"]:
                raise ValueError(f"{name} fails its checksum")
    return manifest


@contextlib.contextmanager
def explaining_damage(folder: Path) -> Iterator[None]:
    """Turn an error in reading a checkpoint into `DamagedCheckpointError`, if it means damage."""
    try:
        yield
    except PermissionError as error:
        raise UserError(f"cannot read {error.filename}; ask its owner for access") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        if transient := re.search(r"Input/output error|Stale file handle", str(error)):
            raise OSError(f"cannot read {folder}: {transient[0]}") from None
        raise DamagedCheckpointError(folder, error) from None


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
