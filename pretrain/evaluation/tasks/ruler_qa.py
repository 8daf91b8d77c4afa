"""RULER's question answering: a question's own documents among others of SQuAD or HotpotQA."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.errors import UserError
from pretrain.evaluation.problems import Problem, RecallTask
from pretrain.evaluation.scorers import any_substring

_NEW_TOKENS = 32
_LARGEST_FILE = 1 << 30
_ORDER = (
    "Answer the question based on the given documents. Only give me the answer and do not output "
    "any other words."
)


class Question(NamedTuple):
    text: str
    answers: list[str]
    documents: list[str]  # the one with the answer first
    neighbours: list[str]  # from the same article; they are the first distractors


def qa_task(path: Path, read: Callable[[Any], Iterator[Question]]) -> RecallTask:
    questions = _load(path, read)
    everything = sorted({x for each in questions for x in (*each.documents, *each.neighbours)})

    def make(rng: random.Random, size: int, _: int, index: int) -> Problem:
        question = questions[index % len(questions)]
        near = rng.sample(question.neighbours, len(question.neighbours))
        far = rng.sample(everything, min(size + len(near) + 10, len(everything)))
        documents = list(dict.fromkeys([*question.documents, *near, *far]))
        documents = documents[: max(size, len(set(question.documents)))]
        rng.shuffle(documents)
        listing = "".join(f"Document {n}:\n{text}\n\n" for n, text in enumerate(documents, 1))
        return Problem(
            f"{_ORDER}\n\nThe following are given documents.\n\n{listing}",
            f"{_ORDER}\n\nQuestion: {question.text}",
            " Answer:",
            question.answers,
            f" {question.answers[0]}",
            needle=question.documents[0],
        )

    return RecallTask(make, least=1, new_tokens=_NEW_TOKENS, score=any_substring)


def squad(content: Any) -> Iterator[Question]:
    for article in content["data"]:
        passages = [paragraph["context"] for paragraph in article["paragraphs"]]
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                if not entry.get("is_impossible") and entry["answers"]:
                    answers = [answer["text"] for answer in entry["answers"]]
                    yield Question(entry["question"], answers, [paragraph["context"]], passages)


def hotpotqa(content: Any) -> Iterator[Question]:
    for entry in content:
        supporting = {title for title, _ in entry.get("supporting_facts", ())}
        ranked = sorted(
            entry["context"],
            key=lambda x: (x[0] not in supporting, entry["answer"] not in "".join(x[1])),
        )
        documents = [f"{title}\n{''.join(sentences)}" for title, sentences in ranked]
        yield Question(entry["question"], [entry["answer"]], documents, [])


def _load(path: Path, read: Callable[[Any], Iterator[Question]]) -> list[Question]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is over 1 GiB")
        questions = list(read(json.loads(path.read_bytes())))
        texts = (x for each in questions for x in (each.text, *each.answers, *each.documents))
        if (
            not questions
            or not all(isinstance(x, str) for x in texts)
            or not all(x.documents for x in questions)
        ):
            raise ValueError("it has no questions, or one that is not whole")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"--{read.__name__}: cannot read {path} ({type(error).__name__}: {error}); give that "
            "data set's own JSON file"
        ) from None
    return questions
