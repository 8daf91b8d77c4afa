"""Queue a run's unfinished stages as a chain of Slurm jobs."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pretrain.config import Config
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.errors import UserError
from pretrain.jobs import STEP_JOBS, EvaluateSettings, ExportSettings, StepJobs
from pretrain.pipeline.parent import parent_job, pin_parent, pin_step, planned_run
from pretrain.pipeline.stages import Stage, evaluation_of, plan_stages, stage_files
from pretrain.runs.backlog import ARCHIVE_VARIABLE
from pretrain.runs.lock import lock_holder, locked
from pretrain.runs.pins import pin
from pretrain.tracking.address import URI_VARIABLE
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from slurm_helpers.job import Job
from slurm_helpers.journal import read_journals
from slurm_helpers.script import render

from .freezing import freeze_config, freeze_tasks, sqlite_stores, write_archive
from .record import FOLDER, Entry, Submission, owner_key
from .resources import slurm_job
from .site import SiteProfile


class Outcome(NamedTuple):
    label: str
    action: str  # done, queued, or already queued
    job_id: int | None = None
    log: str = ""
    behind: int | None = None  # the job of `init_from` that it waits for


class Chain:
    """Making one checks everything that needs no Slurm, and freezes the code and the config."""

    def __init__(
        self,
        config: Config,
        site: SiteProfile,
        steering: Steering = NO_STEERING,
        others: Sequence[Config] = (),
    ) -> None:
        """`others` are configs of the same run, which differ only in their evaluation."""
        config = pin_step(config)
        self.config, self.stages = config, plan_stages(config, site, steering, others)
        self.frozen, self.folder = freeze_config(config), config.run_dir / FOLDER
        digests = [self.frozen.digest, *(freeze_config(x).digest for x in others)]
        self._digest = " ".join([*digests, *steering.flags()])
        self._parent_job: int | None = None
        self._cluster, self._rewind = site.cluster, steering.rewind
        if config.tracking.uri:  # it comes before any that the site sets
            site = site.model_copy(update={"environment": site.environment | self.frozen.secrets})
        uris = (config.tracking.uri, site.environment.get(URI_VARIABLE))
        self._stores = sqlite_stores(config.run_dir, *uris) if site.container.image else []
        for stage in self.stages:  # refuse bad settings before any file is written
            render(self._job(stage, site, self.folder / "archive"))
        self.folder.mkdir(parents=True, exist_ok=True)
        files = self.frozen.files | stage_files(self.stages) | self._step_jobs(site)
        archive = write_archive(self.folder, files)
        self.jobs = {x.label: self._job(x, site, archive) for x in self.stages if not x.done}

    def write_scripts(self) -> list[Path]:
        return write_scripts(self.folder, self.jobs)

    def check(self, before: Sequence["Chain"] = ()) -> None:
        """The chains `before` will be in the queue by the time that this one is submitted."""
        if self.config.init_from not in [chain.config.run_dir for chain in before]:
            parent_job(self.config, self._cluster)
        check_jobs(self.jobs)

    def submit(self) -> list[Outcome]:
        with locked(self.folder):
            before = Submission.load(self.config.run_dir)
            keys = tuple(owner_key(x.owner) for x in self.stages)
            queued = commands.settled_queue(keys, self._cluster)
            check_other_cluster(self.config.run_dir, self._cluster, queued)
            live = {job.name: job.id for job in queued}
            self._check_live(before, live)
            self._drop_finished_arrays(before, queued)
            self.write_scripts()
            record = Submission(
                frozen=self._digest, cluster=self._cluster, last_step=self.config.train.last_step
            )
            outcomes: dict[str, Outcome] = {}
            try:
                record.pins = self._pin_steps()  # first, so that what is found next stays
                self._parent_job = parent_job(self.config, self._cluster)
                planned = planned_run(self.config)
                record.behind = self.config.init_from if self._parent_job else before.behind
                for stage in self.stages:
                    outcomes[stage.label] = self._submit(stage, live, outcomes, before, record)
            except BaseException:
                new = [x.job_id for x in outcomes.values() if x.action == "queued" and x.job_id]
                commands.cancel(new, self._cluster)
                record.release_pins(keep=before.pins)
                raise
            before.release_pins(keep=record.pins)
            record.save(self.config.run_dir)
            planned.save()
        return list(outcomes.values())

    def _pin_steps(self) -> list[Path]:
        pins, run_dir = pin_parent(self.config), self.config.run_dir
        if self._rewind is not None and "train" in self.jobs:
            pins += pin(run_dir, self._rewind, run_dir)
        for work in (stage.work for stage in self.stages if not stage.done):
            if isinstance(work, ExportSettings | EvaluateSettings):
                pins += pin(run_dir, work.step, work.out)
        return pins

    def _submit(
        self,
        stage: Stage,
        live: dict[str, int],
        earlier: dict[str, Outcome],
        before: Submission,
        record: Submission,
    ) -> Outcome:
        known = next((x for x in before.stages if x.label == stage.label), None)
        job = self.jobs.get(stage.label)
        entry = Entry(label=stage.label, name=job.name if job else "", output=stage.output)
        if job is None:
            record.stages.append(known if known and known.output == stage.output else entry)
            return Outcome(stage.label, "done")
        waits_for = [earlier[label] for label in stage.after if earlier[label].job_id]
        job_id, action = live.get(job.name), "already queued"
        if job_id and any(x.action == "queued" for x in waits_for):
            commands.cancel([job_id], self._cluster)  # the job that it waits for has failed
            job_id = None
        behind = self._parent_job if stage.label == "train" else None
        if job_id is None:
            after = list(filter(None, [behind, *(x.job_id for x in waits_for)]))
            secrets = self.frozen.secrets | job.carried
            job_id, action = commands.submit(render(job), after, secrets), "queued"
        ours = action == "queued" or stage.owner == self.config.run_dir or (known and known.files)
        entry.job_id, entry.files = job_id, job.files if ours else None
        record.stages.append(entry)
        log = job.log(job_id) if ours else "another run's job"
        return Outcome(stage.label, action, job_id, log, behind)

    def _drop_finished_arrays(self, before: Submission, queued: list[commands.Queued]) -> None:
        """An array leaves no output of its own. It is done if the job after it is free to run."""
        names = {job.name for job in queued}
        free = {job.name for job in queued if job.reason != "DependencyNeverSatisfied"}
        for array, after in itertools.pairwise(self.stages):
            if array.parts == 1 or array.done or self.jobs[array.label].name in names:
                continue
            known = [x for x in before.stages if x.label == array.label]
            journals = [
                j for x in known if x.files and x.job_id for j in read_journals(x.files, x.job_id)
            ]
            if self.jobs[after.label].name in free and all(
                x.event == "completed" for x in journals
            ):
                del self.jobs[array.label]

    def _check_live(self, before: Submission, live: dict[str, int]) -> None:
        run_dir, train = self.config.run_dir, self.jobs.get("train")
        own = [job_id for name, job_id in live.items() if name.endswith(owner_key(run_dir))]
        if own and before.frozen not in ("", self._digest):
            raise UserError(
                f"job {min(own)} is queued for {run_dir} with other settings; wait for it, or "
                "end it with `pretrain cancel`"
            )
        for stage in (stage for stage in self.stages if stage.recipe):
            key = owner_key(stage.owner)
            ours = f"{stage.recipe[:8]}-{key}"
            if other := [n for x, n in live.items() if x.endswith(key) and not x.endswith(ours)]:
                raise UserError(
                    f"job {other[0]} is preparing {stage.owner} from other inputs or options; "
                    "choose another path, or end that job"
                )
        if train and train.name not in live and (job := lock_holder(run_dir)):
            raise UserError(f"{run_dir} is in use by {job}; wait for it, or end it")

    def _job(self, stage: Stage, site: SiteProfile, archive: Path) -> Job:
        follows = stage.label == "train" and self.config.evaluation.every
        paths = [x for other in self.stages for x in other.paths()] if follows else stage.paths()
        job = slurm_job(stage, site, self.config.parallel.ranks, archive, self._folders(paths))
        variables = {ARCHIVE_VARIABLE: str(archive)} if follows else {}
        return dataclasses.replace(job, environment={**job.environment, **variables})

    def _folders(self, paths: list[Path]) -> list[Path]:
        folders = [*paths, self.config.run_dir, *filter(None, [self.config.init_from])]
        folders += [x.parent for x in self._stores]  # SQLite keeps a journal beside its file
        return folders + [x.path.parent for x in self.config.data.named_sources().values()]

    def _step_jobs(self, site: SiteProfile) -> dict[str, bytes]:
        if not self.config.evaluation.every:
            return {}
        paths = next(stage.paths() for stage in self.stages if stage.label == "evaluate")
        work, folders = evaluation_of(self.config, 0), self._folders(paths)
        work.evaluation = freeze_tasks(work.evaluation)[0]
        site, secrets = site.split_secrets()
        site.cluster = None  # the training job is on it
        plan = StepJobs(
            work=work, site=site, secrets=list(secrets), folders=folders, submitted_in=Path.cwd()
        )
        return {STEP_JOBS: plan.model_dump_json(indent=1).encode()}


def write_scripts(folder: Path, jobs: dict[str, Job]) -> list[Path]:
    paths = [folder / f"{label}.sbatch" for label in jobs]
    for path, job in zip(paths, jobs.values(), strict=True):
        path.write_text(render(job), encoding="utf-8")
    return paths


def check_jobs(jobs: dict[str, Job]) -> None:
    """Ask Slurm whether it would take every job."""
    for label, job in jobs.items():
        try:
            if not commands.check(render(job), job.cluster):
                print(
                    f"warning: {label}: no nodes can take this job now. If they are only drained "
                    "or reserved, it will wait for them.",
                    file=sys.stderr,
                )
        except SlurmError as error:
            raise UserError(f"{label}: {error}. Nothing was queued; mend the site") from None


def check_other_cluster(folder: Path, cluster: str | None, here: list[commands.Queued]) -> None:
    """Refuse to forget jobs on the last submission's cluster. `here` is the queue of `cluster`."""
    before = Submission.load(folder)
    if before.cluster == cluster or not before.stages:
        return
    known = {(job.id, job.name) for job in here}  # None and a name may mean one cluster
    for job in commands.settled_queue((owner_key(folder),), before.cluster):
        if (job.id, job.name) not in known:
            raise UserError(
                f"job {job.id} is queued for {folder} on another cluster "
                f"({before.cluster or 'the default'}); wait for it, or end it with "
                "`pretrain cancel`"
            )
