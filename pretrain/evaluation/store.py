"""An evaluation's folder: what it is of, every sample, and the results."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from data_prep.errors import explaining_full_disk
from pretrain.config.evaluation import Sampling
from pretrain.config.task_names import HARNESS, own_task
from pretrain.errors import UserError
from pretrain.runs.lock import locked, locked_in_turn
from pretrain.runs.rows import Row, append_rows, read_rows, replace_rows

FORMAT_VERSION = 3
SETTINGS, SAMPLES, RESULTS = "evaluation.json", "samples.jsonl", "results.jsonl"
PARTS = "part-*-of-*.jsonl"
_NEWER_KEYS = (  # absent means None
    *("length_scale", "trained_length", "rope_scaling", "rope_factor"),
    *Sampling.model_fields,
)


def key_of(row: Row) -> tuple[Any, ...]:
    """What identifies a sample within its folder."""
    return row["task"], row["length"], row["decoder"], row["index"]


def basis_key(name: str) -> str:
    """The key of a task's basis: a digest of its inputs, equal for comparable results."""
    kinds = {"perplexity": "corpus or range of lengths", HARNESS: "task file, --samples or window"}
    other = "version of the file" if own_task(name) else "source of text"
    return f"{kinds.get(name, other)} for {name}"


class Store:
    """The samples in an evaluation's folder.

    Each part appends to a file of its own, and the last step moves those into `SAMPLES`.
    """

    def __init__(
        self, folder: Path, identity: dict[str, Any], part: tuple[int, int] | None = None
    ) -> None:
        """`identity` is all that a sample depends on. A folder never holds samples of two."""
        self.folder, self.part, path = folder, part, folder / SETTINGS
        self.check_lock: Callable[[], None] = lambda: None
        self._writer = "{}-of-{}".format(*part or (0, 1))
        if not path.exists() and any((folder / name).exists() for name in (SAMPLES, RESULTS)):
            raise UserError(f"{folder} has results that are not ours; choose another --out")
        before = read_settings(folder) if path.exists() else {}
        check_identity(folder, before, identity)
        with writing(path):
            folder.mkdir(parents=True, exist_ok=True)
            replace_rows(path, [{"format_version": FORMAT_VERSION} | before | identity])

    def is_own(self, number: int) -> bool:
        """Whether this piece of work is in this part's share."""
        own, parts = self.part or (0, 1)
        return number % parts == own

    def rows(self) -> Iterator[Row]:
        return read_samples(self.folder)

    def add(self, rows: Iterable[Row]) -> None:
        self._append(f"part-{self._writer}.jsonl" if self.part else SAMPLES, rows)

    def join_parts(self) -> None:
        parts = sorted(self.folder.glob(PARTS))
        seen = set(map(key_of, read_rows(self.folder / SAMPLES))) if parts else set()
        for path in parts:
            new = {key_of(row) for row in read_rows(path)} - seen
            self.add(row for row in read_rows(path) if key_of(row) in new)
            seen |= new
            path.unlink()

    def add_interim(self, name: str, row: Row) -> None:
        """Store work that is not a sample yet. Every part sees the interim rows of all."""
        self._append(f"{name}-{self._writer}.jsonl", [row])

    def interim_rows(self, name: str) -> Iterator[Row]:
        for path in sorted(self.folder.glob(f"{name}-*.jsonl")):
            yield from read_rows(path)

    def remove_interim(self, name: str) -> None:
        for path in self.folder.glob(f"{name}-*.jsonl"):
            path.unlink()

    def _append(self, name: str, rows: Iterable[Row]) -> None:
        self.check_lock()  # a rewind may have moved the folder, and a new one may have its name
        with writing(self.folder / name):
            append_rows(self.folder / name, rows)


def writing(path: Path) -> AbstractContextManager[None]:
    return explaining_full_disk(f"write {path}", UserError)


def set_aside_older_format(folder: Path, identity: Row, is_part: bool) -> None:
    """Move an evaluation of an older format into `version-N/`, so that it is redone whole.

    Its samples do not show which of them are wrong. The version changes last, so a kill is safe.
    """
    if not (folder / SETTINGS).exists() or _is_current(read_settings(folder)):
        return
    with (locked_in_turn if is_part else locked)(folder), writing(folder):
        if _is_current(before := read_settings(folder)):
            return  # another part was quicker
        check_identity(folder, before, identity)
        aside = folder / f"version-{before['format_version']}"
        aside.mkdir(exist_ok=True)
        shutil.copy2(folder / SETTINGS, aside)
        for pattern in (SAMPLES, RESULTS, "*-[0-9]*-of-[0-9]*.jsonl"):  # parts and interim rows
            for path in list(folder.glob(pattern)):
                path.rename(aside / path.name)
        replace_rows(folder / SETTINGS, [{"format_version": FORMAT_VERSION} | identity])
    print(
        f"{folder} held scores of an older format, which may be wrong, so it starts anew. "
        f"The old files are in {aside}.",
        file=sys.stderr,
    )


def _is_current(settings: Row) -> bool:
    return settings["format_version"] == FORMAT_VERSION


def read_samples(folder: Path) -> Iterator[Row]:
    for path in (folder / SAMPLES, *sorted(folder.glob(PARTS))):
        yield from read_rows(path)


def read_settings(folder: Path) -> Row:
    settings = next(read_rows(folder / SETTINGS), {})
    if settings.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{folder / SETTINGS} is damaged or of a later release; restore it, or upgrade"
        )
    return settings | {key: None for key in _NEWER_KEYS if key not in settings}


def check_identity(folder: Path, before: Row, identity: Row) -> None:
    if changed := [key for key, value in identity.items() if before.get(key, value) != value]:
        raise UserError(
            f"{folder} holds an evaluation with another {', '.join(changed)}; choose another --out"
        )
