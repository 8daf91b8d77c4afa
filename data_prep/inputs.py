"""Expand the user's paths, globs and URLs into a list of files, in a fixed order."""

import glob
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from data_prep import builtin, remote
from data_prep.errors import DataError
from data_prep.folders import Folders, glob_root, is_junk


class InputFile(NamedTuple):
    location: str  # a path, a URL, or the name of a generated corpus
    size: int
    version: str  # changes when the content does

    @property
    def name(self) -> str:
        return remote.shown(self.location) if remote.is_url(self.location) else self.location


def find_files(inputs: Sequence[str | Path], without: Sequence[Path] = ()) -> list[InputFile]:
    """The inputs in the order given, folders in sorted order, and each real file once."""
    seen = {os.path.realpath(path) for path in without}
    files: list[InputFile] = []
    folders = Folders(lambda path: os.listdir(path or "."), lambda path: Path(path).read_bytes())  # noqa: PTH208
    for name in map(str, inputs):
        if remote.is_url(name):
            found = (InputFile._make(entry) for entry in remote.find(name))
            files += (file for file in found if _is_new(file.location, seen))
            continue
        if name == builtin.PYTHON:
            name = builtin.python_sources()
        elif builtin.is_builtin(name):
            corpus = builtin.parse_generated(name)
            if _is_new(name, seen):
                files.append(InputFile(name, corpus.documents * corpus.length, corpus.version()))
            continue
        try:
            for path in _expand(os.path.expanduser(name), folders):
                files += _walk(path, os.path.realpath(path), seen, folders)
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}.") from None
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
    """Whether an input's meaning depends on the working folder."""
    return not (remote.is_url(name) or builtin.is_builtin(name))


def local_file(path: str) -> InputFile:
    status = Path(path).stat()
    version = str(status.st_mtime_ns)
    if path.endswith(".bin") and (index := Path(path).with_suffix(".idx")).exists():
        version += f" {index.stat().st_mtime_ns}"
    return InputFile(path, status.st_size, version)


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


def _walk(path: str, real: str, seen: set[str], folders: Folders) -> Iterator[InputFile]:
    if path.endswith(".idx") and Path(path).with_suffix(".bin").exists():
        path = path.removesuffix(".idx") + ".bin"
        real = os.path.realpath(path)
    if not _is_new(real, seen):
        return
    if Path(path).is_file():
        yield local_file(path)
    elif Path(path).is_dir():
        entries = {entry.path: entry for entry in os.scandir(path)}
        for entry in map(entries.__getitem__, folders.select(path, sorted(entries))):
            target = os.path.realpath(entry) if entry.is_symlink() else f"{real}/{entry.name}"
            yield from _walk(entry.path, target, seen, folders)
    elif Path(path).exists():
        raise DataError(f"{path} is a pipe or a device. Save its content to a file first.")
    else:
        raise DataError(f"{path} is a broken link. Check the path.")


def _is_new(identity: str, seen: set[str]) -> bool:
    new = identity not in seen
    seen.add(identity)
    return new
