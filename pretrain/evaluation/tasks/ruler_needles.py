"""RULER's eight needle tasks (arXiv 2404.06654), with the prompts that lm-eval gives them."""

import functools
import itertools
import random
import re
import uuid
from collections.abc import Callable
from typing import NamedTuple

from pretrain.evaluation.problems import Problem, RecallTask

NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
_DEPTHS = [round(100 * n / 39) for n in range(40)]


class Needles(NamedTuple):
    haystack: str  # noise, essay or needles
    key: str = "word"
    value: str = "number"
    keys: int = 1
    values: int = 1
    queries: int = 1


VARIANTS = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles("essay"),
    "niah_single_3": Needles("essay", value="uuid"),
    "niah_multikey_1": Needles("essay", keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", "uuid", "uuid"),
    "niah_multivalue": Needles("essay", values=4),
    "niah_multiquery": Needles("essay", keys=4, queries=4),
}


def needle_task(kind: Needles, essay: Callable[[], list[str]]) -> RecallTask:
    """Build one of RULER's needle tasks. `essay` gives the words of the haystack."""

    def make(rng: random.Random, size: int, *_: int) -> Problem:
        facts = {
            draw(rng, kind.key): [draw(rng, kind.value) for _ in range(kind.values)]
            for _ in range(kind.keys)
        }
        asked = rng.sample(list(facts), min(kind.queries, len(facts)))
        needles = [_needle(kind, key, value) for key in facts for value in facts[key]]
        first = _needle(kind, asked[0], facts[asked[0]][0])
        rng.shuffle(needles)
        depths = sorted(rng.sample(_DEPTHS, len(needles)))
        if kind.haystack == "essay":
            parts = sentences(" ".join(itertools.islice(itertools.cycle(essay()), size)))
            places = [len(parts) * depth // 100 for depth in depths]
        else:
            places = sorted(rng.sample(range(size), len(needles)))
            others = (
                _needle(kind, draw(rng, kind.key), draw(rng, kind.value)) for _ in range(size)
            )
            parts = [NOISE] * size if kind.haystack == "noise" else list(others)
        for place, needle in reversed(list(zip(places, needles, strict=True))):
            parts.insert(place, needle)
        context = (" " if kind.haystack == "essay" else "\n").join(parts)
        answers = [value for key in asked for value in sorted(facts[key], key=context.index)]
        return _ask(kind, context, asked, answers)._replace(needle=first)

    return RecallTask(make, kind.keys * kind.values, new_tokens=128)


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.?!]) (?=[\"'(]?[A-Z])", text)


def draw(rng: random.Random, kind: str) -> str:
    if kind == "number":
        return str(rng.randrange(10**6, 10**7))
    if kind == "uuid":
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))
    return f"{rng.choice(words('adjective'))}-{rng.choice(words('noun'))}"


@functools.cache
def words(*categories: str) -> list[str]:
    import wonderwords

    return sorted(wonderwords.RandomWord().filter(include_categories=categories))


def _needle(kind: Needles, key: str, value: str) -> str:
    return f"One of the special magic {kind.value}s for {key} is: {value}."


def _ask(kind: Needles, context: str, keys: list[str], answers: list[str]) -> Problem:
    one = len(answers) == 1
    things, some, be = (kind.value, "A", "is") if one else (f"{kind.value}s", "Some", "are")
    query = f"{', '.join(keys[:-1])}, and {keys[-1]}" if len(keys) > 1 else keys[0]
    sought = f"special magic {things} for {query} mentioned in the provided text"
    return Problem(
        f"{some} special magic {things} {be} hidden within the following text. Make sure to "
        f"memorize it. I will quiz you about the {things} afterwards.\n{context}\n",
        f"What {'is' if one else 'are all'} the {sought}?",
        f" The {sought} {be}",
        answers,
        f" {', '.join(answers)}",
    )
