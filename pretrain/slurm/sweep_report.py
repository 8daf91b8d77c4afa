"""The last job of a sweep on Slurm, which writes the page that compares its runs."""

from pathlib import Path

from pretrain.pipeline.stages import Stage
from pretrain.runs.evaluations import EVALUATIONS
from pretrain.runs.lock import locked
from pretrain.runs.metrics import METRICS
from slurm_helpers import commands
from slurm_helpers.script import render

from .freezing import write_archive
from .record import FOLDER, Entry, Submission, owner_key, runs_in
from .resources import slurm_job
from .site import SiteProfile
from .submit import Outcome, check_jobs, check_other_cluster, write_scripts

_LABEL = "report"


class SweepReport:
    """It starts when the runs' jobs have ended, however they did: one failure hides no result."""

    def __init__(self, folder: Path, site: SiteProfile) -> None:
        self.folder, self._page, self._cluster = folder, folder / "report.html", site.cluster
        # An archive directly in `slurm/` would mark the sweep's folder as a run's.
        self._files = folder / FOLDER / _LABEL
        self._files.mkdir(parents=True, exist_ok=True)
        arguments = ["report", str(folder), f"--out={self._page}"]
        stage = Stage(_LABEL, arguments, self._page, False, folder)
        self._job = slurm_job(stage, site, 1, write_archive(self._files, {}), [folder])

    def write_scripts(self) -> list[Path]:
        return write_scripts(self._files, {_LABEL: self._job})

    def check(self) -> None:
        check_jobs({_LABEL: self._job})
        check_other_cluster(self.folder, self._cluster, commands.queue(self._cluster))

    def submit(self) -> Outcome:
        """Call it once the runs are queued. It also waits for those of an earlier, other grid."""
        with locked(self._files):
            runs, queue = runs_in(self.folder), commands.queue(self._cluster)
            keys = tuple(map(owner_key, runs))
            # All of them: a chain's last job is cancelled at one failure, while others still run.
            jobs = {job.id for job in queue if job.name.endswith(keys)}
            older = [job for job in queue if job.name == self._job.name]
            for job in older:
                if job.state == "PENDING" and jobs <= job.waits_for:
                    return Outcome(_LABEL, "already queued", job.id, self._job.log(job.id))
            if not jobs and not older and self._is_current(runs):
                return Outcome(_LABEL, "done")
            commands.cancel([job.id for job in older], self._cluster)
            self.write_scripts()
            script, secrets = render(self._job), self._job.carried
            job_id = commands.submit(script, sorted(jobs), secrets, even_if_failed=True)
            # Only its journal tells that it is done: the page may be an earlier job's.
            entry = Entry(label=_LABEL, name=self._job.name, output=self._files / "never")
            entry.job_id, entry.files = job_id, self._job.files
            Submission(cluster=self._cluster, stages=[entry]).save(self.folder)
        return Outcome(_LABEL, "queued", job_id, self._job.log(job_id))

    def _is_current(self, runs: list[Path]) -> bool:
        inputs = (run / name for run in runs for name in (METRICS, EVALUATIONS))
        changed = max((path.stat().st_mtime for path in inputs if path.exists()), default=0)
        return self._page.exists() and self._page.stat().st_mtime >= changed
