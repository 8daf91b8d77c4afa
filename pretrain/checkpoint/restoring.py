"""Choose the checkpoint that a run resumes from: the newest that every rank can read."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from pretrain.errors import UserError
from pretrain.parallel.world import Channel

from .finding import checkpoint_paths
from .format import Checkpoint, DamagedCheckpointError


def find_resume(run_dir: Path) -> Checkpoint | None:
    """The newest checkpoint that opens and has optimizer state, or None if the run has none.

    If it has only unusable ones, this raises: starting anew would discard the run.
    """
    causes = []
    for path in reversed(checkpoint_paths(run_dir)):
        try:
            if (checkpoint := Checkpoint(path)).has_optimizer_state:
                return checkpoint
            causes.append(f"{path} has weights only")
        except DamagedCheckpointError as error:
            causes.append(error.summary)
    if causes:
        raise UserError(_nothing_to_resume(run_dir, causes))
    return None


def load_newest(run_dir: Path, load: Callable[[Checkpoint], None], channel: Channel) -> Checkpoint:
    """All ranks call this. It tries `load` on each checkpoint, newest first, until none fails."""
    causes = []
    paths = channel.gather(checkpoint_paths(run_dir))[0]
    for path in reversed(paths):
        cause = None
        try:
            checkpoint = Checkpoint(path)
            if checkpoint.has_optimizer_state:
                load(checkpoint)
            else:
                cause = f"{path} has weights only"
        except DamagedCheckpointError as error:
            cause = error.summary
        # Each rank reads its own files, so it may be the only one to find the damage.
        if cause := next(filter(None, channel.gather(cause)), None):
            causes.append(cause)
            continue
        for cause in causes if dist.get_rank() == 0 else ():
            print(f"{cause}, so {path.name} is used.", file=sys.stderr)
        return checkpoint
    raise UserError(_nothing_to_resume(run_dir, causes))


def _nothing_to_resume(run_dir: Path, causes: list[str]) -> str:
    return (
        f"{run_dir} cannot be resumed: {'; '.join(causes[:3])}. Restore a checkpoint from a copy, "
        "or choose another run_dir, with init_from naming any sound weights"
    )
