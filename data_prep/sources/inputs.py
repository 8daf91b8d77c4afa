"""Expand the user's paths, globs and URLs into a list of files, in a fixed order."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from data_prep import builtin
from data_prep.errors import DataError, some_of
from data_prep.sources import remote
from data_prep.sources.folders import Folders, glob_root, is_junk
from data_prep.sources.splits import other_splits


class InputFile(NamedTuple):
    location: str  # a path, a URL, or the name of a generated corpus
    size: int
    version: str  # changes when the content does

    @property
    def name(self) -> str:
        return remote.shown(self.location) if remote.is_url(self.location) else self.location


def find_files(
    inputs: Sequence[str | Path], without: Sequence[Path] = (), for_training: bool = False
) -> list[InputFile]:
    """The inputs in the order given, folders in sorted order, and each real file once.

    `for_training` takes only the `train` split of an input that has several.
    """
    unique: dict[str, InputFile] = {}
    folders = Folders(lambda path: os.listdir(path or "."), lambda path: Path(path).read_bytes())  # noqa: PTH208
    for name in map(str, inputs):
        found = dict(_find(name, set(map(os.path.realpath, without)), folders))
        left_out = _held_out(found.values()) if for_training else set()
        for identity, file in found.items():
            if file.name not in left_out:
                unique.setdefault(identity, file)
    files = list(unique.values())
    if for_training and len(inputs) > 1 and (named := other_splits(_sizes(files))):
        if pattern := _expanded_pattern(list(map(str, inputs))):
            raise DataError(
                f"the inputs are all that {pattern} matches, so {some_of(named)} would be trained "
                f"on. Give '{pattern}' in quotes to take only the train split. To read another "
                "split too, name it after that."
            )
        print(
            f"warning: {some_of(named)} will be trained on, being among the inputs. To take only "
            "the train split, name just its files or the folder.",
            file=sys.stderr,
        )
    # The shell expands `saved/*.arrow`, so the user may not know that it names a cache file.
    arrow = [Path(file.name).name for file in files if file.name.endswith(".arrow")]
    if 0 < sum(map(is_junk, arrow)) < len(arrow):
        print(
            f"{next(filter(is_junk, arrow))} looks like a cache of `datasets`, which repeats the "
            "other files' rows. It is read since it is named; name its folder to leave it out.",
            file=sys.stderr,
        )
    if not files:
        names = ", ".join(remote.shown(str(name)) for name in inputs) or "the inputs"
        raise DataError(f"found no files in {names}. Name files, a folder, a glob or a URL.")
    return files


def is_path(name: str) -> bool:
    """Whether an input is a local path, and neither a URL nor a built-in corpus."""
    return not (remote.is_url(name) or builtin.is_builtin(name))


def local_file(path: str) -> InputFile:
    status = Path(path).stat()
    version = str(status.st_mtime_ns)
    if path.endswith(".bin") and (index := Path(path).with_suffix(".idx")).exists():
        version += f" {index.stat().st_mtime_ns}"
    return InputFile(path, status.st_size, version)


def _find(name: str, seen: set[str], folders: Folders) -> Iterator[tuple[str, InputFile]]:
    """Yield one input's files, each with its real path or URL as a key."""
    if remote.is_url(name):
        yield from ((entry[0], InputFile._make(entry)) for entry in remote.find(name))
    elif name == builtin.PYTHON:
        yield from _find(builtin.python_sources(), seen, folders)
    elif builtin.is_builtin(name):
        corpus = builtin.parse_generated(name)
        yield name, InputFile(name, corpus.documents * corpus.length, corpus.version())
    else:
        try:
            for path in _expand(os.path.expanduser(name), folders):
                yield from _walk(path, os.path.realpath(path), seen, folders)
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}.") from None


def _held_out(files: Iterable[InputFile]) -> set[str]:
    """The names of the files that lie beside a `train` split. It tells the user of them."""
    if others := other_splits(_sizes(files)):
        print(
            f"Took the train split, and left out {some_of(others)}. To read any of that, name it "
            "as an input.",
            file=sys.stderr,
        )
    return {name for names in others.values() for name in names}


def _expanded_pattern(names: list[str]) -> str | None:
    """The glob that a shell seems to have expanded: these are all its matches, and in order."""

    def part(variants: tuple[str, ...]) -> str:
        if len(set(variants)) == 1:
            return glob.escape(variants[0])
        suffixes = {Path(name).suffix for name in variants}
        return "*" + (suffixes.pop() if len(suffixes) == 1 else "")

    pattern = "/".join(map(part, zip(*(name.split("/") for name in names), strict=False)))
    matches = sorted(glob.glob(pattern))  # noqa: PTH207
    # Most locales sort with no regard to case and punctuation.
    by_locale = sorted(matches, key=lambda name: re.sub(r"[\W_]", "", name.lower()))
    return pattern if names in (matches, by_locale) else None


def _sizes(files: Iterable[InputFile]) -> dict[str, int]:
    return {file.name: file.size for file in files}


def _expand(name: str, folders: Folders) -> list[str]:
    if os.path.lexists(name):
        return [name]
    if Path(f"{name}.idx").exists():  # Megatron names a data set by its prefix
        return [f"{name}.idx"]
    if not glob.has_magic(name):
        raise DataError(f"{name} does not exist. Check the path.")
    if matches := sorted(glob.glob(name, recursive=True)):  # noqa: PTH207
        return folders.select(glob_root(name), matches, is_glob=True)
    raise DataError(f"{name} matches no file. Check the pattern.")


def _walk(
    path: str, real: str, seen: set[str], folders: Folders
) -> Iterator[tuple[str, InputFile]]:
    if path.endswith(".idx") and Path(path).with_suffix(".bin").exists():
        path = path.removesuffix(".idx") + ".bin"
        real = os.path.realpath(path)
    if real in seen:
        return
    seen.add(real)
    if Path(path).is_file():
        yield real, local_file(path)
    elif Path(path).is_dir():
        entries = {entry.path: entry for entry in os.scandir(path)}
        for entry in map(entries.__getitem__, folders.select(path, sorted(entries))):
            target = os.path.realpath(entry) if entry.is_symlink() else f"{real}/{entry.name}"
            yield from _walk(entry.path, target, seen, folders)
    elif Path(path).exists():
        raise DataError(f"{path} is a pipe or a device. Save its content to a file first.")
    else:
        raise DataError(f"{path} is a broken link. Check the path.")
