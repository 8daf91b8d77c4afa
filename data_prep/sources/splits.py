"""Find the files of a data set's other splits, such as `test`, so that they are not trained on.

Splits are told by the names of files and folders, much as `datasets` tells them.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_TRAIN = frozenset(("train", "training"))
_OTHERS = frozenset("test testing validation valid val dev eval evaluation heldout holdout".split())  # noqa: SIM905
_CARDS = ("README.md", "dataset_infos.json")
# `datasets` writes SPLIT-00000-of-00002.parquet and SPLIT/data-00000-of-00002.arrow.
_SHARD = re.compile(r"([^/]+?)(-\d{5}-of-\d{5}[^/]*\.parquet|/data-\d{5}-of-\d{5}\.arrow)")
_RECORDS = re.compile(
    r"\.(\w*json\w*|jl|parquet|arrow|feather|[ct]sv|tar|tgz|bin)(\.\w+)?$", re.IGNORECASE
)
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[ch](pp|xx)?|cc|cuh?|rs|go|java|kt|scala|[jt]sx?|rb|php|cs|swift|m|r|lua"
    r"|pl|hs|sh|bat|sql|ya?ml|toml|cfg|cmake)$",
    re.IGNORECASE,
)


class _File(NamedTuple):
    path: str
    rest: str  # below the folder that is being looked at
    size: int


def other_splits(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """The files and folders to leave out, each with its files. `sizes` has every file by path.

    Nothing is left out unless there is a `train` split too.
    """
    if not any("train" in path.lower() for path in sizes):
        return {}
    root = posixpath.commonprefix(list(sizes)).rfind("/") + 1
    files = [_File(path, path[root:], size + 1) for path, size in sizes.items()]  # 0 is unknown
    if _is_code(files):
        return {}
    return dict(_left_out(files, any(_RECORDS.search(x.path) and _is_train(x) for x in files)))


def _left_out(files: list[_File], has_train_records: bool) -> Iterator[tuple[str, list[str]]]:
    entries: dict[str, list[_File]] = defaultdict(list)
    for file in files:
        entries[file.rest.partition("/")[0]].append(file)
    train, others = (_named(entries, words) for words in (_TRAIN, _OTHERS))
    train, others = train - others, others - train

    # Any document may have "test" in its title, so it needs a twin that has "train" in its place.
    twins = set(map(_other_words, train))
    out = {
        name
        for name in others
        if _other_words(name) in twins
        or (has_train_records and all(map(_is_held_out_records, entries[name])))
    }
    shards = {x.rest.partition("/")[0]: m[1] for x in files if (m := _SHARD.fullmatch(x.rest))}
    if "train" in shards.values():
        out |= shards.keys() - train
    if out and train and 2 * sum(_size(entries[name]) for name in out | train) > _size(files):
        out = entries.keys() - train  # the folder is the data set, and not just a place with one

    below = [
        found
        for name, own in entries.items()
        if name not in out and own[0].rest != name
        for found in _left_out(
            [x._replace(rest=x.rest[len(name) + 1 :]) for x in own], has_train_records
        )
    ]
    for name, own in entries.items():
        if name in out or (name in _CARDS and (out or below)):
            yield own[0].path.removesuffix(own[0].rest) + name, [x.path for x in own]
    yield from below


def _named(entries: dict[str, list[_File]], words: frozenset[str]) -> set[str]:
    return {name for name, own in entries.items() if words & _words(name) and not _is_code(own)}


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _other_words(name: str) -> frozenset[str]:
    """The words of a name that are not its split, a shard's number or a hash."""
    return frozenset(_words(re.sub("[0-9a-f]{8,}", "", name)) - _TRAIN - _OTHERS)


def _is_train(file: _File) -> bool:
    return bool(_TRAIN & _words(file.rest))


def _is_held_out_records(file: _File) -> bool:
    return file.rest.endswith(_CARDS) or bool(_RECORDS.search(file.path) and not _is_train(file))


def _is_code(files: list[_File]) -> bool:
    return 2 * _size([x for x in files if _CODE.search(x.path)]) > _size(files)


def _size(files: list[_File]) -> int:
    return sum(file.size for file in files)
