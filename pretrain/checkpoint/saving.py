"""Write checkpoints in the background. One appears whole, by a rename, or not at all."""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from data_prep.atomic import fsync, rename_into_place
from data_prep.errors import explaining_full_disk
from pretrain.config import Config
from pretrain.config.run import CheckpointConfig
from pretrain.errors import UserError
from pretrain.parallel.world import Channel

from .format import Checkpoint, CheckpointMetadata, Probe
from .manifest import OPTIMIZER_STATE, TOKENIZER, USER_FILES, WEIGHTS, pieces_file
from .paths import checkpoint_path, checkpoint_paths, step_of
from .pieces import Piece, write_pieces
from .writing import seal


class Snapshot(NamedTuple):
    """What one rank saves. Its tensors are copies, so training can go on."""

    metadata: CheckpointMetadata
    probe: Probe
    pieces: list[tuple[Piece, Tensor]]
    tokenizer: dict[str, bytes]  # its files, by name
    user_sources: dict[str, str]  # as in `UserCode`


class Saver:
    """Writes a rank's part of each checkpoint in a thread. All ranks make the same calls.

    `check_lock` raises if another job has taken over the folder. `log` is a file whose content
    must be on disk before a checkpoint is. Rank 0 calls `on_saved` once one is in place.
    """

    def __init__(
        self,
        config: Config,
        check_lock: Callable[[], None],
        log: Path,
        on_saved: Callable[[], None],
    ) -> None:
        self._config, self._check_lock, self._log = config, check_lock, log
        self._on_saved = on_saved
        self._channel, self._writer = Channel(config.parallel), ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None
        self._partial = config.run_dir / "checkpoints" / "partial"

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """Wait for the last save, so that one snapshot is held, then take another and write it."""
        self.wait()
        self._pending = self._writer.submit(self._write, take_snapshot())

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, snapshot: Snapshot) -> None:
        metadata, pieces = snapshot.metadata, snapshot.pieces
        leader, listings = dist.get_rank() == 0, {}
        with self._writing(metadata.step):
            if leader:
                self._check_lock()
                _remove(self._partial)
                self._partial.mkdir(parents=True)
        with self._writing(metadata.step):
            for kind in (WEIGHTS, OPTIMIZER_STATE):
                if own := [x for x in pieces if (x[0].state == "weight") == (kind == WEIGHTS)]:
                    name = pieces_file(kind, dist.get_rank())
                    listings[name] = write_pieces(self._partial / name, own)
        pieces.clear()
        everyone = {name: x for own in self._channel.gather(listings) for name, x in own.items()}
        with self._writing(metadata.step):
            if leader:
                self._publish(snapshot, everyone)
                self._on_saved()

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        action = f"save step {step} in {self._partial.parent}"
        otherwise = "lower checkpoint.keep. Earlier checkpoints are whole"
        try:
            with self._channel.sharing_errors(), explaining_full_disk(action, UserError, otherwise):
                yield
        except UserError:
            if dist.get_rank() == 0:
                self._check_lock()
                _remove(self._partial)
            raise

    def _publish(self, snapshot: Snapshot, listings: dict[str, int]) -> None:
        folder = self._partial
        (folder / TOKENIZER).mkdir()
        for name, content in snapshot.tokenizer.items():
            (folder / TOKENIZER / name).write_bytes(content)
        for key, source in snapshot.user_sources.items():
            (folder / USER_FILES[key]).write_text(source, encoding="utf-8")
        seal(folder, snapshot.metadata, snapshot.probe, listings)
        fsync(self._log)
        target = checkpoint_path(self._config.run_dir, snapshot.metadata.step)
        rename_into_place(folder, target, last_check=self._check_lock)


def prune(run_dir: Path, settings: CheckpointConfig, protected: Collection[int]) -> None:
    """Remove old checkpoints. The `protected` steps and the end of a schedule stay whole."""
    for path in checkpoint_paths(run_dir)[: -settings.keep]:
        if step_of(path) in protected:
            continue
        try:
            old = Checkpoint(path)
        except UserError:
            continue  # it may be a milestone that someone can mend
        if old.step == old.settings["train"]["steps"]:
            continue
        if not old.milestone:
            _remove(path)
        elif settings.milestone_weights_only and old.has_optimizer_state and not path.is_symlink():
            try:
                old.drop_optimizer_state()
            except OSError as error:
                print(f"{path} keeps its optimizer state: {error.strerror}.", file=sys.stderr)


def _remove(path: Path) -> None:
    """Delete a folder, renamed first so that nobody sees half of it. A failure only warns."""
    try:
        if path.is_symlink():
            path.unlink()
        elif os.path.lexists(path):
            shutil.rmtree(path.rename(path.with_name(f".trash-{secrets.token_hex(4)}")))
        for left in path.parent.glob(".trash-*"):  # left by a job that was killed here
            shutil.rmtree(left, ignore_errors=True)
    except OSError as error:
        print(f"Could not remove all of {path}: {error.strerror}.", file=sys.stderr)
