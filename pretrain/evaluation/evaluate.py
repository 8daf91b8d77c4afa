"""Run an evaluation, or a part of one, from wherever it stopped."""

import contextlib
import glob
import hashlib
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_prep.builtin import facts, lookup
from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.preparation.tasks import digest
from data_prep.sources import remote
from data_prep.sources.inputs import find_files
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig, Sampling
from pretrain.config.task_names import (
    FACT_TASKS,
    FILES,
    HARNESS,
    LOOKUP_TASKS,
    generates_text,
    parse_task,
)
from pretrain.data.downloads import evaluation_download, fetch, staged_tasks
from pretrain.decoding import decoder_named
from pretrain.decoding.memory import memory_guard
from pretrain.decoding.plain import check_set_once
from pretrain.errors import StoppedError, UserError
from pretrain.runs.evaluations import COST
from pretrain.runs.lock import locked
from pretrain.runs.rows import Row, replace_rows
from pretrain.signals import stop_requested

from .cells import Benchmark, Cell, CellPlanner
from .evaluated_model import EvaluatedModel, load_evaluated_model
from .progress import begin_batch, progress_bar
from .publishing import publish
from .store import (
    FORMAT_VERSION,
    RESULTS,
    Store,
    basis_key,
    key_of,
    read_settings,
    set_aside_older_format,
    writing,
)
from .summary import summarise
from .tasks.corpus import Source, files_of, held_out
from .tasks.costs import Meter
from .tasks.harness import Harness
from .tasks.harness_data import staged
from .tasks.responses import Responses
from .tasks.user_task import load_task

# Each result names these.
_VARIANTS = (
    *("chat", "gate_floor", "length_scale", "trained_length", "rope_scaling", "rope_factor"),
    *Sampling.model_fields,
)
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
    staging_dir: Path | None = None,
) -> list[Row]:
    """Evaluate a model into `out`, and return all results there. A `part` returns none."""
    tasks = [x for task in settings.tasks for x in parse_task(task)]
    foreign = [mode for name, mode in tasks if name == HARNESS]
    harness = Harness(foreign, include_path) if foreign else None
    # A task file of the user's may take the name of one that was staged.
    fetched = {} if include_path else staged_tasks(settings, staging_dir or Config().staging_dir)
    for text in settings.decoder_grid():
        check_set_once(decoder_named(text), settings.sampling())
    files = {option: _local(option, name) for option, name in settings.files().items()}
    versions = {option: digest(find_files([path])) for option, path in files.items()}
    digests = {name: x.digest() for name, x in settings.own_tasks().items()}
    own_tasks = {name: load_task(x.path, x.cls) for name, x in settings.own_tasks().items()}

    evaluated = load_evaluated_model(model, step, trust_remote_code, settings)
    if not settings.lengths and len(foreign) < len(tasks):
        if not evaluated.train_length:
            raise UserError("give --lengths, as in 1024,4k")
        lengths = [n * evaluated.train_length for n in (1, 2, 4)]
        settings = settings.model_copy(update={"lengths": lengths})
    corpus: Sequence[Source] = evaluated.data
    if "corpus" in files and "perplexity" in dict(tasks):
        corpus = [held_out(files["corpus"])]
    planner = CellPlanner(evaluated.model, evaluated.tokenizer, settings, files, corpus, own_tasks)
    cells = list(planner.plan(harness))
    if planner.impossible and not skip_impossible:
        raise UserError(planner.impossible[0]["missing"])

    identity = {name: getattr(settings, name) for name in _IDENTITY} | {"model": evaluated.version}
    bases = {}
    for name, _ in tasks:
        if name == HARNESS:
            own = (
                digest(find_files([f"{glob.escape(include_path)}/**/*.y*ml"]))
                if include_path
                else None
            )
            has_window = harness and not all(map(harness.is_made_to_length, foreign))
            window = max(settings.lengths, default=None) if has_window else None
            basis = [settings.samples, window, own]
        elif name == "perplexity" and "corpus" in files:
            basis = [digest(files_of(corpus[0])), *planner.targets]
        elif name == "perplexity":
            basis = [*(Dataset(x).fingerprint for x in evaluated.data), *planner.targets]
        elif name in digests:
            basis = [digests[name]]
        else:
            basis = [versions.get(x) for x, (_, users) in FILES.items() if name in users]
            basis += [versions.get("corpus")] if name.startswith("needle") else []
            basis += [facts.VERSION] if name in FACT_TASKS else []
            basis += [lookup.version("evaluation")] if name in LOOKUP_TASKS else []
        bases[basis_key(name)] = hashlib.sha256(ascii(basis).encode()).hexdigest()[:12]
    rewound = f"{evaluated.run_dir} has been rewound to before step {evaluated.step}"
    if evaluated.is_set_aside:
        raise UserError(f"{rewound}; evaluate its rewound-N folder instead")
    set_aside_older_format(out, identity, is_part=part is not None)
    store, meter = Store(out, identity | bases, part), Meter(evaluated.model)
    with locked(out) if part is None else contextlib.nullcontext() as lock:
        if lock:
            store.check_lock = lock.check
        _run([x for x in cells if isinstance(x, Cell)], store, meter)
        _run_benchmarks([x for x in cells if isinstance(x, Benchmark)], store, meter, fetched)
        if part is not None:
            return []
        store.join_parts()
        known = read_settings(out)
        results = [
            _described(row, settings, evaluated)
            | {"basis": known[basis_key(parse_task(row["task"])[0][0])]}
            for row in (*summarise(store.rows()), *planner.impossible)
        ]
        if evaluated.is_set_aside:
            print(f"{rewound}, so the results are not added to it.", file=sys.stderr)
        elif evaluated.run_dir:
            publish(evaluated.run_dir, results)
        with writing(out / RESULTS):
            replace_rows(out / RESULTS, results)
    return results


