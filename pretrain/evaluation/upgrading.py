"""Bring an evaluation's folder of an older format up to date, keeping the samples that are right.

Version 1 generated with all of the model's generation_config.json, sampled among only 50 tokens,
gave each task RULER's budget under any tokenizer, averaged over a question's alternative answers,
let transformers rebuild a tokenizer, and might not know which revision of a Hub model it had.
Version 2 also drew few-shot examples with another seed than the harness, did not note a passage's
document, and scored perplexity on every split of a corpus.
"""

import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from data_prep.atomic import atomic_path
from pretrain.config.task_names import HARNESS, generates_text, own_task, parse_task
from pretrain.decoding.plain import SPECIAL_TOKENS
from pretrain.errors import UserError
from pretrain.runs.lock import locked, locked_in_turn
from pretrain.runs.rows import Row, replace_rows

from . import store
from .evaluated_model import EvaluatedModel
from .tasks.by_name import needs_longer_budget
from .tasks.harness import Harness
from .tasks.scorers import any_substring

_Faults = dict[tuple[str, str], str]  # what is wrong, by task and decoder
_WITHOUT_EFFECT = {  # keys of generation_config.json that changed no score
    *SPECIAL_TOKENS,
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "max_length"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}
_ONLY_IN_HARNESS = {"max_new_tokens", "num_beams"}  # our own tasks overrode these
_NEUTRAL_AT_1 = {"repetition_penalty", "length_penalty", "num_beams", "num_return_sequences"}
_LIKELIHOODS = re.compile(r"(\(\S+, (True|False)\)\n?)+|-\d+\.\d+")  # as the harness's output


def is_corrected(row: Row, evaluated: EvaluatedModel) -> bool:
    """Whether version 1 would have given this result another score."""
    is_sampled = any(x["do_sample"] for x in row.get("generation", {}).values())
    if row["task"] == "qa_1" or is_sampled or _had_other_ids(evaluated):
        return True
    if own_task(row["task"]):  # version 1 had none
        return False
    is_text = "generation" in row or _generates(row["task"], row["decoder"])
    return is_text and bool(_fault(evaluated, row["task"]))


def upgrade(
    folder: Path, identity: Row, evaluated: EvaluatedModel, include_path: str | None, is_part: bool
) -> None:
    """A kill loses nothing: the old files are copied first, and the version changes last."""
    path = folder / store.SETTINGS
    if not path.exists() or store.read_settings(folder)["format_version"] == store.FORMAT_VERSION:
        return
    with (locked_in_turn if is_part else locked)(folder):
        before = store.read_settings(folder)
        if (version := before["format_version"]) == store.FORMAT_VERSION:
            return  # another part was quicker
        aside = folder / f"version-{version}"
        before.pop(store.basis_key("perplexity"), None)  # none of its samples is kept
        is_unpinned = before.get("model") == evaluated.unpinned_version
        before |= {"model": evaluated.version} if is_unpinned else {}
        store.check_identity(folder, before, identity)
        source = aside if aside.exists() else folder
        faults, rescored = _faults_of_2(source, before["seed"], include_path), False
        if version == 1:
            is_doubtful = is_unpinned and not evaluated.was_only_revision(source / store.SETTINGS)
            older, rescored = _faults_of_1(source, evaluated, include_path, is_doubtful)
            faults |= older
        with store.writing(folder):
            if faults or rescored:
                _set_aside(folder, aside)
                replace_rows(folder / store.SAMPLES, _kept(aside, faults))
                for old in (*folder.glob(store.PARTS), folder / store.RESULTS):
                    old.unlink(missing_ok=True)
            replace_rows(path, [before | {"format_version": store.FORMAT_VERSION}])
    if faults or rescored:
        lines = dict.fromkeys(
            f"  {task} must be run again: {fault}." for (task, _), fault in faults.items()
        )
        again = ["  qa_1 is scored again, by the best of its answers."] * rescored
        head = f"{folder} has scores that this release corrects. The old files are in {aside}."
        print(head, *lines, *again, sep="\n", file=sys.stderr)


