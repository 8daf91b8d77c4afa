"""`pretrain submit`: queue a run's unfinished stages, or only those that prepare its data."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pretrain.config import Config
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.errors import UserError
from pretrain.evaluation.live.step_jobs import ARCHIVE_VARIABLE, STEP_JOBS, StepJobs
from pretrain.evaluation.live.steps import pending_of
from pretrain.jobs import Evaluate, ExportStep
from pretrain.pipeline.parent import planned_run
from pretrain.pipeline.stages import Scans, Stage, plan_stages
from pretrain.runs.folder import JOB_FILES
from pretrain.runs.lock import lock_holder, locked
from pretrain.runs.pins import pin
from pretrain.tracking.address import URI_VARIABLE
from slurm_helpers.job import Job

from .batch import Outcome, machines_of
from .chain import Chain
from .freezing import freeze_config, freeze_tasks, sqlite_stores
from .parent import parent_job, pin_parent, with_init_step
from .record import Submission, owner_key
from .resources import slurm_job
from .site import SiteProfile


class DataChain(Chain):
    """The jobs that prepare a run's data. A later `RunChain` waits for those still queued."""

    def __init__(self, config: Config, site: SiteProfile, stages: list[Stage]) -> None:
        run = config.run_dir
        super().__init__(run, run / JOB_FILES, stages, site, _mounts(config, site))

    def submit(self) -> list[Outcome]:
        self.check_jobs()
        with locked(self.folder):
            before = Submission.load(self.owner)
            live = self._live_jobs(before)
            # The rest of the record stays, since the run may be training on its other sources.
            with self._recording(before.model_copy(update={"stages": []})) as record:
                outcomes = self._submit_stages(live, before, record)
                ours = {x for stage in self.stages for x in (stage.label, stage.output)}
                record.stages += [x for x in before.stages if ours.isdisjoint((x.label, x.output))]
        return outcomes


class RunChain(Chain):
    """All of a run's jobs. Making one checks all that needs no Slurm."""

    def __init__(
        self,
        config: Config,
        site: SiteProfile,
        steering: Steering = NO_STEERING,
        others: Sequence[Config] = (),
        with_report: bool = True,
        scans: Scans | None = None,
    ) -> None:
        """`others` and `scans` are as for `plan_stages`."""
        self.config = config = with_init_step(config)
        run = config.run_dir
        stages = plan_stages(config, machines_of(site), steering, others, scans)
        stages = [x for x in stages if with_report or x.label != "report"]
        frozen = freeze_config(config)
        digests = [frozen.digest, *(freeze_config(x).digest for x in others)]
        self._digest = " ".join([*digests, *steering.flags()])
        self._secrets, self._rewind = frozen.secrets, steering.rewind
        if config.tracking.uri:  # it comes before any that the site sets
            site = site.model_copy(update={"environment": site.environment | frozen.secrets})
        mounts = _mounts(config, site)
        files = frozen.files | (_step_jobs(stages, site, mounts) if config.evaluation.every else {})
        super().__init__(run, run / JOB_FILES, stages, site, mounts, files, config.parallel.ranks)

    def check(self, before: Sequence["RunChain"] = ()) -> None:
        """Refuse what Slurm would. The chains `before` will be queued by the time that this is."""
        if self.config.init_from not in [chain.owner for chain in before]:
            parent_job(self.config, self.site.cluster)
        self.check_jobs()

    def submit(self) -> list[Outcome]:
        with locked(self.folder):
            before = Submission.load(self.owner)
            live = self._live_jobs(before)
            self._check_live(before, live)
            with self._recording() as record:
                record.frozen, record.last_step = self._digest, self.config.train.last_step
                record.pins = self._pin_steps()  # first, so that what is found next stays
                parent = parent_job(self.config, self.site.cluster)
                planned = planned_run(self.config)
                record.behind = self.config.init_from if parent else before.behind
                outcomes = self._submit_stages(live, before, record, self._secrets, parent)
            planned.save()
        return outcomes

    def _pin_steps(self) -> list[Path]:
        pins, run_dir = pin_parent(self.config), self.config.run_dir
        if self._rewind is not None and "train" in self.jobs:
            pins += pin(run_dir, self._rewind, run_dir)
        for job in (stage.job for stage in self.stages if not stage.done):
            if isinstance(job, ExportStep | Evaluate) and job.step is not None:
                pins += pin(run_dir, job.step, job.out)
        return pins

    def _check_live(self, before: Submission, live: dict[str, int]) -> None:
        run_dir, train = self.config.run_dir, self.jobs.get("train")
        own = [job_id for name, job_id in live.items() if name.endswith(owner_key(run_dir))]
        if own and before.frozen not in ("", self._digest):
            raise UserError(
                f"job {min(own)} is queued for {run_dir} with other settings; wait for it, or "
                "end it with `pretrain cancel`"
            )
        if train and train.name not in live and (job := lock_holder(run_dir)):
            raise UserError(f"{run_dir} is in use by {job}; wait for it, or end it")

    def _job(self, stage: Stage, archive: Path) -> Job:
        if not (stage.label == "train" and self.config.evaluation.every):
            return super()._job(stage, archive)
        # It may run the evaluations itself, and it queues their jobs from the same archive.
        mounts = [*self._mounts, *(x for other in self.stages for x in other.paths())]
        job = slurm_job(stage, self.site, self._ranks, archive, mounts)
        variables = {**job.environment, ARCHIVE_VARIABLE: str(archive)}
        return dataclasses.replace(job, environment=variables)


def _mounts(config: Config, site: SiteProfile) -> list[Path]:
    """The folders that every job of the run must see."""
    uris = (config.tracking.uri, site.environment.get(URI_VARIABLE))
    stores = sqlite_stores(config.run_dir, *uris) if site.container.image else []
    folders = [config.run_dir, *filter(None, [config.init_from])]
    folders += [x.parent for x in stores]  # SQLite keeps a journal beside its file
    return folders + [x.path.parent for x in config.data.named_sources().values()]


def _step_jobs(stages: list[Stage], site: SiteProfile, mounts: list[Path]) -> dict[str, bytes]:
    """The file from which the training job makes a job for each step of `evaluation.every`."""
    stage = next(stage for stage in stages if stage.label == "evaluate")
    work = stage.job
    assert isinstance(work, Evaluate)
    site = site.model_copy(update={"cluster": None})  # the training job is on it
    job = slurm_job(
        stage._replace(label=pending_of(work).label), site, 1, stage.owner / JOB_FILES / "archive",
        [*mounts, *stage.paths()], ["pretrain", "stage", f"{stage.label}.json"],
    )  # fmt: skip
    # The training job that queues it works in a folder that only its own node has.
    options = [f"--chdir={Path.cwd()}", *job.options]
    plan = StepJobs(
        work=work.model_copy(update={"settings": freeze_tasks(work.settings)[0]}),
        template=dataclasses.replace(job, options=options, secrets=dict.fromkeys(job.secrets)),
    )
    return {STEP_JOBS: plan.model_dump_json(indent=1).encode()}
