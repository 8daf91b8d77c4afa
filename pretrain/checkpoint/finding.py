"""Open the checkpoint that a path stands for."""

import sys
from pathlib import Path

from pretrain.errors import UserError

from .format import Checkpoint
from .manifest import PROBE, WEIGHTS, pieces_file
from .paths import checkpoint_path, checkpoint_paths, newest_usable, step_of


def latest_checkpoint(run_dir: Path) -> Checkpoint | None:
    """The run's newest checkpoint that opens. Its tensors have not been checked."""
    return newest_usable(checkpoint_paths(run_dir), Checkpoint)[0]


def find_checkpoint(path: Path, step: int | None = None, verify: bool = True) -> Checkpoint | None:
    """Open a checkpoint, an import, or of a run either `step` or the newest sound checkpoint.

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

    def sound(candidate: Path) -> Checkpoint:
        checkpoint = Checkpoint(candidate)
        if verify:
            checkpoint.verify_weights()
        return checkpoint

    found, causes = newest_usable(paths[1:], sound)
    for cause in causes:
        print(f"{cause}, so the one before it is used.", file=sys.stderr)
    return found or (Checkpoint(paths[0]) if paths else None)
