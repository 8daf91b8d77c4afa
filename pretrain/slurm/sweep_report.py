"""The last job of a sweep on Slurm, which writes the page that compares its runs."""

from pathlib import Path

from pretrain.jobs import Report
from pretrain.pipeline.stages import Stage
from pretrain.runs.evaluations import EVALUATIONS
from pretrain.runs.folder import JOB_FILES
from pretrain.runs.lock import locked
from pretrain.runs.metrics import METRICS
from slurm_helpers import commands

from .batch import Batch, Outcome
from .record import Submission, owner_key, record_path, runs_in
from .site import SiteProfile

_LABEL = "report"


class SweepReport(Batch):
    """A job that starts when the runs' jobs have ended, however: one failure hides no result."""

    def __init__(self, sweep: Path, site: SiteProfile, baseline: Path | None = None) -> None:
        self._page, self._baseline = sweep / "report.html", str(baseline or "")
        work = Report(runs=[sweep], out=self._page, baseline=baseline)
        # An archive directly in `slurm/` would mark the sweep's folder as a run's.
        folder = sweep / JOB_FILES / _LABEL
        # Only its journal tells that it is done: the page may be an earlier job's.
        stage = Stage(_LABEL, work, folder / "never", False, sweep)
        super().__init__(sweep, folder, [stage], site, [sweep])

    def check(self) -> None:
        self.check_jobs()
        self.check_other_cluster(commands.queue(self.site.cluster))

    def submit(self) -> Outcome:
        """Queue it behind every job of the folder's runs, those of an earlier grid too."""
        with locked(self.folder):
            runs, queue = runs_in(self.owner), commands.queue(self.site.cluster)
            keys, own = tuple(map(owner_key, runs)), self.jobs[_LABEL]
            # All of them: a chain's last job is cancelled at one failure, while others still run.
            jobs = {job.id for job in queue if job.name.endswith(keys)}
            older = [job for job in queue if job.name == own.name]
            before = Submission.load(self.owner)
            is_same = before.frozen == self._baseline
            for job in older:
                if is_same and job.state == "PENDING" and jobs <= job.waits_for:
                    return Outcome(_LABEL, "already queued", job.id, own.log(job.id))
            if is_same and not jobs and not older and self._is_current(runs):
                return Outcome(_LABEL, "done")
            commands.cancel([job.id for job in older], self.site.cluster)
            live = {(job.id, job.name) for job in queue if job not in older}
            preparing = [x for x in before.stages if (x.job_id, x.name) in live]
            with self._recording(Submission(frozen=self._baseline, stages=preparing)) as record:
                return self._queue(self.stages[0], record, sorted(jobs), even_if_failed=True)

    def _is_current(self, runs: list[Path]) -> bool:
        inputs = [run / name for run in runs for name in (METRICS, EVALUATIONS)]
        inputs.append(record_path(self.owner))  # a job with a new baseline may never have run
        changed = max((path.stat().st_mtime for path in inputs if path.exists()), default=0)
        return self._page.exists() and self._page.stat().st_mtime >= changed
