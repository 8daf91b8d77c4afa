"""A recall problem, and how one is sized to a length in a model's own tokens."""

import abc
import bisect
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pretrain.decoding.prompts import Prompt, encode, shared_length
from pretrain.errors import UserError

from .scorers import substring_recall

_ATTEMPTS = 200
_STRIDE = 11 * 997  # a multiple of the needle grid's depths, so that a sample keeps its own


class ImpossibleError(UserError):
    """This task cannot be run at this length, on this model or this corpus."""


class Problem(NamedTuple):
    context: str
    question: str
    lead: str  # the start of the answer, which the model goes on from
    answers: list[str]
    target: str = ""  # the right continuation of `lead`
    needle: str = ""  # the part of the context that holds the first answer
    depth: float | None = None

    @property
    def text(self) -> str:
        return self.context + self.question + self.lead


class Task(abc.ABC):
    """A user's own task. docs/evaluation.md has an example."""

    least_size = 1
    new_tokens = 16  # the most that the model may generate
    samples = 100  # for each length, by default

    @abc.abstractmethod
    def problem(self, rng: random.Random, size: int) -> Problem:
        """Draw a problem. It must grow with `size`, which is chosen to fill the length."""

    def score(self, output: str, answers: Sequence[str]) -> float:
        """Score an output from 0 to 100. By default, the share of the answers that occur in it."""
        return substring_recall(output, answers)


class RecallTask(NamedTuple):
    make: Callable[[random.Random, int, int, int], Problem]  # (random, size, length, index)
    least: int  # size; a size counts sentences, words or documents
    new_tokens: int
    samples: int = 500
    score: Callable[[str, Sequence[str]], float] = substring_recall


class Example(NamedTuple):
    problem: Problem
    prompt: Prompt


class PromptBuilder:
    """Makes a task's problems for one length. Each depends on its index, and on no other."""

    def __init__(
        self, name: str, task: RecallTask, length: int, tokenizer: Any, chat: bool, seed: int
    ) -> None:
        self.task, self.tokenizer, self.chat = task, tokenizer, chat
        self._plain = functools.partial(plain_tokens, tokenizer)
        self._key, self._length, self._room = f"{seed}:{name}", length, length - task.new_tokens
        shortest = self._count(0, task.least)
        if shortest > self._room:
            raise ImpossibleError(
                f"{name} needs at least {shortest + task.new_tokens:,} tokens with its answer, "
                f"and the length is {length:,}; give a longer one"
            )
        high = 2 * task.least
        while self._count(0, high) <= self._room and high < 2 * length:
            high *= 2
        sizes = range(high // 2, high + 1)
        self._size = sizes[
            max(0, bisect.bisect(sizes, self._room, key=lambda n: self._count(0, n)) - 1)
        ]
        filled = self._count(0, self._size)
        self._unit = max(1, filled - shortest) / max(1, self._size - task.least)
        if high >= 2 * length and filled < 0.9 * self._room:
            raise ImpossibleError(
                f"the data of {name} fills only {filled:,} of {length:,} tokens; give it more, or "
                "in a task of your own make the problem grow with `size`"
            )

    def build(self, index: int) -> Example:
        """Make sample `index`. A problem that cannot be made short enough gives way to another."""
        for attempt in range(_ATTEMPTS):
            example = self._fitted(index + attempt * _STRIDE)
            if len(example.prompt.tokens) <= self._room:
                return example
        raise ImpossibleError(
            f"too few problems fit in {self._length:,} tokens; give a longer length"
        )

    def _fitted(self, index: int) -> Example:
        size, example = self._size, self._build(index, self._size)
        if (spare := int((self._room - len(example.prompt.tokens)) / self._unit)) > 0:
            size, example = size + spare, self._build(index, size + spare)
        while (excess := len(example.prompt.tokens) - self._room) > 0 and size > self.task.least:
            size = max(self.task.least, size - max(1, int(excess / self._unit)))
            example = self._build(index, size)
        return example

    def forced(self, example: Example) -> tuple[Prompt, list[int]]:
        """The prompt, and the target's tokens from the first that holds any of the answer."""
        lead, whole = (self._plain(example.problem.lead + x) for x in ("", example.problem.target))
        shared = shared_length(lead, whole)
        tokens, target = example.prompt.tokens, whole[shared:]
        tokens = tokens[: len(tokens) - (len(lead) - shared)]
        before = example.problem.target.partition(example.problem.answers[0])[0].replace(" ", "")
        while len(target) > 1 and before.startswith(
            text := self.tokenizer.decode(target[:1]).replace(" ", "")
        ):
            tokens, target, before = [*tokens, target[0]], target[1:], before[len(text) :]
        return example.prompt._replace(
            tokens=tokens, end=min(example.prompt.end, len(tokens))
        ), target

    def _count(self, index: int, size: int) -> int:
        return len(self._build(index, size).prompt.tokens)

    def _build(self, index: int, size: int) -> Example:
        problem = self.task.make(random.Random(f"{self._key}:{index}"), size, self._length, index)
        text = problem.context + problem.question if self.chat else problem.text
        prompt = encode(self.tokenizer, text, self.chat)
        question = max(prompt.start, prompt.end - len(self._plain(text[len(problem.context) :])))
        lead = self._plain(problem.lead.lstrip()) if self.chat else []
        return Example(problem, prompt._replace(tokens=prompt.tokens + lead, question=question))


def plain_tokens(tokenizer: Any, text: str) -> list[int]:
    """Tokenize a text, with no special token around it."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
