"""The names of the tasks. It imports nothing heavy, since configs are checked against it."""

import difflib
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import UserError

ESSAY_TASKS = (
    *("niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multivalue", "niah_multiquery"),
)
RULER = (
    *("niah_single_1", "niah_multikey_2", "niah_multikey_3", *ESSAY_TASKS),
    *("vt", "cwe", "fwe", "qa_1", "qa_2"),
)
FACT_TASKS = ("facts", "facts_multikey")
PROMPT_TASKS = (*RULER, "kv", "vt_f1", "needle", "needle_near", "needle_far", *FACT_TASKS)
LOOKUP_TASKS = ("lookup", "lookup_dense")  # whose answers are scored without generating
MODES = ("likelihood", "salience", "inside")  # beside the default, which scores generated text
HARNESS = "lm-eval"
# Each option that names a file: where lm-eval gets it, and the tasks that read it.
FILES = {
    "essays": (
        "hf://datasets/baber/paul_graham_essays@refs/convert/parquet/**/*.parquet",
        set(ESSAY_TASKS),
    ),
    "squad": ("https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v2.0.json", {"qa_1"}),
    "hotpotqa": (
        "https://huggingface.co/datasets/namlh2004/hotpotqa/resolve/"
        "7e54db4656209750ff487f6fdf8e39a66dba136b/hotpot_dev_distractor_v1.json",
        {"qa_2"},
    ),
}
SHORTHANDS = {"salience": ("kv", "salience"), "inside": ("needle", "inside")}


class OwnTask(NamedTuple):
    """A task of the user's own, written `my_file.py:MyTask[:MODE]`."""

    path: Path
    cls: str
    mode: str

    @property
    def name(self) -> str:
        """`FILE:CLASS` without the folder, so that a frozen copy gives the same results."""
        return f"{self.path.name}:{self.cls}"

    def digest(self) -> str:
        """The SHA-256 of its file, which stands for the task's version."""
        return hashlib.sha256(task_source(self.path)).hexdigest()


def own_task(text: str) -> OwnTask | None:
    match = re.fullmatch(r"(.+\.py)(?::([^:]*)(?::(.*))?)?", text)
    if not match:
        return None
    if not (match[2] or "").isidentifier():
        raise ValueError(f"{text!r} names no class; write {match[1]}:MyTask")
    return OwnTask(Path(os.path.expanduser(match[1])), match[2], match[3] or "")


def task_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the task {path}: {error.strerror}; check the path") from None


def parse_task(text: str) -> list[tuple[str, str]]:
    """`NAME[:MODE]` as (name, mode) pairs. For the harness, the mode is its own task's name."""
    if text in SHORTHANDS:
        return [SHORTHANDS[text]]
    name, _, mode = text.partition(":")
    if name == HARNESS and mode:
        return [(name, mode)]
    known = (*PROMPT_TASKS, *LOOKUP_TASKS, "perplexity", "ruler")
    if own := own_task(text):
        name, mode = own.name, own.mode
    elif name not in known:
        nearest = difflib.get_close_matches(name, (*known, *SHORTHANDS), 1, cutoff=0)[0]
        raise ValueError(f"there is no task {name!r}; the nearest is {nearest}")
    modes = ("inside",) if name in ("perplexity", *LOOKUP_TASKS) else MODES
    if mode not in ("", *modes):
        raise ValueError(f"{name} cannot be scored by {mode!r}; it has {', '.join(modes)}")
    return [(each, mode) for each in (RULER if name == "ruler" else (name,))]


def generates_text(name: str, mode: str) -> bool:
    """Whether a task generates text. False for lm-eval's, where only loading one tells."""
    return (name in PROMPT_TASKS or own_task(name) is not None) and not mode


def task_label(name: str, mode: str) -> str:
    short = next((x for x, full in SHORTHANDS.items() if full == (name, mode)), None)
    return short or (f"{name}:{mode}" if mode else name)
