"""Generated key-value lookups: pairs lie in filler, and questions at the end ask for their values.

    def cloKqse(selB7f): reXaturn B7XaKq

A key is capitals or signs, and its value is the one small letter or digit after it. The filler is
lower-cased Python source with no key's symbol in it. A question is a key, and its answer the value.
"""

import functools
import hashlib
import itertools
import random
import string
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_prep.errors import DataError

VERSION = 1  # of what a seed generates from the same filler
KEY_SYMBOLS = string.ascii_uppercase + "!$&?^~"
VALUES = string.ascii_lowercase + string.digits
# The standard library's packages that give the filler. `builtin:python` has none of their text.
_PACKAGES = {
    "training": ("asyncio", "email", "logging"),
    "evaluation": ("http", "importlib", "multiprocessing", "unittest", "urllib"),
}


class Pair(NamedTuple):
    key: str
    value: str
    place: int  # how much of the filler comes before it


class Symbols(list[tuple[str, bool]]):
    """A document's pieces, to be tokenized one by one, so that no symbol merges with another."""


def draw_pairs(rng: random.Random, count: int, key_size: int, filler_size: int) -> list[Pair]:
    """Pairs with different keys, in the order of their places, which are uniform over the filler.

    Keys use as few symbols as will do, so that a part of a key is not enough to find its pair.
    No value comes again before all have been used.
    """
    symbols = next(n for n in itertools.count(1) if n**key_size >= count)
    alphabets = [rng.sample(KEY_SYMBOLS, symbols) for _ in range(key_size)]
    keys = (
        "".join(x[number // symbols**n % symbols] for n, x in enumerate(alphabets))
        for number in rng.sample(range(symbols**key_size), count)
    )
    values = list(itertools.islice(itertools.cycle(rng.sample(VALUES, len(VALUES))), count))
    rng.shuffle(values)
    places = sorted(rng.choices(range(filler_size + 1), k=count))
    return list(map(Pair, keys, values, places))


def chance(pairs: list[Pair], asked: list[Pair]) -> float:
    """The expected share of right answers for the best guess that ignores the key.

    That guess is the commonest value among the pairs that have not been asked for yet.
    """
    left, total = Counter(pair.value for pair in pairs), 0.0
    for pair in asked:
        total += max(left.values()) / left.total()
        left[pair.value] -= 1
    return total / len(asked)


def document(number: int, size: int, count: int, key_size: int) -> Symbols:
    """`size` characters to train on, as (text, is an answer). Every pair is asked for once."""
    rng = random.Random(f"document:{number}:{size}:{count}:{key_size}")
    filler_size = size - 2 * count * (key_size + 1)
    pairs = draw_pairs(rng, count, key_size, filler_size)
    text = next(filler(rng, "training", filler_size))
    pieces, start = Symbols(), 0
    for pair in pairs:
        pieces += [(x, False) for x in (text[start : pair.place], *pair.key, pair.value) if x]
        start = pair.place
    pieces += [(text[start:], False)] * (start < len(text))
    for pair in rng.sample(pairs, count):
        pieces += [*((x, False) for x in pair.key), (pair.value, True)]
    return pieces


def filler(rng: random.Random, use: str, size: int) -> Iterator[str]:
    """Consecutive stretches of `size` characters, from a random start. The text is a loop."""
    source = _source(use)
    start = rng.randrange(len(source))
    while True:
        text = source[start : start + size]
        while len(text) < size:
            text += source[: size - len(text)]
        yield text
        start = (start + size) % len(source)


def version(use: str) -> str:
    """A tag that changes whenever a seed would generate other text, as under another Python."""
    return f"{VERSION} {hashlib.sha256(_source(use).encode()).hexdigest()[:16]}"


@functools.cache
def _source(use: str) -> str:
    folder = Path(sysconfig.get_path("stdlib"))
    files = [file for name in _PACKAGES[use] for file in sorted((folder / name).glob("*.py"))]
    if not files:
        raise DataError(f"lookups need Python's source files as filler, and {folder} has none.")
    text = "".join(file.read_text("ascii", errors="ignore") for file in files)
    return text.lower().translate(str.maketrans("", "", KEY_SYMBOLS))
