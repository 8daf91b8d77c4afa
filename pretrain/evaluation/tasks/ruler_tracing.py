"""RULER's variable tracking and word counting, with lm-eval's prompts, spelling and all."""

import itertools
import math
import random
import string

from pretrain.evaluation.problems import Problem

from .ruler_needles import NOISE, words

_HOPS = 4


def variable_tracking(rng: random.Random, size: int, length: int, _: int) -> Problem:
    """Ask for the variables in a chain of assignments, after a solved example."""
    example, problem = (
        _chain(random.Random(rng.random()), *sizes)
        for sizes in ((3, 10 if length >= 2048 else 1), (5, size))
    )
    solved = f"{example.text}  {' '.join(example.answers)}"
    return problem._replace(context=f"{solved}\n\n\n\n{problem.context}")


def common_words(rng: random.Random, size: int, length: int, _: int) -> Problem:
    vocabulary = words("noun", "adjective", "verb")
    chosen = rng.sample(vocabulary, min(size, len(vocabulary)))
    often, seldom = (30, 3) if length >= 4096 else (6, 1)
    listed = chosen[:10] * often + chosen[10:] * seldom
    rng.shuffle(listed)
    answers = sorted(chosen[:10], key=listed.index)
    return Problem(
        "Below is a numbered list of words. In these words, some appear more often than others. "
        f"Memorize the ones that appear most often.\n{_numbered(listed)}\n",
        "Question: What are the 10 most common words in the above list?",
        "\n\nAnswer: The top 10 words that appear most often in the list are:",
        answers,
        f" {_numbered(answers)}",
    )


def frequent_words(rng: random.Random, size: int, length: int, _: int) -> Problem:
    """Ask for the three commonest words under Zipf's law, not counting the first: it is noise."""
    vocabulary = ["...", *_names(rng, string.ascii_lowercase, 6, max(5, length // 50) - 1)]
    counts = (int(size / rank**2 / (math.pi**2 / 6)) for rank in range(1, len(vocabulary) + 1))
    listed = [word for word, count in zip(vocabulary, counts, strict=True) for _ in range(count)]
    rng.shuffle(listed)
    return Problem(
        "Read the following coded text and track the frequency of each coded word. Find the three "
        f"most frequently appeared coded words. {' '.join(listed)}\n",
        "Question: Do not provide any explanation. Please ignore the dots '....'. What are the "
        "three most frequently appeared words in the above coded text?",
        " Answer: According to the coded text above, the three most frequently appeared words are:",
        vocabulary[1:4],
        f" {', '.join(vocabulary[1:4])}",
    )


def _chain(rng: random.Random, letters: int, size: int) -> Problem:
    names, value = (
        _names(rng, string.ascii_uppercase, letters, _HOPS + 1),
        rng.randrange(10**4, 99_999),
    )
    links = [f"VAR {names[0]} = {value}"]
    links += [f"VAR {new} = VAR {old} " for old, new in itertools.pairwise(names)]
    parts = [f"{NOISE}\n"] * size
    if size <= len(links):  # too few lines to lie between, so they go between sentences
        parts = [x + "." * bool(x.strip()) for line in parts for x in line.split(".")]
    for moved, place in enumerate(sorted(rng.sample(range(len(parts)), len(links)))):
        parts.insert(place + moved, links[moved])
    context = " ".join(parts).replace(". \n", ".\n")
    return Problem(
        "Memorize and track the chain(s) of variable assignment hidden in the following text."
        f"\n\n{context}\n",
        f"Question: Find all variables that are assigned the value {value} in the text above.",
        " Answer: According to the chain(s) of variable assignment in the text above, "
        f"{len(names)} variables are assgined the value {value}, they are:",
        names,
        f" {' '.join(names)}",
        needle=links[0],
    )


def _names(rng: random.Random, alphabet: str, letters: int, count: int) -> list[str]:
    names: dict[str, None] = {}
    while len(names) < count:
        names["".join(rng.choices(alphabet, k=letters))] = None
    return list(names)


def _numbered(items: list[str]) -> str:
    return " ".join(f"{number}. {item}" for number, item in enumerate(items, 1))
