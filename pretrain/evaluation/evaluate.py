"""Run an evaluation, or a part of one, from wherever it stopped."""

import contextlib
import glob
import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from data_prep import facts, remote
from data_prep.errors import DataError
from data_prep.inputs import find_files
from data_prep.tasks import digest
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.task_names import FILES, HARNESS, parse_task
from pretrain.data.downloads import Download, fetch
from pretrain.decoding import decoder_named
from pretrain.errors import StoppedError, UserError
from pretrain.parallel.signals import stop_requested
from pretrain.runs.lock import Lock, locked
from pretrain.runs.rows import Row, replace_rows

from .cells import Cell, CellPlanner
from .evaluated_model import load_evaluated_model
from .harness import task_manager
from .publishing import publish
from .store import RESULTS, Store, key_of, read_settings
from .summary import summarise

_VARIANTS = ("chat", "gate_floor", "length_scale", "trained_length")  # each result names these
_IDENTITY = ("seed", "dtype", *_VARIANTS)


def evaluate(
    model: str,
    out: Path,
    settings: EvaluationConfig,
    *,
    step: int | None = None,
    part: tuple[int, int] | None = None,
    trust_remote_code: bool = False,
    include_path: str | None = None,
    skip_impossible: bool = False,
) -> list[Row]:
    """Return the results of all samples in `out`. A `part` does its share, and returns none."""
    tasks = [x for task in settings.tasks for x in parse_task(task)]
    foreign = [mode for name, mode in tasks if name == HARNESS]
    harness = task_manager(foreign, include_path) if foreign else None
    for text in settings.decoder_grid():
        decoder_named(text)
    files = {option: _local(option, name) for option, name in settings.files().items()}
    versions = {option: digest(find_files([path])) for option, path in files.items()}

    evaluated = load_evaluated_model(model, step, trust_remote_code, settings)
    if not settings.lengths and len(foreign) < len(tasks):
        if not evaluated.train_length:
            raise UserError("give --lengths, as in 1024,4k")
        lengths = [n * evaluated.train_length for n in (1, 2, 4)]
        settings = settings.model_copy(update={"lengths": lengths})
    corpus = [files["corpus"]] if "corpus" in files else list(evaluated.data)
    planner = CellPlanner(evaluated.model, evaluated.tokenizer, settings, files, corpus)
    cells = list(planner.plan(harness))
    if planner.impossible and not skip_impossible:
        raise UserError(planner.impossible[0]["missing"])

    identity = {name: getattr(settings, name) for name in _IDENTITY} | {"model": evaluated.version}
    for name, _ in tasks:
        if name == HARNESS:
            own = (
                digest(find_files([f"{glob.escape(include_path)}/**/*.y*ml"]))
                if include_path
                else None
            )
            basis = [settings.samples, max(settings.lengths, default=None), own]
        else:
            basis = [versions.get(x) for x, (_, users) in FILES.items() if name in users]
            basis += [versions.get("corpus")] if name.startswith(("needle", "perplexity")) else []
            basis += {"perplexity": planner.targets, "facts": [facts.VERSION]}.get(name, [])
        identity[_basis_key(name)] = hashlib.sha256(ascii(basis).encode()).hexdigest()[:12]
    rewound = f"{evaluated.run_dir} has been rewound to before step {evaluated.step}"
    if evaluated.is_set_aside:
        raise UserError(f"{rewound}; evaluate its rewound-N folder instead")
    store = Store(out, identity)
    with locked(out) if part is None else contextlib.nullcontext() as lock:
        _run(cells, store, part, lock)
        if part is not None:
            return []
        store.join_parts()
        about = {
            "model": evaluated.name,
            "step": evaluated.step,
            "train_length": evaluated.train_length,
        }
        about |= {name: getattr(settings, name) for name in _VARIANTS}
        known = read_settings(out)
        results = [
            row | about | {"basis": known[_basis_key(parse_task(row["task"])[0][0])]}
            for row in (*summarise(store.rows()), *planner.impossible)
        ]
        if evaluated.is_set_aside:
            print(f"{rewound}, so the results are not added to it.", file=sys.stderr)
        elif evaluated.run_dir:
            publish(evaluated.run_dir, results)
        replace_rows(out / RESULTS, results)
    return results


def _basis_key(name: str) -> str:
    """The key of a task's basis: a digest of its inputs, equal for comparable results."""
    kinds = {"perplexity": "corpus or range of lengths", HARNESS: "task file, --samples or window"}
    return f"{kinds.get(name, 'source of text')} for {name}"


def _run(
    cells: Sequence[Cell], store: Store, part: tuple[int, int] | None, lock: Lock | None
) -> None:
    # The harness gives all of a task's rows at once. Its metrics come last, and mark it done.
    done = {
        (*key_of(row)[:3], 0 if "metrics" in row else row["index"])
        for row in store.rows()
        if row["length"] or "metrics" in row
    }
    own, parts = part or (0, 1)
    work, total = [], 0
    for number, cell in enumerate(cells):
        share = [n for n in range(cell.samples) if (number + n) % parts == own]
        left = [n for n in share if (*cell[:3], n) not in done]
        work += [
            (cell, left[n : n + cell.batch_size]) for n in range(0, len(left), cell.batch_size)
        ]
        total += len(share)

    first, interval = total - sum(len(x) for _, x in work), 0.2 if sys.stderr.isatty() else 15
    with tqdm(
        total=total, initial=first, unit="sample", mininterval=interval, maxinterval=60
    ) as bar:
        for cell, indexes in work:
            if stop_requested():
                raise StoppedError
            bar.set_description(f"{cell.task} {cell.length or ''} {cell.decoder}", refresh=False)
            head = {"task": cell.task, "length": cell.length, "decoder": cell.decoder}
            rows = list(cell.run(indexes))
            numbers = indexes if cell.length else range(len(rows))
            numbered = (head | {"index": n} | row for n, row in zip(numbers, rows, strict=True))
            if lock:  # a rewind may have moved the folder, and a new one may have its name
                lock.check()
            store.add(numbered, f"{own}-of-{parts}" if part else "")
            bar.update(len(indexes))


def _local(option: str, name: str) -> str:
    if not remote.is_url(name):
        return os.path.expanduser(name)
    download = Download("corpus", name, Config().staging_dir)
    try:
        fetch(download)
    except DataError as error:
        raise UserError(f"{error} Or give a local copy with --{option}.") from None
    return str(download.files)
