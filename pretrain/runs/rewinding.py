"""Take a run's folder back to the step that a job starts from, whatever the reason.

Later steps that the job will only repeat are dropped. Any others are an abandoned attempt, which
moves to a run folder of its own inside the run's: a rewind. `run.json` notes a rewind before
anything is written, so the next start ends one that was cut short.
"""

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from data_prep.atomic import atomic_file, fsync
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_path, checkpoint_paths, step_of
from pretrain.checkpoint.phases import Phase
from pretrain.config import Config
from pretrain.config.run import UNTRAINED, experiment_settings
from pretrain.errors import UserError

from .backlog import forget_after
from .evaluations import EVALUATIONS, EVALUATIONS_LOCK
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
from .lock import locked_in_turn
from .metrics import METRICS, has_diverged, last_rows, parse_row, rewind_metrics
from .pins import read_pins

_STEP_OUTPUT = re.compile(r"export-(\d+)|evaluation-(\d+)-[0-9a-f]+")  # as `submit` names them


def rewind_target(config: Config, asked: int | None) -> Checkpoint | None:
    """The checkpoint to go back to, or None if this start is an ordinary one."""
    run_dir, step = config.run_dir, asked
    record = read_record(run_dir) if (run_dir / IDENTITY).exists() else None
    if record and asked is not None and record.starts[-1].asked_to_rewind == asked:
        changed = _changed_settings(record, config)
        if changed == {"train.steps"} and record.status == "FINISHED" and not record.rewinding:
            raise UserError(
                f"--rewind: {run_dir} has gone back to step {asked} already, and has finished "
                "since. To extend it, leave the flag out; to go back again, start once without it"
            )
        step = asked if changed else None  # a requeue does not rewind again
    if record and record.rewinding and step is None:
        step = record.rewinding.step or None  # step 0 needs no checkpoint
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
    if not (record and record.rewinding):
        _check_not_pinned(run_dir, [x for x in kept if x > step])
    return target


def go_back(config: Config, step: int, phases: Sequence[Phase] = (), rewinds: bool = False) -> None:
    """Clear the folder of all that came after `step`. Each start does, once it has loaded.

    `phases` are those that the job will train in. `rewinds` tells that the user asked for it.
    """
    run_dir = config.run_dir
    if not (run_dir / IDENTITY).exists():
        return
    record = read_record(run_dir)
    reached = max([record.reached, *(row["step"] for row in last_rows(run_dir, 1))])
    is_new_attempt = reached > step and (rewinds or not _repeats(record, config, step, phases))
    if record.rewinding or is_new_attempt or _has_results_after(run_dir, step):
        _set_aside(run_dir, record, step)
        with locked_in_turn(run_dir / EVALUATIONS_LOCK):  # jobs may be scoring earlier steps
            _cut_back(run_dir / EVALUATIONS, step)
    elif reached > step:
        write_record(run_dir, record.model_copy(update={"reached": reached}))
    forget_after(run_dir, step)
    _cut_back(run_dir / SKIPPED, step)
    rewind_metrics(run_dir, step)


def is_set_aside(run_dir: Path, step: int, starts: int) -> bool:
    """Whether the run has gone back behind `step` since it had so many starts."""
    record = read_record(run_dir)
    rewinds = [record.rewinding, *(start.rewind for start in record.starts[starts:])]
    return any(rewind and rewind.step < step for rewind in rewinds)


def _check_not_pinned(run_dir: Path, steps: list[int]) -> None:
    """Refuse to rewind past a step that another folder's queued job needs."""
    for step, holder, file in read_pins(run_dir):
        is_own = holder == run_dir or _STEP_OUTPUT.fullmatch(holder.name)
        if step in steps and not is_own:
            raise UserError(
                f"--rewind: a job was queued for {holder}, and needs step {step} of {run_dir}; "
                f"wait for it, or end it with `pretrain cancel`. If it is gone, remove {file}"
            )


def _changed_settings(record: RunRecord, config: Config) -> set[str]:
    """The keys that differ from the last start's, among those that decide what is learned."""
    ignored = ("code.", "fingerprint.", *UNTRAINED)
    before, now = (
        {k: str(v) for k, v in experiment_settings(x).items() if not k.startswith(ignored)}
        for x in (record.parameters(), config.record())
    )
    return {key for key in before | now if before.get(key) != now.get(key)}


def _repeats(record: RunRecord, config: Config, step: int, phases: Sequence[Phase]) -> bool:
    """Whether the steps after `step` are all the last start's, and will come out as they did."""
    return (
        record.starts[-1].step <= step
        and not _changed_settings(record, config)
        and record.phases in ([], list(phases))  # an older record has none
        and not has_diverged(config.run_dir)  # a faulty device need not fail twice
    )


def _has_results_after(run_dir: Path, step: int) -> bool:
    """Whether a later step has a checkpoint, an export or a score."""
    scored = any(_is_after(line, step) for line in _lines(run_dir / EVALUATIONS))
    return bool(scored or _later_checkpoints(run_dir, step) or _later_outputs(run_dir, step))


def _later_checkpoints(run_dir: Path, step: int) -> list[Path]:
    return [path for path in checkpoint_paths(run_dir) if step_of(path) > step]


def _later_outputs(run_dir: Path, step: int) -> list[Path]:
    matches = filter(None, (_STEP_OUTPUT.fullmatch(path.name) for path in run_dir.iterdir()))
    return [run_dir / match[0] for match in matches if int(match[1] or match[2]) > step]


def _set_aside(run_dir: Path, record: RunRecord, step: int) -> None:
    """Copy the run's records to `rewound-N`, and move what later steps made there."""
    names = (f"rewound-{number}" for number in itertools.count(1))
    free = next(name for name in names if not os.path.lexists(run_dir / name))
    folder = run_dir / (record.rewinding.folder if record.rewinding else free)
    key = None if is_copy(run_dir, record) else record.key
    record.rewinding = Rewind(step=step, folder=folder.name, key=key)
    write_record(run_dir, record)

    if not (folder / IDENTITY).exists():  # it is written last, and so marks a whole copy
        folder.mkdir(exist_ok=True)
        for name in (SETTINGS, METRICS, EVALUATIONS, SKIPPED):
            if (run_dir / name).exists():
                fsync(shutil.copyfile(run_dir / name, folder / name))
        write_record(folder, record.model_copy(update={"rewinding": None}))
    for path in _later_checkpoints(run_dir, step):
        _move(path, _make_checkpoints_folder(run_dir, folder))
    for path in (*_later_outputs(run_dir, step), *run_dir.glob("report.html")):
        _move(path, folder)


def _cut_back(path: Path, step: int) -> None:
    """Drop the rows of later steps. A damaged line stays, and does not stop the training."""
    lines = _lines(path)
    if (kept := [line for line in lines if not _is_after(line, step)]) != lines:
        with atomic_file(path) as file:
            file.writelines(kept)


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _is_after(line: bytes, step: int) -> bool:
    row = parse_row(line)
    return row is not None and row["step"] > step


def _make_checkpoints_folder(run_dir: Path, folder: Path) -> Path:
    """Make a rewind's `checkpoints`. If the run's are on another file system, it is a link."""
    own, aside = run_dir / "checkpoints", folder / "checkpoints"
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
