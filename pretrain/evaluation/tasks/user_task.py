"""Load a task from a user's file."""

import contextlib
import numbers
import random
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.config.task_names import task_source
from pretrain.errors import UserError
from pretrain.evaluation.problems import Problem, RecallTask, Task
from pretrain.model.user_code import describe_failure


def load_task(path: Path, name: str) -> RecallTask:
    """Run the file and try one problem of its task. The path must be one that the user typed."""
    source, module = task_source(path), types.ModuleType(f"user_task_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    with _explaining(path):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        cls = getattr(module, name, None)
        if not (isinstance(cls, type) and issubclass(cls, Task)):
            raise UserError(f"{path} has no class {name} that subclasses {Task.__module__}.Task")
        task = cls()
    where = f"{path}: {name}"
    for key in ("least_size", "new_tokens", "samples"):
        if not isinstance(value := getattr(task, key), int) or value < 1:
            raise UserError(f"{where}.{key} is {value!r}; make it a whole number, 1 or more")

    def make(rng: random.Random, size: int, *_: int) -> Problem:
        with _explaining(path):
            return _checked(task.problem(rng, size), f"{where}.problem")

    def score(output: str, answers: Sequence[str]) -> float:
        with _explaining(path):
            value = task.score(output, answers)
        if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 0 <= value <= 100):
            raise UserError(f"{where}.score gave {value!r}; return a number from 0 to 100")
        return float(value)

    first, second = (make(random.Random(0), task.least_size + 1) for _ in range(2))
    if first != second:
        raise UserError(f"{where}.problem gave two problems for one seed; draw only from `rng`")
    score(first.target, first.answers)
    return RecallTask(make, task.least_size, task.new_tokens, task.samples, score)


def _checked(problem: object, where: str) -> Problem:
    if not isinstance(problem, Problem):
        raise UserError(f"{where} gave a {type(problem).__name__}; return a Problem")
    for key in ("context", "question", "lead", "target", "needle"):
        if not isinstance(getattr(problem, key), str):
            raise UserError(f"{where} gave a {key} that is not a str; make it one")
    answers = list(problem.answers) if isinstance(problem.answers, list | tuple) else []
    if not (answers and all(x and isinstance(x, str) for x in answers)):
        raise UserError(f"{where} gave the answers {problem.answers!r}; give a list of strings")
    if problem.needle not in problem.context:
        raise UserError(f"{where} gave a needle that is not in its context; put it there")
    depth = problem.depth
    if depth is not None and not (isinstance(depth, int | float) and 0 <= depth <= 1):
        raise UserError(f"{where} gave the depth {depth!r}; give a number from 0 to 1")
    space = "" if problem.text[-1:].isspace() else " "
    return problem._replace(answers=answers, target=problem.target or space + answers[0])


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(describe_failure(error, path)) from None
