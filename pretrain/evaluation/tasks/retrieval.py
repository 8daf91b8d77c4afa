"""InfiniteBench's key-value retrieval, and one needle or fact at a chosen depth."""

import itertools
import json
import random
from collections.abc import Callable

from data_prep.builtin import facts
from pretrain.evaluation.problems import Problem, RecallTask

from .ruler_needles import NOISE, draw

_GRID = [n / 10 for n in (0, 10, 5, 2, 8, 1, 9, 3, 7, 4, 6)]  # so that a few samples span it
_DISTRACTOR_SPACING = 16  # characters, on average
DEPTHS: dict[str, Callable[[random.Random, int], float]] = {
    "needle": lambda _, index: _GRID[index % len(_GRID)],
    "needle_far": lambda rng, _: rng.uniform(0, 0.1),
    "needle_near": lambda rng, _: rng.uniform(0.9, 1),
}


def key_value(rng: random.Random, size: int, *_: int) -> Problem:
    depth, key, value = rng.random(), draw(rng, "uuid"), draw(rng, "uuid")
    pairs = [(draw(rng, "uuid"), draw(rng, "uuid")) for _ in range(size - 1)]
    pairs.insert(int(depth * size), (key, value))
    return Problem(
        "Extract the value corresponding to the specified key in the JSON object below.\n\n"
        f"JSON data:\n{json.dumps(dict(pairs))}\n\n",
        f'Key: "{key}"',
        "\nThe value associated with the specified key is:",
        [value],
        f' "{value}',
        needle=f'"{key}": "{value}"',
    )


def fact(rng: random.Random, size: int, _: int, index: int) -> Problem:
    """An unseen example of `builtin:facts`, up to its first question."""
    depth = _GRID[index % len(_GRID)]
    context, answers = facts.example(rng, size, depth)
    question, answer = next(iter(answers.items()))
    return Problem(context, f" {question}", "", [answer], answer, answer, depth)


def fact_among_others(rng: random.Random, size: int, length: int, index: int) -> Problem:
    """A `fact` problem whose filler is strewn with facts for the other three questions."""
    count = size // _DISTRACTOR_SPACING
    problem = fact(rng, size - count * len(" A"), length, index)
    others = "".join(x for key, x in facts.QUESTIONS.items() if key != problem.question.strip())
    words = problem.context.split(" ")
    for _ in range(count):
        words.insert(rng.randint(0, len(words)), rng.choice(others))
    return problem._replace(context=" ".join(words))


def needle_at_depth(name: str, haystack: Callable[[], list[str]]) -> RecallTask:
    """Build a needle task with a bare prompt. `haystack` gives the filler's words, or none."""

    def make(rng: random.Random, size: int, _: int, index: int) -> Problem:
        number, depth = draw(rng, "number"), DEPTHS[name](rng, index)
        supply, needle = haystack() or NOISE.split(), f"The secret number is {number}."
        first = rng.randrange(len(supply))
        filler = list(itertools.islice(itertools.cycle(supply), first, first + size))
        filler.insert(round(depth * size), needle)
        question, lead = "What is the secret number?", " The secret number is"
        shown = depth if name == "needle" else None
        return Problem(
            f"{' '.join(filler)}\n", question, lead, [number], f" {number}", needle, shown
        )

    return RecallTask(make, least=1, new_tokens=12, samples=110)