def _faults_of_2(folder: Path, seed: int, include_path: str | None) -> _Faults:
    """Version 1 has these too."""
    keys = dict.fromkeys((row["task"], row["decoder"]) for row in store.read_samples(folder))
    cells = {key: parse_task(key[0])[0] for key in keys}
    foreign = {mode for name, mode in cells.values() if name == HARNESS and not seed}
    drawn = _that_may(Harness.draws_examples, foreign, include_path)
    faults = {}
    for key, (name, mode) in cells.items():
        if name == "perplexity":
            faults[key] = "its samples do not say which document or split they are from"
        elif name == HARNESS and mode in drawn:
            faults[key] = "it may have drawn other few-shot examples than the harness does"
    return faults


def _faults_of_1(
    folder: Path, evaluated: EvaluatedModel, include_path: str | None, is_doubtful: bool
) -> tuple[_Faults, bool]:
    """The faults, and whether any right output has a wrong score."""
    cells, misscored = {}, set()
    subtasks = defaultdict(set)  # of lm-eval, that generated text
    for row in store.read_samples(folder):
        key = (row["task"], row["decoder"])
        cells[key] = _generates(*key)
        if "subtask" in row and not _LIKELIHOODS.fullmatch(row["output"]):
            subtasks[key].add(row["subtask"])
        if _rescored(row) != row:
            misscored.add(key)
    sampled = _that_may(Harness.samples_text, set().union(*subtasks.values()), include_path)
    faults = {}
    for key, is_text in cells.items():
        if is_doubtful:
            faults[key] = f"it may be of another revision of {evaluated.name}"
        elif _had_other_ids(evaluated):
            faults[key] = "transformers may have changed the tokenizer's ids"
        elif (is_text or subtasks[key]) and (fault := _fault(evaluated, key[0])):
            faults[key] = fault
        elif subtasks[key] & sampled:
            faults[key] = "it may have sampled among only the best 50 tokens"
    return faults, bool(misscored - faults.keys())


def _had_other_ids(evaluated: EvaluatedModel) -> bool:
    return getattr(evaluated.tokenizer, "replaces_rebuilt", False)


def _generates(task: str, decoder: str) -> bool:
    """For a task of our own. `rephrase` generates before any kind of scoring."""
    return generates_text(*parse_task(task)[0]) or decoder.startswith("rephrase")


def _that_may(
    does: Callable[[Harness, str], bool], names: set[str], include_path: str | None
) -> set[str]:
    """Those of these lm-eval tasks."""
    try:
        harness = Harness(sorted(names), include_path) if names else None
    except UserError:  # their files are not at hand, so any of them may
        return names
    return {name for name in names if harness and does(harness, name)}


def _fault(evaluated: EvaluatedModel, task: str) -> str:
    """Of a task that generates text."""
    if settings := _model_settings(evaluated, parse_task(task)[0][0]):
        return f"it took {', '.join(settings)} from the model's generation_config.json"
    if needs_longer_budget(task, evaluated.tokenizer):
        return "a right answer may not have had enough tokens"
    return ""


def _model_settings(evaluated: EvaluatedModel, name: str) -> list[str]:
    ignored = _WITHOUT_EFFECT | (set() if name == HARNESS else _ONLY_IN_HARNESS)
    return [
        key
        for key, value in evaluated.model.generation_config.to_diff_dict().items()
        if value and key not in ignored and not (key in _NEUTRAL_AT_1 and value == 1)
    ]


def _set_aside(folder: Path, aside: Path) -> None:
    if aside.exists():
        return
    with atomic_path(aside) as draft:
        draft.mkdir()
        for path in (folder / store.SETTINGS, *folder.glob("*.jsonl")):
            shutil.copy2(path, draft)


def _kept(folder: Path, faults: _Faults) -> Iterator[Row]:
    seen = set()
    for row in store.read_samples(folder):
        if (row["task"], row["decoder"]) not in faults and store.key_of(row) not in seen:
            seen.add(store.key_of(row))
            yield _rescored(row)


def _rescored(row: Row) -> Row:
    is_question = row["task"] == "qa_1"
    return row | {"score": any_substring(row["output"], row["answers"])} if is_question else row
