"""Go back to a kept step. What came after it moves to a run folder of its own, inside the run's.

`run.json` notes the rewind before anything moves, so the next start ends one that was cut short.
"""

import itertools
import os
import re
import shutil
from pathlib import Path

from data_prep.atomic import atomic_path
from pretrain.checkpoint.finding import checkpoint_path, checkpoint_paths, step_of
from pretrain.checkpoint.format import Checkpoint
from pretrain.config import Config
from pretrain.config.run import essentials
from pretrain.errors import UserError

from .evaluations import EVALUATIONS
from .folder import (
    IDENTITY,
    SETTINGS,
    SKIPPED,
    Rewind,
    RunRecord,
    is_copy,
    read_record,
    write_record,
)
from .metrics import METRICS, last_rows
from .rows import read_rows, replace_rows

_OF_A_STEP = re.compile(r"export-(\d+)|evaluation-(\d+)-[0-9a-f]+")  # as `submit` names them


def rewind_target(config: Config, asked: int | None) -> Checkpoint | None:
    """The checkpoint to go back to, or None if this start is an ordinary one."""
    run_dir, step = config.run_dir, asked
    record = read_record(run_dir) if (run_dir / IDENTITY).exists() else None
    if record and record.rewinding:
        step = record.rewinding.step if asked is None else asked
    elif record and asked is not None and _repeats_last_start(record, config, asked):
        return None
    if step is None:
        return None
    if not (kept := list(map(step_of, checkpoint_paths(run_dir)))):
        raise UserError(f"--rewind: {run_dir} has no checkpoint; check run_dir")
    if step not in kept:
        raise UserError(
            f"--rewind: {run_dir} has not kept step {step}; choose one of "
            f"{', '.join(map(str, kept))}, or leave the flag out to go on from the newest"
        )
    target = Checkpoint(checkpoint_path(run_dir, step))
    if not target.has_optimizer_state:
        raise UserError(
            f"--rewind: {target.path} has weights only; choose another step, or another run_dir "
            f"with init_from={run_dir} init.step={step}"
        )
    return target


def set_aside(run_dir: Path, step: int) -> None:
    """Clear the run of all that came after `step`, but for the metrics: opening it drops those."""
    record = read_record(run_dir)
    later = [path for path in checkpoint_paths(run_dir) if step_of(path) > step]
    if record.rewinding:
        folder = run_dir / record.rewinding.folder
    elif later or any(row["step"] > step for row in last_rows(run_dir, 1)):
        folder = _copy_records(run_dir)
    else:
        return
    key = None if is_copy(run_dir, record) else record.key
    record.rewinding = Rewind(step=step, folder=folder.name, key=key)
    write_record(run_dir, record)

    checkpoints = _make_checkpoints_folder(run_dir, folder)
    for path in later:
        _move(path, checkpoints)
    for path in list(run_dir.iterdir()):
        match = _OF_A_STEP.fullmatch(path.name)
        if path.name == "report.html" or (match and int(match[1] or match[2]) > step):
            _move(path, folder)
    for path in filter(Path.exists, (run_dir / EVALUATIONS, run_dir / SKIPPED)):
        replace_rows(path, [row for row in read_rows(path) if (row.get("step") or 0) <= step])


def is_set_aside(run_dir: Path, step: int, starts: int) -> bool:
    """Whether the run has gone back behind `step` since it had so many starts."""
    record = read_record(run_dir)
    rewinds = [record.rewinding, *(start.rewind for start in record.starts[starts:])]
    return any(rewind and rewind.step < step for rewind in rewinds)


def _repeats_last_start(record: RunRecord, config: Config, asked: int) -> bool:
    """A requeue may come in another layout. With other settings, it is a new attempt."""
    before, now = (
        {k: str(v) for k, v in essentials(x).items() if not k.startswith(("code.", "fingerprint."))}
        for x in (record.parameters(), config.record())
    )
    return record.starts[-1].asked_to_rewind == asked and before == now


def _copy_records(run_dir: Path) -> Path:
    names = (run_dir / f"rewound-{number}" for number in itertools.count(1))
    folder = next(name for name in names if not os.path.lexists(name))
    with atomic_path(folder) as draft:
        draft.mkdir()
        for name in (IDENTITY, SETTINGS, METRICS, EVALUATIONS, SKIPPED):
            if (run_dir / name).exists():
                shutil.copyfile(run_dir / name, draft / name)
    return folder


def _make_checkpoints_folder(run_dir: Path, folder: Path) -> Path:
    """If the run's checkpoints lie on another file system they stay on it, behind a link."""
    own, aside = run_dir / "checkpoints", folder / "checkpoints"
    folder.mkdir(exist_ok=True)
    if (own.is_symlink() or own.is_mount()) and not aside.exists():
        (own / folder.name).mkdir(exist_ok=True)
        aside.symlink_to(Path("..", own.name, folder.name))
    aside.mkdir(exist_ok=True)
    return aside


def _move(path: Path, folder: Path) -> None:
    target = folder / path.name
    if path.is_symlink():  # a relative link would lead nowhere from its new place
        target.unlink(missing_ok=True)
        target.symlink_to(path.resolve())
        path.unlink()
    else:
        path.rename(target)
