"""Score an output against its answers, from 0 to 100."""

import re
from collections.abc import Sequence


def substring_recall(output: str, answers: Sequence[str]) -> float:
    """The percentage of the answers that occur in `output`, in either case, as in RULER."""
    text = re.sub(r"[\x00-\x1f]", "\n", output).lower()
    return 100 * sum(answer.lower() in text for answer in answers) / len(answers)


def any_substring(output: str, answers: Sequence[str]) -> float:
    """Score 100 if any one of the answers occurs, as in RULER's question answering."""
    return 100.0 * (substring_recall(output, answers) > 0)


def whole_word(output: str, answers: Sequence[str]) -> float:
    """Score 100 if the answer occurs as a word, as in InfiniteBench's key-value retrieval."""
    return 100.0 * (answers[0] in re.sub(r"""[:"'.,?!{}]""", " ", output).split())


def exact(output: str, answers: Sequence[str]) -> float:
    return 100.0 * (output.strip() == answers[0])


def variable_f1(output: str, answers: Sequence[str]) -> float:
    """The F1 of the variables named, in per cent, so that wrong ones cost too."""
    named = set(re.findall(r"\b[A-Z]{5}\b", output))
    return 200 * len(named & set(answers)) / (len(named) + len(set(answers)))