def _described(row: Row, settings: EvaluationConfig, evaluated: EvaluatedModel) -> Row:
    """The result, with what it is of and the settings that had a part in it."""
    ((name, mode),) = parse_task(row["task"])
    about = {"model": evaluated.name, "step": evaluated.step}
    about |= {"revision": evaluated.snapshot.name} if evaluated.snapshot else {}
    about |= {"train_steps": evaluated.train_steps} if evaluated.train_steps else {}
    about |= {"run": evaluated.run_key} if evaluated.run_key else {}
    about |= {"train_length": evaluated.train_length}
    about |= {x: getattr(settings, x) for x in _VARIANTS}
    if not (generates_text(name, mode) or "generation" in row):
        about |= dict.fromkeys(Sampling.model_fields)
        if name == HARNESS and settings.sampling() and "missing" not in row:
            names = " and ".join(settings.sampling())
            warnings.warn(f"{mode} generates no text, so {names} had no effect on it", stacklevel=1)
    return row | about | {"format_version": FORMAT_VERSION}


def _run(cells: Sequence[Cell], store: Store, meter: Meter) -> None:
    done = set(map(key_of, store.rows())) if cells else set()
    work, total = [], 0
    for number, cell in enumerate(cells):
        share = [n for n in range(cell.samples) if store.is_own(number + n)]
        left = [n for n in share if (*cell[:3], n) not in done]
        work += [
            (cell, left[n : n + cell.batch_size]) for n in range(0, len(left), cell.batch_size)
        ]
        total += len(share)
    with progress_bar(total, sum(len(x) for _, x in work)) as bar:
        for cell, indexes in work:
            begin_batch(bar, cell[:3])
            with _guard(cell, len(indexes)), meter.measuring(cell[:3], len(indexes)) as cost:
                rows = [row | {COST: cost} for row in cell.run(indexes)]
            store.add(_numbered(cell, zip(indexes, rows, strict=True)))
            bar.update(len(indexes))


def _run_benchmarks(
    cells: Sequence[Benchmark], store: Store, meter: Meter, fetched: dict[str, Path]
) -> None:
    # The harness gives all of a task's rows at once. Its metrics come last, and mark it done.
    done = {key_of(row)[:3] for row in store.rows() if "metrics" in row} if cells else set()
    for cell in cells:
        if stop_requested():
            raise StoppedError
        responses = Responses(store, meter, cell[:3])
        folder = fetched.get(cell.task.removeprefix(f"{HARNESS}:"))
        with _guard(cell), staged(folder) if folder else contextlib.nullcontext():
            rows = [] if cell[:3] in done else _numbered(cell, enumerate(cell.run(responses)))
        if not store.part:
            store.add(rows)
            responses.remove()


def _guard(cell: Cell | Benchmark, samples: int = 1) -> contextlib.AbstractContextManager[None]:
    """Explain running out of memory in this cell. All the advice works with the same `--out`."""
    length = f" at {cell.length:,} tokens" if cell.length else ""
    less = f"give --batch-tokens {cell.length}" if samples > 1 else "leave that out"
    advice = (
        f"{less}, or move weights elsewhere with --device-map. The samples so far are kept, and "
        "the next run goes on from them"
    )
    return memory_guard(f"scoring {cell.task}{length} with {cell.decoder}", advice)


def _numbered(cell: Cell | Benchmark, rows: Iterable[tuple[int, Row]]) -> list[Row]:
    head = {"task": cell.task, "length": cell.length, "decoder": cell.decoder}
    return [head | {"index": index} | row for index, row in rows]


def _local(option: str, name: str) -> str:
    if not remote.is_url(name):
        return os.path.expanduser(name)
    download = evaluation_download(option, name, Config().staging_dir)
    try:
        fetch(download)
    except DataError as error:
        raise UserError(f"{error} Or give a local copy with --{option}.") from None
    return str(download.files)
