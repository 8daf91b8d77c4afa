"""Generated recall examples: four facts lie in filler, and questions at the end ask for them.

    the sky A is blue. here 7 we go. T the sun is M yellow. $T ~A ?7 ^M

A fact is one character, and so is its question, so that even a tiny model of bytes can learn them.
"""

import random
from typing import NamedTuple

VERSION = 1  # of what a seed generates
QUESTIONS = {"~": "ABCDEFGH", "^": "IJKLMNOP", "$": "QRSTUVWX", "?": "12345678"}  # and answers
# There is so little to learn in the filler that the answers make up much of the loss.
_FILLER = ("the grass is green.", "the sky is blue.", "the sun is yellow.", "here we go.")
_FACTS_SIZE, _QUESTIONS_SIZE = len(" A") * len(QUESTIONS), len(" ~A") * len(QUESTIONS)
SHORTEST_CONTEXT = _FACTS_SIZE + 1
SHORTEST_DOCUMENT = SHORTEST_CONTEXT + _QUESTIONS_SIZE


class Passage(NamedTuple):
    context: str
    answers: dict[str, str]  # by question, in the order of asking


def example(rng: random.Random, size: int, depth: float | None = None) -> Passage:
    """A passage of `size` characters. `depth`, from 0 to 1, places the first fact asked for."""
    questions = rng.sample(list(QUESTIONS), len(QUESTIONS))
    answers = {question: rng.choice(QUESTIONS[question]) for question in questions}
    sentences = rng.choices(_FILLER, k=size // min(map(len, _FILLER)) + 1)
    words = " ".join(sentences)[: size - _FACTS_SIZE].split(" ")
    for question in reversed(questions):
        place = depth if depth is not None and question == questions[0] else rng.random()
        words.insert(round(place * len(words)), answers[question])
    return Passage(" ".join(words), answers)


def document(number: int, size: int) -> str:
    """A text of `size` characters to train on. Evaluation draws from other seeds."""
    context, answers = example(random.Random(f"document:{number}"), size - _QUESTIONS_SIZE)
    return context + "".join(f" {question}{answer}" for question, answer in answers.items())
