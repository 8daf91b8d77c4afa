"""Choose the checkpoint that a run resumes from: the newest that every rank can read."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from pretrain.errors import UserError
from pretrain.parallel.world import Channel

from .format import Checkpoint
from .paths import UnusableCheckpointError, checkpoint_paths, newest_usable


def find_resume(run_dir: Path) -> Checkpoint | None:
    """The newest checkpoint that opens and has optimizer state, or None if the run has none.

    If it has only unusable ones, this raises: starting anew would discard the run.
    """
    found, causes = newest_usable(checkpoint_paths(run_dir), _resumable)
    if causes and not found:
        raise _nothing_to_resume(run_dir, causes)
    return found


def load_newest(run_dir: Path, load: Callable[[Checkpoint], None], channel: Channel) -> Checkpoint:
    """On all ranks, call `load` on each checkpoint, newest first, until no rank fails."""

    def load_everywhere(path: Path) -> Checkpoint:
        cause = None
        try:
            load(checkpoint := _resumable(path))
        except UnusableCheckpointError as error:
            cause = error.summary
        # Each rank reads its own files, so it may be the only one to find the damage.
        if cause := next(filter(None, channel.gather(cause)), None):
            raise UnusableCheckpointError(cause)
        return checkpoint

    found, causes = newest_usable(channel.gather(checkpoint_paths(run_dir))[0], load_everywhere)
    if not found:
        raise _nothing_to_resume(run_dir, causes)
    for cause in causes if dist.get_rank() == 0 else ():
        print(f"{cause}, so {found.path.name} is used.", file=sys.stderr)
    return found


def _resumable(path: Path) -> Checkpoint:
    if not (checkpoint := Checkpoint(path)).has_optimizer_state:
        raise UnusableCheckpointError(f"{path} has weights only")
    return checkpoint


def _nothing_to_resume(run_dir: Path, causes: list[str]) -> UserError:
    return UserError(
        f"{run_dir} cannot be resumed: {'; '.join(causes[:3])}. Restore a checkpoint from a copy, "
        "or choose another run_dir, with init_from naming any sound weights"
    )
