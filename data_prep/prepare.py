"""Corpus → shards. Tasks tokenize the inputs, anywhere and in any order; a last step joins them."""

import contextlib
import dataclasses
import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from data_prep.atomic import rename_into_place
from data_prep.dataset import Dataset
from data_prep.errors import DataError, explaining_full_disk
from data_prep.pool import run_jobs, usable_cores
from data_prep.preparation.assembly import assemble
from data_prep.preparation.selection import Selection
from data_prep.preparation.task_file import TASK_FILE_VERSION, TaskFile, run_task
from data_prep.preparation.tasks import TokenizeTask, digest, plan_tasks
from data_prep.shards.manifest import MANIFEST, TOKENIZER_FOLDER, Manifest
from data_prep.sources.inputs import find_files
from data_prep.tokenization.chat_template import ChatTemplate
from data_prep.tokenization.loading import load_tokenizer

_MULTI_STREAM = (".bz2", ".xz", ".tbz2", ".txz")
_GONE = (errno.ENOENT, errno.ESTALE)
_OVERTAKEN = (*_GONE, errno.ENOTEMPTY, errno.EEXIST)


def prepare(
    inputs: Sequence[str | Path], out: str | Path, *, workers: int | None = None, **options: Any
) -> Dataset:
    """Tokenize the inputs into a data set, which appears at `out` whole or not at all.

    The options are those of `pretrain prepare`. `workers` has no effect on the bytes written.
    """
    return Preparation(inputs, out, **options).finish(workers)


