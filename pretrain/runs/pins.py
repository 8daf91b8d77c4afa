"""`pins/`: the steps of a run that queued jobs will read, so that pruning leaves them alone.

A pin is a file, `STEP-KEY`, that names its holder: the folder that the job writes. The job removes
it once it needs the step no more. A job that fails leaves it, for the next try.
"""

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from .backlog import due_steps
from .folder import IDENTITY, JOB_FILES, read_record

PINS = "pins"


class Pin(NamedTuple):
    step: int
    holder: Path
    file: Path


def pin(source: Path, step: int, holder: Path) -> list[Path]:
    """Protect a step of `source`, a run or one of its checkpoints. Return the file, if any."""
    run_dir = _run_of(source)
    if not any((run_dir / name).exists() for name in (IDENTITY, JOB_FILES)):
        return []  # an import or a copy, which nothing prunes
    file = run_dir / PINS / f"{step}-{_key(holder)}"
    try:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(os.fsencode(holder.absolute()))
    except OSError as error:
        print(
            f"warning: cannot pin step {step:,} of {run_dir}: {error.strerror}. If that run trains "
            "on, it may delete the step; to be safe, use a copy of the checkpoint.",
            file=sys.stderr,
        )
        return []
    return [file]


def unpin(source: Path, holder: Path) -> None:
    with contextlib.suppress(OSError):  # a pin that stays costs only disk space
        for file in (_run_of(source) / PINS).glob(f"*-{_key(holder)}"):
            file.unlink()


def read_pins(run_dir: Path) -> list[Pin]:
    pins = []
    for file in sorted(run_dir.glob(f"{PINS}/*")):
        if match := re.fullmatch(r"(\d+)-[0-9a-f]+", file.name):
            holder = file
            with contextlib.suppress(OSError):  # another user's may be unreadable
                holder = Path(os.fsdecode(file.read_bytes()))
            pins.append(Pin(int(match[1]), holder, file))
    return pins


def protected_steps(run_dir: Path) -> set[int]:
    """The steps that are pinned, wait for their evaluation, or have been rewound to."""
    pinned = {x.step for x in read_pins(run_dir)}
    return pinned | due_steps(run_dir) | read_record(run_dir).rewind_targets()


def _run_of(source: Path) -> Path:
    return source.parent.parent if source.match("checkpoints/step-*") else source


def _key(holder: Path) -> str:
    """A short hash of the holder's path. Links are not resolved: a container may not have them."""
    return hashlib.sha256(os.fsencode(holder.absolute())).hexdigest()[:12]
