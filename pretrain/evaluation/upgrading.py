"""Bring an evaluation's folder of format version 1 up to date, keeping every sample that is right.

Version 1 generated with all of the model's generation_config.json, gave each task RULER's budget
under any tokenizer, averaged over a question's alternative answers, and might not know which
revision of a Hub model it had.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from data_prep.atomic import atomic_path
from pretrain.config.task_names import HARNESS, generates_text, parse_task
from pretrain.decoding.plain import SPECIAL_TOKENS
from pretrain.runs.lock import locked, locked_in_turn
from pretrain.runs.rows import Row, replace_rows

from . import store
from .evaluated_model import EvaluatedModel
from .scorers import any_substring
from .tasks import needs_longer_budget

ASIDE = "version-1"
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
    ((name, mode),) = parse_task(row["task"])
    if name == HARNESS:
        return "generation" in row and bool(_model_settings(evaluated, name))
    return generates_text(name, mode) and (name == "qa_1" or bool(_fault(evaluated, name)))


def upgrade(folder: Path, identity: Row, evaluated: EvaluatedModel, is_part: bool) -> None:
    """A kill loses nothing: the old files are copied first, and the version changes last."""
    path, aside = folder / store.SETTINGS, folder / ASIDE
    if not path.exists() or store.read_settings(folder)["format_version"] != 1:
        return
    with (locked_in_turn if is_part else locked)(folder):
        before = store.read_settings(folder)
        if before["format_version"] != 1:  # another part was quicker
            return
        is_unpinned = before.get("model") == evaluated.unpinned_version
        before |= {"model": evaluated.version} if is_unpinned else {}
        store.check_identity(folder, before, identity)
        source = aside if aside.exists() else folder
        is_doubtful = is_unpinned and not evaluated.was_only_revision(source / store.SETTINGS)
        faults, rescored = _affected(source, evaluated, is_doubtful)
        with store.writing(folder):
            if faults or rescored:
                _set_aside(folder)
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


def _affected(
    folder: Path, evaluated: EvaluatedModel, is_doubtful: bool
) -> tuple[dict[tuple[str, str], str], bool]:
    """What is wrong with each task and decoder, and whether any right output has a wrong score."""
    generated: dict[tuple[str, str], bool] = {}
    misscored = set()
    for row in store.read_samples(folder):
        ((name, mode),), key = parse_task(row["task"]), (row["task"], row["decoder"])
        is_text = generates_text(name, mode) or row["decoder"].startswith("rephrase")
        if name == HARNESS:
            is_text = "output" in row and not _LIKELIHOODS.fullmatch(row["output"])
        generated[key] = generated.get(key, False) or is_text
        if _rescored(row) != row:
            misscored.add(key)
    faults = {}
    for key, is_text in generated.items():
        ((name, mode),) = parse_task(key[0])
        if is_doubtful:
            faults[key] = f"it may be of another revision of {evaluated.name}"
        elif is_text and (fault := _fault(evaluated, name, mode)):
            faults[key] = fault
    return faults, bool(misscored - faults.keys())


def _fault(evaluated: EvaluatedModel, name: str, mode: str = "") -> str:
    if settings := _model_settings(evaluated, name):
        return f"it took {', '.join(settings)} from the model's generation_config.json"
    if not mode and needs_longer_budget(name, evaluated.tokenizer):
        return "a right answer may not have had enough tokens"
    return ""


def _model_settings(evaluated: EvaluatedModel, name: str) -> list[str]:
    ignored = _WITHOUT_EFFECT | (set() if name == HARNESS else _ONLY_IN_HARNESS)
    return [
        key
        for key, value in evaluated.model.generation_config.to_diff_dict().items()
        if value and key not in ignored and not (key in _NEUTRAL_AT_1 and value == 1)
    ]


def _set_aside(folder: Path) -> None:
    if (folder / ASIDE).exists():
        return
    with atomic_path(folder / ASIDE) as draft:
        draft.mkdir()
        for path in (folder / store.SETTINGS, *folder.glob("*.jsonl")):
            shutil.copy2(path, draft)


def _kept(folder: Path, faults: dict[tuple[str, str], str]) -> Iterator[Row]:
    seen = set()
    for row in store.read_samples(folder):
        if (row["task"], row["decoder"]) not in faults and store.key_of(row) not in seen:
            seen.add(store.key_of(row))
            yield _rescored(row)


def _rescored(row: Row) -> Row:
    is_question = row["task"] == "qa_1"
    return row | {"score": any_substring(row["output"], row["answers"])} if is_question else row
