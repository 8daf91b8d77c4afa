"""What every submission does: freeze the code, write and check the scripts, and queue them."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import UserError
from pretrain.pipeline.stages import Machines, Stage
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from slurm_helpers.job import Job
from slurm_helpers.script import render

from .freezing import stage_files, write_archive
from .record import Entry, Submission, owner_key
from .resources import slurm_job
from .site import SiteProfile


class Outcome(NamedTuple):
    label: str
    action: str  # done, queued, or already queued
    job_id: int | None = None
    log: str = ""
    behind: int | None = None  # the job of `init_from` that it waits for


def machines_of(site: SiteProfile) -> Machines:
    return Machines(site.gpus_per_node > 0, site.offline, site.array_size)


class Batch:
    """The Slurm jobs of one folder, `owner`, which `status` and `cancel` then take.

    Making one freezes the code and `files` in `folder`, where the scripts and logs go too.
    `mounts` are the folders that its jobs must see.
    """

    def __init__(
        self,
        owner: Path,
        folder: Path,
        stages: list[Stage],
        site: SiteProfile,
        mounts: list[Path],
        files: dict[str, bytes] | None = None,
        ranks: int = 1,
    ) -> None:
        self.owner, self.folder, self.stages, self.site = owner, folder, stages, site
        self._mounts, self._ranks, self._queued = mounts, ranks, list[int]()
        for stage in stages:  # refuse bad settings before any file is written
            render(self._job(stage, folder / "archive"))
        folder.mkdir(parents=True, exist_ok=True)
        archive = write_archive(folder, (files or {}) | stage_files(stages))
        self.jobs = {x.label: self._job(x, archive) for x in stages if not x.done}

    def write_scripts(self) -> list[Path]:
        paths = [self.folder / f"{label}.sbatch" for label in self.jobs]
        for path, job in zip(paths, self.jobs.values(), strict=True):
            path.write_text(render(job), encoding="utf-8")
        if self.site.cluster and not Submission.load(self.owner).stages:
            Submission(cluster=self.site.cluster).save(self.owner)  # for jobs queued by hand
        return paths

    def check_jobs(self) -> None:
        """Ask Slurm whether it would take every job."""
        for label, job in self.jobs.items():
            try:
                if not commands.check(render(job), job.cluster):
                    print(
                        f"warning: {label}: no nodes can take this job now. If they are only "
                        "drained or reserved, it will wait for them.",
                        file=sys.stderr,
                    )
            except SlurmError as error:
                raise UserError(f"{label}: {error}. Nothing was queued; mend the site") from None

    def check_other_cluster(self, queue: list[commands.Queued]) -> None:
        """Refuse to forget jobs on the last submission's cluster. `queue` is this site's."""
        before = Submission.load(self.owner)
        if before.cluster == self.site.cluster or not before.stages:
            return
        known = {(job.id, job.name) for job in queue}  # None and a name may mean one cluster
        for job in commands.settled_queue((owner_key(self.owner),), before.cluster):
            if (job.id, job.name) not in known:
                raise UserError(
                    f"job {job.id} is queued for {self.owner} on another cluster "
                    f"({before.cluster or 'the default'}); wait for it, or end it with "
                    "`pretrain cancel`"
                )

    @contextlib.contextmanager
    def _recording(self, start: Submission | None = None) -> Iterator[Submission]:
        """Yield the owner's new record, and save it. An error cancels what the block queued."""
        self.write_scripts()
        before, record = Submission.load(self.owner), start or Submission()
        record.cluster = self.site.cluster
        try:
            yield record
        except BaseException:
            commands.cancel(self._queued, self.site.cluster)
            record.release_pins(keep=before.pins)
            raise
        before.release_pins(keep=record.pins)
        record.save(self.owner)

    def _queue(
        self,
        stage: Stage,
        record: Submission,
        after: Sequence[int],
        secrets: dict[str, str] | None = None,
        even_if_failed: bool = False,
    ) -> Outcome:
        job = self.jobs[stage.label]
        job_id = commands.submit(render(job), after, (secrets or {}) | job.carried, even_if_failed)
        self._queued.append(job_id)
        entry = Entry(label=stage.label, name=job.name, output=stage.output, files=job.files)
        record.stages.append(entry.model_copy(update={"job_id": job_id}))
        return Outcome(stage.label, "queued", job_id, job.log(job_id))

    def _job(self, stage: Stage, archive: Path) -> Job:
        return slurm_job(stage, self.site, self._ranks, archive, [*self._mounts, *stage.paths()])
