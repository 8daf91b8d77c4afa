"""Stages as Slurm jobs that wait for each other, and that a later submission can take up."""

import itertools

from pretrain.errors import UserError
from pretrain.pipeline.stages import Stage
from slurm_helpers import commands
from slurm_helpers.journal import read_journals

from .batch import Batch, Outcome
from .record import Entry, Submission, owner_key


class Chain(Batch):
    """Jobs, each behind those it needs. What is done or in the queue is not queued again."""

    def _live_jobs(self, before: Submission) -> dict[str, int]:
        """The ids, by name, of the jobs that are queued for the owner or for its data."""
        keys = tuple(map(owner_key, {self.owner, *(x.owner for x in self.stages)}))
        queued = commands.settled_queue(keys, self.site.cluster)
        self.check_other_cluster(queued)
        live = {job.name: job.id for job in queued}
        for stage in (stage for stage in self.stages if stage.recipe):
            key = owner_key(stage.owner)
            ours = f"{stage.recipe[:8]}-{key}"
            if other := [n for x, n in live.items() if x.endswith(key) and not x.endswith(ours)]:
                raise UserError(
                    f"job {other[0]} is preparing {stage.owner} from other inputs or options; "
                    "choose another path, or end that job"
                )
        self._drop_finished_arrays(before, queued)
        return live

    def _submit_stages(
        self,
        live: dict[str, int],
        before: Submission,
        record: Submission,
        secrets: dict[str, str] | None = None,
        parent: int | None = None,
    ) -> list[Outcome]:
        """Submit each stage in turn. The training also waits for the job `parent`."""
        outcomes: dict[str, Outcome] = {}
        for stage in self.stages:
            behind = parent if stage.label == "train" else None
            after = [behind, *(outcomes[label].job_id for label in stage.after)]
            outcome = self._submit(stage, after, live, before, record, secrets)
            outcomes[stage.label] = outcome._replace(behind=behind)
        return list(outcomes.values())

    def _submit(
        self,
        stage: Stage,
        after: list[int | None],
        live: dict[str, int],
        before: Submission,
        record: Submission,
        secrets: dict[str, str] | None,
    ) -> Outcome:
        """Queue a stage behind the jobs `after`, unless it is done or among the `live` jobs."""
        known = next((x for x in before.stages if x.label == stage.label), None)
        job = self.jobs.get(stage.label)
        entry = Entry(label=stage.label, name=job.name if job else "", output=stage.output)
        if job is None:
            record.stages.append(known if known and known.output == stage.output else entry)
            return Outcome(stage.label, "done")
        job_id = live.get(job.name)
        if job_id and set(after) & set(self._queued):
            commands.cancel([job_id], self.site.cluster)  # the job that it waits for has failed
            job_id = None
        if job_id is None:
            return self._queue(stage, record, list(filter(None, after)), secrets)
        ours = stage.owner == self.owner or (known and known.files)
        entry.job_id, entry.files = job_id, job.files if ours else None
        record.stages.append(entry)
        log = job.log(job_id) if ours else "another run's job"
        return Outcome(stage.label, "already queued", job_id, log)

    def _drop_finished_arrays(self, before: Submission, queued: list[commands.Queued]) -> None:
        """Leave out each array whose next job is free to run. It has no output to show it done."""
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
