"""Make a file or a folder appear whole or not at all. `pretrain` uses this too."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_path(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder. It becomes `target` if the block succeeds.

    The draft lies beside `target`, or in `scratch`, which must be on the same file system.
    """
    draft = (scratch or target.parent) / f".unfinished-{secrets.token_hex(8)}"
    try:
        yield draft
        rename_into_place(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_file(target: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    with atomic_path(target, scratch) as draft, draft.open("xb", buffering=1 << 20) as file:
        yield file


def rename_into_place(
    draft: Path, target: Path, last_check: Callable[[], None] = lambda: None
) -> None:
    """Rename `draft` to `target`, so that even a power cut leaves the old or all of the new.

    `last_check` may raise to call it off. It comes after the wait for the disk, which can be long.
    """
    for path in (*draft.rglob("*"), draft):
        fsync(path)
    last_check()
    draft.rename(target)
    fsync(target.parent)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
