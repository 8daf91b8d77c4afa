"""The corpora that need no download. They are inputs such as `builtin:python`."""

import glob
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_prep.builtin import facts, lookup
from data_prep.errors import DataError

PYTHON = "builtin:python"
_GENERATED = re.compile(r"builtin:(facts|lookup)((?:/\w+=[0-9]{1,10})*)")
_MAX_DOCUMENTS, _MAX_LENGTH, _MAX_KEY_SIZE = 10**9, 1 << 24, 8
_USUAL_PAIRS = 20


class Facts(NamedTuple):
    documents: int
    length: int  # in `bytes` tokens, EOS included, so that a document can fill a sequence exactly

    def texts(self, numbers: range) -> Iterator[str]:
        return (facts.document(number, self.length - 1) for number in numbers)

    def version(self) -> str:
        return str(facts.VERSION)

    def limits(self) -> Iterator[tuple[str, int, int, int]]:
        """Each option but `documents`: its name in an error, its value, its least and its most."""
        yield "a length", self.length, facts.SHORTEST_DOCUMENT + 1, _MAX_LENGTH


class Lookup(NamedTuple):
    documents: int = 10_000
    length: int = 128  # as in `Facts`
    pairs: int | None = None  # by default the usual number, or as many as fit
    key_size: int = 1

    def texts(self, numbers: range) -> Iterator[list[tuple[str, bool]]]:
        pairs = self.pairs or min(_USUAL_PAIRS, self._most_pairs())
        return (lookup.document(n, self.length - 1, pairs, self.key_size) for n in numbers)

    def version(self) -> str:
        return lookup.version("training")

    def limits(self) -> Iterator[tuple[str, int, int, int]]:
        yield "a key_size", self.key_size, 1, _MAX_KEY_SIZE
        yield "a length", self.length, 4 * (self.key_size + 1) + 1, _MAX_LENGTH
        if self.pairs is not None:
            yield "pairs, at this length and key_size,", self.pairs, 2, self._most_pairs()

    def _most_pairs(self) -> int:
        """How many pairs fit, if each comes twice and no two have the same key."""
        fitting = (self.length - 1) // (2 * (self.key_size + 1))
        return min(fitting, len(lookup.KEY_SYMBOLS) ** self.key_size)


def is_builtin(name: str) -> bool:
    return name.startswith("builtin:")


def python_sources() -> str:
    """A glob of the standard library's top-level modules."""
    folder = Path(sysconfig.get_path("stdlib"))
    if not any(folder.glob("*.py")):
        raise DataError(f"{PYTHON} needs Python's source files, and {folder} has none.")
    return f"{glob.escape(str(folder))}/*.py"


def parse_generated(name: str) -> Facts | Lookup:
    """The corpus that a name such as `builtin:lookup/length=64` stands for."""
    unknown = DataError(
        f"{name} is no built-in corpus. Write {PYTHON}, builtin:lookup, or with plain numbers, "
        "such as builtin:facts/documents=10000/length=128 or "
        "builtin:lookup/documents=10000/length=128/pairs=20/key_size=1."
    )
    if not (match := _GENERATED.fullmatch(name)):
        raise unknown
    options = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", match[2])}
    if len(options) < match[2].count("/"):
        raise DataError(f"{name}: give each option once.")
    try:
        found = Facts(**options) if match[1] == "facts" else Lookup(**options)
    except TypeError:  # an option is unknown or missing
        raise unknown from None
    if not 1 <= found.documents <= _MAX_DOCUMENTS:
        raise DataError(f"{name}: give from 1 to {_MAX_DOCUMENTS:,} documents.")
    for what, value, least, most in found.limits():
        if not least <= value <= most:
            raise DataError(f"{name}: give {what} from {least} to {most:,}.")
    return found
