"""Where a run keeps its checkpoints, and the search for the newest usable one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from pretrain.errors import UserError

Opened = TypeVar("Opened")


class UnusableCheckpointError(UserError):
    """A checkpoint cannot serve, and an earlier one may. `summary` says why, without advice."""

    def __init__(self, summary: str, advice: str = "use another") -> None:
        super().__init__(f"{summary}; {advice}")
        self.summary = summary


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def checkpoint_paths(run_dir: Path) -> list[Path]:
    """The run's checkpoints, oldest first. A save that did not finish has another name."""
    return sorted(run_dir.glob("checkpoints/step-" + "[0-9]" * 8))


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def newest_usable(
    paths: Sequence[Path], attempt: Callable[[Path], Opened]
) -> tuple[Opened | None, list[str]]:
    """What `attempt` makes of the last path that it accepts, and why it refused each later one."""
    causes: list[str] = []
    for path in reversed(paths):
        try:
            return attempt(path), causes
        except UnusableCheckpointError as error:
            causes.append(error.summary)
    return None, causes
