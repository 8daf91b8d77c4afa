"""End a run's jobs, and no others."""

from pathlib import Path

from slurm_helpers import commands

from .record import Submission, job_owners, owner_key


def cancel(folder: Path) -> list[commands.Queued]:
    """End the jobs of a run or a sweep, but for a preparation that another job waits for."""
    clusters: dict[str | None, list[Path]] = {}
    for run in job_owners(folder):
        clusters.setdefault(Submission.load(run).cluster, []).append(run)
    return [job for cluster, runs in clusters.items() for job in _cancel(runs, cluster)]


def _cancel(runs: list[Path], cluster: str | None) -> list[commands.Queued]:
    keys, queue = tuple(map(owner_key, runs)), commands.queue(cluster)
    recorded = {(x.job_id, x.name) for run in runs for x in Submission.load(run).stages}
    own = {job.id for job in queue if job.name.endswith(keys)}
    shared = {job.id for job in queue if (job.id, job.name) in recorded} - own
    while wanted := shared & {
        n for job in queue if job.id not in own | shared for n in job.waits_for
    }:
        shared -= wanted
    commands.cancel(sorted(own | shared, reverse=True), cluster)
    for run in runs:
        Submission.load(run).release_pins()
    return list({job.id: job for job in sorted(queue) if job.id in own | shared}.values())
