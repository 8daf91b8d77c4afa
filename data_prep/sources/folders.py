"""Tell a folder's corpus from what tools leave beside it, on a disk or behind a URL."""

import json
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from data_prep.errors import DataError, some_of

_JUNK = re.compile(
    r"(?s:\..*)|__pycache__|__MACOSX|Thumbs\.db|desktop\.ini"
    r"|_SUCCESS|_temporary|_metadata|_common_metadata|_(started|committed)_\d+"  # Spark and Dask
    r"|cache-[0-9a-f]{16}.*\.arrow"  # the rows again, after `map` or `filter` in `datasets`
)
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def is_junk(name: str) -> bool:
    return bool(_JUNK.fullmatch(name))


class Folders:
    """Selects a corpus's files from folders, on any file system.

    `list_names` gives a folder's entries, `read` a file's bytes, and `shown` a path to print.
    """

    def __init__(
        self,
        list_names: Callable[[str], Iterable[str]],
        read: Callable[[str], bytes],
        shown: Callable[[str], str] = str,
    ) -> None:
        self._list_names, self._read, self._shown = list_names, read, shown
        self._left_out = cache(self._find_left_out)

    def select(self, root: str, paths: Sequence[str], is_glob: bool = False) -> list[str]:
        """Those of `paths`, which lie at any depth in `root`, that belong to the corpus."""
        kept, unlisted = [], set()
        for path in paths:
            place = root
            for name in filter(None, path[len(root) :].split("/")):
                left_out, place = self._left_out(place), posixpath.join(place, name)
                if name in left_out:
                    if not (is_junk(name) or name in (_STATE, _INFO, _SPLITS)):
                        unlisted.add(place)
                    break
            else:
                kept.append(path)
        if is_glob and not kept:  # such as `saved/cache-*`: the pattern asks for just these
            return list(paths)
        if unlisted:
            print(
                f"Left out {some_of(map(self._shown, sorted(unlisted)), 1)}: no part of what "
                "`datasets` saved there. To read such a file, name it as an input.",
                file=sys.stderr,
            )
        return kept

    def _find_left_out(self, folder: str) -> set[str]:
        names = set(self._list_names(folder))
        if (saved := self._saved(folder, names)) is not None:
            return names - saved
        has_arrow = any(name.endswith(".arrow") for name in names)  # as in `datasets`' own cache
        return {x for x in names if is_junk(x) or (has_arrow and x in (_STATE, _INFO))}

    def _saved(self, folder: str, names: set[str]) -> set[str] | None:
        """The entries that `datasets.load_from_disk` would read, if it can open this folder."""
        is_one_split = {_STATE, _INFO} <= names
        if not (is_one_split or _SPLITS in names):
            return None
        path = posixpath.join(folder, _STATE if is_one_split else _SPLITS)
        content = self._read(path)
        try:
            fields = json.loads(content)
            if is_one_split:
                saved = {str(file["filename"]) for file in fields["_data_files"]}
            else:
                saved = set(map(str, fields["splits"]))
        except (ValueError, KeyError, TypeError):
            raise DataError(
                f"{self._shown(path)} is damaged, or was not written by `datasets`. Copy it again, "
                "or name the files to read."
            ) from None
        if missing := saved - names:
            raise DataError(
                f"{self._shown(path)} lists {min(missing)}, which is missing. Copy the folder "
                "again, or name each split's folder or file that is there."
            )
        return saved


def glob_root(pattern: str, wildcards: str = "*?[") -> str:
    """The folder that holds every match."""
    return posixpath.dirname(re.split(f"[{re.escape(wildcards)}]", pattern)[0])