class Preparation:
    """One resumable run of `prepare`.

    A task file is named by a hash of its inputs and settings, so a stale one is never reused.
    """

    def __init__(
        self,
        inputs: Sequence[str | Path],
        out: str | Path,
        *,
        tokenizer: str = "bytes",
        text_key: str = "text",
        skip_bad: bool = False,
        **selection: Any,
    ) -> None:
        self.selection, self.text_key, self.skip_bad = Selection(**selection), text_key, skip_bad
        self.out = Path(os.path.expanduser(out))
        self._target = self.out.resolve()
        self.work = self._target.parent / f".{self._target.name}.partial"
        self._check_out()
        inputs = [inputs] if isinstance(inputs, str | Path) else inputs
        self.files = find_files(inputs, without=[self._target, self.work], for_training=True)
        self.tokenizer = load_tokenizer(str(tokenizer))
        self.made_from = {
            "inputs": digest(self.files),
            "tokenizer": _hash(self.tokenizer.files()),
            "text_key": text_key,
            **dataclasses.asdict(self.selection),
        }

    @property
    def recipe(self) -> str:
        return _hash(self.made_from)

    @cached_property
    def tasks(self) -> list[TokenizeTask]:
        return plan_tasks(self.files, self.text_key)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def is_prepared(self) -> bool:
        """Whether `out` holds this data set. Raises `DataError` if it holds another."""
        if not (self.out / MANIFEST).exists():
            return False
        self._check_same(f"{self.out} already holds a data set")
        return True

    def do_tasks(self, workers: int | None = None, part: int = 0, parts: int = 1) -> None:
        """Run the tasks of `tasks[part::parts]` that are not finished yet."""
        if self.is_prepared():
            return
        workers, own = _workers(workers), self.tasks[part::parts]
        with self._writing():
            left = [(task, path) for task in own if not self._is_done(path := self._result(task))]
            total, remaining = sum(task.size for task in own), sum(task.size for task, _ in left)
            if done := len(own) - len(left):
                print(f"{done:,} of {len(own):,} tasks are done already.", file=sys.stderr)
            settings = (self.tokenizer, self.text_key, self.skip_bad)
            jobs = []
            for task, path in left:
                threads = max(1, round(workers * task.size / (remaining or 1)))
                jobs.append(partial(run_task, task, path, *settings, threads))
            run_jobs(jobs, workers, "tokenize", total, total - remaining)

    def finish(self, workers: int | None = None) -> Dataset:
        """Do whatever tasks are left, and write the data set."""
        self.do_tasks(workers)
        if self.is_prepared():
            return Dataset(self.out)
        with self._writing():
            results = [TaskFile(self._result(task)) for task in self.tasks]
            examples = {k: v for result in reversed(results) for k, v in result.examples.items()}
            for reason, example in examples.items():
                print(f"The first record skipped as {reason}: {example}", file=sys.stderr)
            made_from, template = dict(self.made_from), ""
            if any(result.chat_template for result in results):
                made_from["chat_template"], template = self._template.digest, self._template.source
            folder = self.work / f"data-{_hash((TASK_FILE_VERSION, made_from))}"
            folder.mkdir(exist_ok=True)
            settings = (self.tokenizer, self.selection, made_from, template)
            manifest = assemble(results, folder, *settings, _workers(workers))
            if not manifest.splits["train"].documents:
                shutil.rmtree(self.work)
                raise self._no_text(manifest)
            manifest.save(folder)
            self._check_out()
            rename_into_place(folder, self._target)  # fails if another job has filled it since
        shutil.rmtree(self.work, ignore_errors=True)
        return Dataset(self.out)

    def _result(self, task: TokenizeTask) -> Path:
        files = digest(part.file for part in task.parts)
        ends = [part[1:] for part in (task.parts[0], task.parts[-1])]
        settings = (TASK_FILE_VERSION, self.made_from["tokenizer"], self.text_key)
        return self.work / f"task-{_hash((files, ends, len(task.parts), settings))}"

    def _is_done(self, path: Path) -> bool:
        if not path.exists():
            return False
        result = TaskFile(path)
        is_stale = result.chat_template and result.chat_template != self._template.digest
        return not is_stale and (self.skip_bad or not result.examples)

    def _no_text(self, manifest: Manifest) -> DataError:
        where = self.files[0].name if len(self.files) == 1 else f"the {len(self.files):,} inputs"
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.skipped.items())
        return DataError(
            f"found no text in {where}{f' (skipped: {reasons})' if reasons else ''}. "
            "Check the inputs, --text-key and any filters."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Make `work`, and explain a failed write in the block.

        Jobs with one `out` share `work`, and the first to end removes it from under the rest.
        """
        with explaining_full_disk(f"write {self.out}"):
            try:
                self.work.mkdir(parents=True, exist_ok=True)
                yield
            except OSError as error:
                if (self.out / MANIFEST).exists() and error.errno in _OVERTAKEN:
                    shutil.rmtree(self.work, ignore_errors=True)
                    self._check_same(f"another job has just filled {self.out} with a data set")
                    print(f"Another job has just prepared {self.out} alike.", file=sys.stderr)
                elif error.errno in _GONE and str(error.filename).startswith(str(self.work)):
                    raise DataError(
                        f"{self.work} was removed while this job used it, perhaps by another "
                        f"`prepare` into {self.out}. Run this one again."
                    ) from None
                else:
                    raise

    def _check_same(self, situation: str) -> None:
        manifest = Manifest.load(self.out)
        before, now = manifest.made_from, dict(self.made_from)
        if before.get("tokenizer") != now["tokenizer"] and self.tokenizer.gives_the_ids_of(
            load_tokenizer(str(self.out.absolute() / TOKENIZER_FOLDER))
        ):
            del now["tokenizer"]
        if "chat_template" in before:
            now["chat_template"] = self._template.digest
        if changed := [key for key, value in now.items() if before.get(key) != value]:
            raise DataError(
                f"{situation}, which differs in its {', '.join(changed)}. "
                "Choose another folder, or delete that one."
            )
        # The code that wrote no checksums could also stop after the first stream of these files.
        doubtful = [x.name for x in self.files if x.name.lower().endswith(_MULTI_STREAM)]
        if doubtful and not manifest.checksums:
            raise DataError(
                f"{situation} of an older format, which may lack the later streams of "
                f"{doubtful[0]}. Choose another folder, or delete that one."
            )

    def _check_out(self) -> None:
        out = self.out
        if (out / MANIFEST).exists():
            return
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise DataError(f"{out} exists and is not an empty folder. Choose another --out.")
        if out.is_mount() or self._target == Path.cwd():
            raise DataError(
                f"{out} is a mount point or the current folder, which cannot be replaced. "
                f"Name a new folder inside it, such as --out {out / 'data'}."
            )


def _workers(workers: int | None) -> int:
    if workers is not None and workers < 1:
        raise DataError(f"--workers is {workers}; it must be 1 or more.")
    return workers or usable_cores()


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
