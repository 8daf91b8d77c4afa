"""A run's `export-cache/`: the exports that `generate` and `eval` make for themselves."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.manifest import MANIFEST, file_checksum
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.errors import UserError
from pretrain.hf.new_folder import discard, new_folder
from pretrain.runs.backlog import EXPORT_CACHE

from .bundle import bundled_sources
from .export import export

_CHECKSUMS = "checksums.json"


def cache_folder(checkpoint: Checkpoint) -> Path | None:
    """Where a step's export is cached; None outside a run.

    The name depends on the manifest, since a step may be written twice, and on the code that
    exports, so that an export with a fault that has since been mended is never used.
    """
    path = checkpoint.path.resolve()
    run = path.parent.parent
    if path != checkpoint_path(run, checkpoint.step):
        return None
    digest = hashlib.sha256((path / MANIFEST).read_bytes() + _exporting_code()).hexdigest()[:12]
    return run / EXPORT_CACHE / f"{path.name}-{digest}"


@functools.cache
def _exporting_code() -> bytes:
    own = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join(own) + "".join(bundled_sources().values()).encode()).digest()


def cached_export(checkpoint: Checkpoint, trust_remote_code: bool) -> Path | None:
    """The folder of the checkpoint's export in its run's cache.

    It is made if missing or damaged. None if there is no run to keep it, or a read-only one.
    """
    folder = cache_folder(checkpoint)
    if folder is None:
        return None
    seen = _identity(folder)
    if _is_whole(folder):
        return folder
    nearest = folder.parent if folder.parent.exists() else folder.parent.parent
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return None
    if seen and seen == _identity(folder):  # otherwise another job has just replaced it
        print(f"{folder} is damaged or has no checksums, so it is made again.", file=sys.stderr)
        with contextlib.suppress(FileNotFoundError):
            discard(folder)
    try:
        export(checkpoint.path, folder, trust_remote_code=trust_remote_code, finish=_seal)
    except UserError as error:
        if not _is_whole(folder):  # otherwise another job was quicker
            advice = "export the run elsewhere and give that folder"
            raise UserError(str(error).replace("choose another --out", advice)) from None
    return folder


def share_export(checkpoint: Checkpoint, out: Path) -> None:
    """Make `out` from the cache's export, so that evaluating the step need not export it again."""
    if not (cached := cached_export(checkpoint, trust_remote_code=False)):
        export(checkpoint.path, out)
        return
    with new_folder(out) as folder:
        folder.mkdir()
        for name in json.loads((cached / _CHECKSUMS).read_bytes()):
            _link(cached / name, folder / name)


def _link(source: Path, target: Path) -> None:
    """Hard-link a file of weights. Copy any other, since people edit those."""
    if source.suffix == ".safetensors":
        with contextlib.suppress(OSError):  # not every file system has hard links
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def _seal(folder: Path) -> None:
    checksums = {path.name: file_checksum(path) for path in folder.iterdir()}
    (folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=2) + "\n")


def _is_whole(folder: Path) -> bool:
    try:
        stored = json.loads((folder / _CHECKSUMS).read_bytes())
        return bool(stored) and all(file_checksum(folder / name) == x for name, x in stored.items())
    except (OSError, ValueError, AttributeError):
        return False


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
