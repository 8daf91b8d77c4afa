"""Find the checkpoints of a run."""

import contextlib
import sys
from pathlib import Path

from pretrain.errors import UserError

from .format import PROBE, WEIGHTS, Checkpoint, DamagedCheckpointError, pieces_file


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def checkpoint_paths(run_dir: Path) -> list[Path]:
    """Oldest first. A save that did not finish has another name."""
    return sorted(run_dir.glob("checkpoints/step-" + "[0-9]" * 8))


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def latest_checkpoint(run_dir: Path) -> Checkpoint | None:
    """The newest that opens. Its tensors have not been checked."""
    for path in reversed(checkpoint_paths(run_dir)):
        with contextlib.suppress(DamagedCheckpointError):
            return Checkpoint(path)
    return None


def find_checkpoint(path: Path, step: int | None = None, verify: bool = True) -> Checkpoint | None:
    """`path` is a checkpoint, an import, or a run, which stands for `step` or its newest sound one.

    `verify` reads the weights to tell which is sound; otherwise it is enough that one opens.
    """
    if (path / PROBE).exists() or (path / pieces_file(WEIGHTS, 0)).exists():
        checkpoint = Checkpoint(path)
        if step not in (None, checkpoint.step):
            raise UserError(f"{path} is step {checkpoint.step}, not {step}; name its run instead")
        return checkpoint
    paths = checkpoint_paths(path)
    if paths and step is not None:
        if checkpoint_path(path, step) not in paths:
            kept = ", ".join(str(step_of(kept)) for kept in paths)
            raise UserError(f"{path} has not kept step {step}; choose one of {kept}")
        return Checkpoint(checkpoint_path(path, step))
    for candidate in reversed(paths[1:]):
        try:
            checkpoint = Checkpoint(candidate)
            if verify:
                checkpoint.verify_weights()
            return checkpoint
        except DamagedCheckpointError as error:
            print(f"{error.summary}, so the one before it is used.", file=sys.stderr)
    return Checkpoint(paths[0]) if paths else None
