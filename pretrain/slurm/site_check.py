"""`pretrain doctor --site`: a job on two nodes, then a config's first steps in its own layout."""

import contextlib
import json
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from data_prep import builtin
from data_prep.prepare import prepare
from pretrain import jobs
from pretrain.config import Config
from pretrain.doctor import pace
from pretrain.doctor.finding import Finding
from pretrain.pipeline.stages import Stage
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.training.preflight import preflight
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from slurm_helpers.job import Job
from slurm_helpers.journal import log_tail, read_journals
from slurm_helpers.script import render

from .freezing import freeze_config, write_archive
from .resources import slurm_job
from .site import SiteProfile, seconds

_FINDINGS = "findings.json"
_BRIEF = {"retries": 0, "save_seconds": 30}
_MINUTES = 20  # to start, compile and save
_SLACK = 5  # times the planned steps


def check_site(site: SiteProfile, config: Config | None = None) -> Iterator[Finding]:
    """Try the cluster with real jobs, and yield what they find.

    They work in a new folder under the current one, which stays after a failure, for the logs.
    """
    folder = Path(tempfile.mkdtemp(prefix="pretrain-doctor-", dir=Path.cwd()))
    failed = False
    try:
        trial = config and pace.trial_of(config, folder / "trial")
        if trial:  # before anything is queued
            preflight(trial, for_gpu=site.gpus_per_node > 0)
        yield from _check_signals(site)
        for finding in _check_links(site, folder):
            failed |= finding.level == "FAIL"
            yield finding
        for finding in _try_layout(site, folder, trial) if trial and not failed else ():
            failed |= finding.level == "FAIL"
            yield finding
    finally:
        if not failed:
            shutil.rmtree(folder, ignore_errors=True)


def _check_signals(site: SiteProfile) -> Iterator[Finding]:
    if site.container.runtime != "apptainer" or Path(site.container.image or "").is_dir():
        return
    with contextlib.suppress(SlurmError):  # a site may hide its settings
        if commands.signals_every_process(site.cluster):
            yield Finding(
                "warn",
                "this Slurm sends preemption's TERM to every process of a job. If Apptainer mounts "
                "the image with FUSE, that ends the mount, and the work since the last checkpoint "
                "is lost",
                "give container.image a folder from `apptainer build --sandbox`",
            )


def _check_links(site: SiteProfile, folder: Path) -> Iterator[Finding]:
    site = site.model_copy(update=_BRIEF | {"least_nodes": 2, "time": str(_MINUTES)})
    stage = Stage(
        "doctor", jobs.Job(command="doctor"), folder / _FINDINGS, False, folder, needs="ranks"
    )
    ranks = 2 * max(1, site.gpus_per_node)
    prepare([builtin.PYTHON], folder / "data")
    job = slurm_job(
        stage, site, ranks, write_archive(folder, {}), [folder], [__name__, str(folder)]
    )
    failure = _run(job, f"{ranks} ranks on 2 nodes")
    findings = json.loads(stage.output.read_bytes()) if stage.output.exists() else []
    yield from map(Finding._make, findings)
    yield from filter(None, [failure])


def _try_layout(site: SiteProfile, folder: Path, trial: Config) -> Iterator[Finding]:
    # A short limit gets a job started sooner. CPUs have no estimate to go by.
    minutes = 2 * _MINUTES + math.ceil(_SLACK * pace.STEPS * pace.planned_seconds(trial) / 60)
    if site.gpus_per_node and (not site.time or 60 * minutes < seconds(site.time)):
        site = site.model_copy(update={"time": str(minutes)})
    site = site.model_copy(update=_BRIEF)
    stage = Stage("trial", jobs.Train(config=trial), trial.run_dir, False, folder, needs="ranks")
    folders = [folder, *filter(None, [trial.init_from])]
    folders += [source.path for source in trial.data.named_sources().values()]
    archive, ranks = write_archive(folder, freeze_config(trial).files), trial.parallel.ranks
    job = slurm_job(stage, site, ranks, archive, folders)
    if failure := _run(job, f"your layout of {ranks} ranks"):
        yield failure
    else:
        yield from pace.beside_the_plan(trial, on_gpus=site.gpus_per_node > 0)


def _run(job: Job, description: str) -> Finding | None:
    """Queue a job and wait for it. Return its failure, or None if it completed."""
    job_id = commands.submit(render(job), secrets=job.carried)
    try:
        print(f"Waiting for job {job_id}, with {description}.", file=sys.stderr)
        commands.wait(job_id, job.cluster)
    except BaseException:
        commands.cancel([job_id], job.cluster)
        raise
    journals = read_journals(job.files, job_id)
    if not journals:
        remedy = "run this from a folder that the compute nodes can write to"
        return Finding("FAIL", f"job {job_id} ended without writing to {job.files.parent}", remedy)
    if journals[0].event != "completed":
        lines = "\n".join(log_tail(journals[0].log)[-8:])
        return Finding("FAIL", f"job {job_id} failed:\n{lines}", f"see {journals[0].log}")
    return None


def _examine(folder: Path) -> Iterator[Finding]:
    """Test the links, a save and a resume. Every rank of the job calls this."""
    from pretrain.config.training import ParallelConfig
    from pretrain.doctor.collective import examine_ranks
    from pretrain.parallel.launch import launched_ranks
    from pretrain.parallel.world import connect
    from pretrain.training.rank import run_rank

    ranks, device = launched_ranks() or 1, connect(ParallelConfig(), shared=folder)
    yield from examine_ranks(device)

    preset, length = ("125m", 2048 * ranks) if device.type == "cuda" else ("tiny", 128 * ranks)
    keys = [f"data.path={folder}/data", f"parallel.context={ranks}", f"train.seq_len={length}"]
    keys += ["train.global_batch=2", "train.steps=8", "validation.sequences=0", "tracking.uri=off"]
    for run, more in (("whole", []), ("resumed", ["train.stop_after=4"]), ("resumed", [])):
        spec = run_rank(load_config(preset, [*keys, f"run_dir={folder / run}", *more])).spec
    whole, resumed = (read_metrics(folder / run) for run in ("whole", "resumed"))
    error = max(abs(a["loss"] - b["loss"]) for a, b in zip(whole, resumed, strict=True))
    text = f"after a save and a resume, the loss is off by {error:.0e} from an unbroken run's"
    yield Finding("ok", text) if error <= 1e-2 else Finding("FAIL", text, "please report this")
    rate = statistics.median(row["tokens_per_second"] for row in whole[2:])
    yield Finding(
        "ok",
        f"{rate:,.0f} tokens/s for `{preset}` at {length:,} tokens, by the {spec.backend} backend",
    )


def _main(folder: Path) -> None:
    import torch.distributed as dist

    findings = []
    for finding in _examine(folder):
        findings.append(finding)
        if dist.get_rank() == 0:
            (folder / _FINDINGS).write_text(json.dumps(findings))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
