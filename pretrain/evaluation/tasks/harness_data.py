"""What an lm-eval task downloads, kept in `staging_dir` for nodes with no internet."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from pretrain.config.task_names import ESSAY_TASKS, HARNESS
from pretrain.data.downloads import Download
from pretrain.errors import UserError
from pretrain.patching import replaced

from .harness import Harness, explaining

_ESSAYS, _SPLITTER = "baber/paul_graham_essays", "punkt_tab"
# These fetch SQuAD or HotpotQA at every start, past any cache.
_NEVER_CACHED = ("ruler", "longcxt", "ruler_qa_squad", "ruler_qa_hotpot")


def stage_tasks(names: list[str], root: Path) -> Iterator[Download]:
    """Download each task's data. It is staged once it has loaded again with the Hub turned off."""
    harness = None
    for name in names:
        if not (download := Download(HARNESS, name, root)).is_staged:
            if name in _NEVER_CACHED:
                raise UserError(
                    f"lm-eval's {name} downloads its questions at every start, so it cannot be "
                    "staged; use our own, as in evaluation.tasks=ruler"
                )
            harness = harness or Harness(names, None)
            download.files.mkdir(parents=True, exist_ok=True)
            if harness.is_made_to_length(name):  # it is one of RULER's
                _stage_splitter(download.files / "nltk")
            with _caching_in(download.files):
                _load(harness, name)
            with staged(download.files):
                download.pin(_load(harness, name))
        yield download


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[None]:
    """Make tasks load from `folder`, and not look for newer data."""
    import datasets
    from huggingface_hub import constants

    with (
        _caching_in(folder),
        replaced(datasets.config, "HF_HUB_OFFLINE", True),
        replaced(constants, "HF_HUB_OFFLINE", True),
    ):
        yield


@contextlib.contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    import datasets
    import nltk

    with (
        replaced(datasets.config, "HF_DATASETS_CACHE", folder / "datasets"),
        replaced(nltk.data, "path", [str(folder / "nltk"), *nltk.data.path]),
    ):
        yield


def _load(harness: Harness, name: str) -> str:
    """Load the task's data, and describe it in a few words."""
    import datasets

    with explaining(name, OSError, ImportError, LookupError, ValueError):
        if not harness.is_made_to_length(name):
            tasks = harness.tasks(name).values()
            if any("://" in str((x.config.dataset_kwargs or {}).get("data_files")) for x in tasks):
                raise UserError(
                    f"lm-eval's {name} looks up its files by URL at every start, so it cannot be "
                    "staged; evaluate it where there is internet"
                )
            return f"{sum(len(task.eval_docs) for task in tasks):,} documents"
        # Loading one of RULER's would take a tokenizer, and make all its prompts.
        if name in ESSAY_TASKS:
            return f"{len(datasets.load_dataset(_ESSAYS, split='train')):,} essays, {_SPLITTER}"
        return _SPLITTER


def _stage_splitter(folder: Path) -> None:
    """Stage NLTK's sentence splitter, even if the user's home has it: a container may not."""
    import nltk

    for home in map(Path, nltk.data.path):
        if (found := home / "tokenizers" / _SPLITTER).is_dir():
            shutil.copytree(found, folder / "tokenizers" / _SPLITTER, dirs_exist_ok=True)
            return
    if not nltk.download(_SPLITTER, str(folder), quiet=True):
        raise UserError(f"NLTK cannot download {_SPLITTER}; fetch where there is internet")
