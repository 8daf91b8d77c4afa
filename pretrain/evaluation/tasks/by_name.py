"""Every recall task by name."""

import functools
from pathlib import Path
from typing import Any

from data_prep.builtin.facts import SHORTEST_CONTEXT
from pretrain.errors import UserError
from pretrain.evaluation import scorers
from pretrain.evaluation.problems import RecallTask, plain_tokens

from . import retrieval, ruler_needles, ruler_qa, ruler_tracing
from .corpus import first_words

_FIXED = {
    "vt": RecallTask(ruler_tracing.variable_tracking, least=1, new_tokens=30),
    "vt_f1": RecallTask(ruler_tracing.variable_tracking, 1, 30, score=scorers.variable_f1),
    "cwe": RecallTask(ruler_tracing.common_words, least=11, new_tokens=120),
    "fwe": RecallTask(ruler_tracing.frequent_words, least=60, new_tokens=50),
    "kv": RecallTask(retrieval.key_value, least=1, new_tokens=50, score=scorers.whole_word),
    "facts": RecallTask(retrieval.fact, SHORTEST_CONTEXT, 1, samples=220, score=scorers.exact),
    "facts_multikey": RecallTask(
        retrieval.fact_among_others, SHORTEST_CONTEXT, 1, samples=220, score=scorers.exact
    ),
}
_HAYSTACK_WORDS = 1 << 20  # past which it repeats
# Long right answers. RULER's budgets hold these under a tokenizer of the usual size, but not under
# one of bytes. The other tasks' budgets hold their answers even then.
_NAMES = "  QWXZJ, KVPYF, HMUBG, TDRLN and CSEIO"
_LIST = "".join(f" {n}. cross-contamination" for n in range(1, 11))  # the longest word of `cwe`
_PHRASE = (
    " the first of several international agreements that the two governments signed after the war "
    "had ended, and which their parliaments accepted later"
)
_LONG_ANSWERS = {"vt": _NAMES, "vt_f1": _NAMES, "cwe": _LIST, "qa_1": _PHRASE, "qa_2": _PHRASE}


def build_task(name: str, files: dict[str, str]) -> RecallTask:
    """Build a built-in task. `files` has local paths, by the names in `EvaluationConfig.files`."""
    if name in _FIXED:
        return _FIXED[name]
    if name in ruler_needles.VARIANTS:
        essay = functools.partial(_words, files.get("essays"))
        return ruler_needles.needle_task(ruler_needles.VARIANTS[name], essay)
    if name in retrieval.DEPTHS:
        return retrieval.needle_at_depth(name, functools.partial(_words, files.get("corpus")))
    read = {"qa_1": ruler_qa.squad, "qa_2": ruler_qa.hotpotqa}[name]
    path = Path(files[read.__name__])
    return ruler_qa.qa_task(min(path.iterdir(), default=path) if path.is_dir() else path, read)


def with_room_to_answer(name: str, task: RecallTask, tokenizer: Any) -> RecallTask:
    """The task, with RULER's budget of new tokens raised where the tokenizer needs more."""
    needed = len(plain_tokens(tokenizer, _LONG_ANSWERS.get(name, "")))
    return task._replace(new_tokens=max(task.new_tokens, needed))


@functools.lru_cache(maxsize=2)
def _words(source: str | None) -> list[str]:
    words = first_words([source], _HAYSTACK_WORDS) if source else []
    if source and not words:
        raise UserError(f"{source} has no text for a haystack; give another")
    return words
