"""The `--out` folder of an export or an import, and the drafts that killed ones leave beside it."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from data_prep.atomic import rename_into_place
from data_prep.errors import explaining_full_disk
from pretrain.errors import UserError
from pretrain.runs.lock import lock_holder, locked

_DRAFT = ".unfinished-"
# A draft has no lock just after it is made, nor while it is discarded. Then only its age tells.
_ABANDONED_SECONDS = 3600


def check_vacant(out: Path) -> None:
    if _is_taken(out):
        raise UserError(f"{out} already exists; remove it, or choose another --out")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a path to make and fill. It becomes `out`, which must be absent or empty."""
    with explaining_full_disk(f"write {out}", UserError):
        check_vacant(out)
        target = Path(os.path.realpath(out))
        for other in target.parent.glob(f"{_DRAFT}*/"):
            with contextlib.suppress(OSError):  # it is another user's, or has just gone
                if _is_abandoned(other):
                    discard(other)
        draft = _new_draft(target.parent)
        try:
            with locked(draft) as lock:
                try:
                    yield draft / "model"
                finally:
                    lock.check()  # a job that stood still for long may have lost its draft
                rename_into_place(draft / "model", target)
        except OSError:
            if (draft / "model").exists() and _is_taken(out):
                raise UserError(
                    f"another job filled {out} while this one ran, and that is left as it is; "
                    "use it, or choose another --out"
                ) from None
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def discard(path: Path) -> None:
    """Delete a folder. It is renamed first, so that no other job finds a part of it."""
    draft = _new_draft(path.parent)
    draft.mkdir()
    try:
        path.rename(draft / "discarded")
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _new_draft(parent: Path) -> Path:
    return parent / f"{_DRAFT}{secrets.token_hex(8)}"


def _is_taken(out: Path) -> bool:
    return out.exists() and (not out.is_dir() or any(out.iterdir()))


def _is_abandoned(draft: Path) -> bool:
    if any(draft.glob(".lock/*")):
        return lock_holder(draft) is None
    newest = max(path.lstat().st_mtime for path in (draft, *draft.rglob("*")))
    return newest < time.time() - _ABANDONED_SECONDS
