"""The jobs that take a config from raw text to its results, checked, and which are done."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from data_prep.errors import DataError
from data_prep.prepare import Preparation
from data_prep.shards.manifest import MANIFEST
from data_prep.sources.inputs import find_files
from data_prep.sources.remote import is_url, shown
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.config import Config
from pretrain.config.data import SourceConfig
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.data.downloads import staged_tasks
from pretrain.data.staging import downloads, resolve
from pretrain.errors import UserError
from pretrain.evaluation.live.checks import check_suits_model
from pretrain.evaluation.store import RESULTS
from pretrain.jobs import Evaluate, ExportStep, Job, Prepare, Report, Train
from pretrain.runs.backlog import due_steps
from pretrain.runs.evaluations import EVALUATIONS, may_be_wrong
from pretrain.runs.folder import check_run_folder
from pretrain.runs.rewinding import rewind_target
from pretrain.runs.rows import read_rows

from .parent import tokenizer_name
from .training_check import check_training

# By its job, as JSON: the work that makes a data set, or None if it has been made.
Scans = dict[str, Preparation | None]


class Machines(NamedTuple):
    """What the stages need to know of where they will run."""

    have_gpus: bool = False
    are_offline: bool = False
    most_parts: int = 1  # the jobs that may share one stage


class Stage(NamedTuple):
    """One link of the chain: a job, what it waits for, and what it needs."""

    label: str
    job: Job
    output: Path  # what exists once it is done
    done: bool
    owner: Path  # the run, or a data set, which several runs may wait for
    after: tuple[str, ...] = ()
    needs: Literal["cpus", "ranks", "a device"] = "cpus"
    parts: int = 1  # above 1, so many jobs each take a `--part`
    progress: Path | None = None  # a pattern for the files that grow as it works
    recipe: str = ""  # of a data set: a digest of what it is made from

    def paths(self) -> list[Path]:
        """The absolute paths in its job, for a container to mount."""
        return list(filter(Path.is_absolute, map(Path, self.job.paths())))


def plan_stages(
    config: Config,
    machines: Machines,
    steering: Steering = NO_STEERING,
    others: Sequence[Config] = (),
    scans: Scans | None = None,
) -> list[Stage]:
    """List a run's stages in order, and refuse whatever would stop one. It writes nothing.

    `others` are configs of the same run, which differ only in their evaluation.
    A sweep's runs share `scans`, so that a corpus is listed once.
    """
    cells = [config, *others]
    preparations = _preparations(cells, machines, {} if scans is None else scans)
    check_training(config, preparations, machines.have_gpus, steering)
    stages = _data_stages(config, preparations, machines)

    run, target = config.run_dir, rewind_target(config, steering.rewind)
    newest = target or latest_checkpoint(run)
    step = max(config.train.last_step, newest.step if newest else 0)
    last, reached = checkpoint_path(run, step), bool(newest and newest.step == step)
    trained = reached and not target  # a rewind is the training job's work, even with no step left
    after, progress = tuple(stage.label for stage in stages), run / "checkpoints" / "step-*"
    train = Train(config=config, steering=steering)
    stages.append(Stage("train", train, last, trained, run, after, "ranks", 1, progress))
    export = ExportStep(run_dir=run, step=step)
    exported = reached and export.out.exists()
    stages.append(Stage("export", export, export.out, exported, run, ("train",)))
    evaluated = [cell for cell in cells if cell.evaluation.tasks]
    return stages + (_evaluate(evaluated, machines, step, trained) if evaluated else [])


def plan_data(config: Config, machines: Machines) -> list[Stage]:
    """The first of `plan_stages`, which prepare the data. Nothing later has to be able to run."""
    if not any(source.inputs for source in config.data.named_sources().values()):
        raise UserError("there is nothing to prepare; set data.inputs, or a source's `inputs`")
    config = config.model_copy(update={"evaluation": EvaluationConfig(tasks=[])})
    return _data_stages(config, _preparations([config], machines, {}), machines)


def check_evaluation_inputs(settings: EvaluationConfig) -> None:
    for text in settings.decoder_grid():
        from pretrain.decoding import decoder_named  # imports transformers

        decoder_named(text)
    for name in settings.files().values():
        _check_no_secret(name)
        find_files([name])
    for task in settings.own_tasks().values():
        from pretrain.evaluation.tasks.user_task import load_task  # imports transformers

        load_task(task.path, task.cls)


def scoring_stages(
    work: Evaluate,
    owner: Path,
    machines: Machines,
    done: bool = False,
    after: tuple[str, ...] = (),
    suffix: str = "",
) -> list[Stage]:
    """An evaluation as one stage, or as an array that scores and a stage that joins its parts."""
    results, progress = work.out / RESULTS, work.out / "*.jsonl"
    last = Stage(f"evaluate{suffix}", work, results, done, owner, after, "a device", 1, progress)
    if (parts := min(work.settings.jobs, machines.most_parts)) > 1:
        first = last._replace(label=f"score{suffix}", parts=parts)
        return [first, last._replace(after=(first.label,))]
    return [last]


def _evaluate(cells: list[Config], machines: Machines, step: int, trained: bool) -> list[Stage]:
    run, stages, lasts = cells[0].run_dir, list[Stage](), dict[Path, Stage]()
    works = [Evaluate.of_run(config, step) for config in cells]
    superseded = _superseded(run, [work.out / RESULTS for work in works])
    for config, work in zip(cells, works, strict=True):
        check_suits_model(config)
        check_evaluation_inputs(work.settings)
        staged = staged_tasks(work.settings, config.staging_dir)
        unstaged = [x for x in work.settings.harness_tasks() if x not in staged]
        if machines.are_offline and unstaged:  # the Hugging Face cache may have them
            print(
                f"warning: the site is offline, and lm-eval's {', '.join(unstaged)} is not in "
                f"{config.staging_dir}; run `pretrain fetch` with this config first",
                file=sys.stderr,
            )
        if (results := work.out / RESULTS) in lasts:
            continue
        done = trained and results.exists() and not (config.evaluation.every and due_steps(run))
        done = done and results not in superseded and not any(map(may_be_wrong, read_rows(results)))
        suffix = f"_{len(lasts) + 1}" if lasts else ""
        stages += scoring_stages(work, run, machines, done, ("export",), suffix)
        lasts[results] = stages[-1]
    report = run / "report.html"
    done = report.exists() and all(
        x.done and report.stat().st_mtime >= x.output.stat().st_mtime for x in lasts.values()
    )
    job, after = Report(runs=[run], out=report), tuple(x.label for x in lasts.values())
    return [*stages, Stage("report", job, report, done, run, after)]


def _superseded(run: Path, files: list[Path]) -> set[Path]:
    """Results that the report would not show, since the run has later ones on another text."""

    def bases(path: Path) -> list[tuple[Any, ...]]:
        return [(row.get("step"), row.get("task"), row.get("basis")) for row in read_rows(path)]

    shown = {(step, task): basis for step, task, basis in bases(run / EVALUATIONS)}
    ours = {path: bases(path) for path in files}
    wanted = set().union(*ours.values())
    return {
        path
        for path, rows in ours.items()
        if any((step, task, shown.get((step, task), own)) not in wanted for step, task, own in rows)
    }


def _check_no_secret(name: str) -> None:
    if is_url(name) and shown(name) != name:
        raise UserError(
            f"the URL of {shown(name)} has a password or a query, which a job's files would "
            "show; run `pretrain fetch` with this config first"
        )


def check_shared_data(plans: Iterable[list[Stage]]) -> None:
    recipes: dict[Path, str] = {}
    for stage in (stage for stages in plans for stage in stages if stage.recipe):
        if recipes.setdefault(stage.owner.resolve(), stage.recipe) != stage.recipe:
            raise UserError(
                f"{stage.owner} would be prepared in two ways; give each of them its own path"
            )


def _preparations(cells: list[Config], machines: Machines, scans: Scans) -> dict[str, Preparation]:
    """The work on each source that a run lacks, once its downloads and its folder are checked."""
    config = cells[0]
    needed = (
        dict.fromkeys(x for cell in cells for x in downloads(cell)) if machines.are_offline else {}
    )
    if missing := [x.shown for x in needed if not x.is_staged]:
        raise UserError(
            f"the site is offline, and {', '.join(missing)} is not in {config.staging_dir}; "
            "run `pretrain fetch` with this config first"
        )
    check_run_folder(config.run_dir)
    return {
        name: preparation
        for name, source in config.data.named_sources().items()
        if (preparation := _preparation(config, source, scans))
    }


def _preparation(config: Config, source: SourceConfig, scans: Scans) -> Preparation | None:
    """The work that makes a source's data set. None if it has no inputs, or was made from them."""
    if not source.inputs:
        return None
    try:
        job = _prepare_job(config, source)
        if (key := job.model_dump_json()) not in scans:
            preparation = job.preparation()
            scans[key] = None if preparation.is_prepared() else preparation
        return scans[key]
    except DataError as error:
        if not source.is_prepared:
            raise
        raise type(error)(f"{error} To use {source.path} as it is, remove its `inputs`.") from None


def _prepare_job(config: Config, source: SourceConfig) -> Prepare:
    shared = config.data.model_dump(include={"skip_bad", "deduplicate", "validation_share"})
    return Prepare(
        inputs=[resolve(config, "corpus", name) for name in source.inputs],
        out=source.path,
        tokenizer=tokenizer_name(config),
        options=shared | {"text_key": source.text_key},
    )


def _data_stages(
    config: Config, preparations: dict[str, Preparation], machines: Machines
) -> list[Stage]:
    stages: list[Stage] = []
    for name, preparation in preparations.items():
        source, suffix = config.data.named_sources()[name], f"-{name}" * bool(config.data.sources)
        work = _prepare_job(config, source)
        for text in work.inputs:
            _check_no_secret(text)
        last = Stage(f"prepare{suffix}", work, source.path / MANIFEST, False, source.path)
        last = last._replace(progress=preparation.work / "task-*|*.tar", recipe=preparation.recipe)
        if (parts := min(len(preparation.tasks), machines.most_parts)) > 1:
            stages.append(last._replace(label=f"tokenize{suffix}", parts=parts))
            last = last._replace(after=(stages[-1].label,))
        stages.append(last)
    return stages
