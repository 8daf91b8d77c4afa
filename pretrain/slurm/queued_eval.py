"""`pretrain eval --site`: the evaluation's stages, queued by themselves."""

import os
from pathlib import Path

from data_prep.sources.remote import is_url
from pretrain.checkpoint.finding import find_checkpoint
from pretrain.config import Config
from pretrain.data.downloads import Download
from pretrain.data.staging import with_resolved_files
from pretrain.errors import UserError
from pretrain.jobs import EvalCommand
from pretrain.pipeline.stages import check_evaluation_inputs, scoring_stages, stage_files
from pretrain.runs.folder import IDENTITY
from pretrain.runs.pins import pin
from slurm_helpers import commands
from slurm_helpers.script import render

from .freezing import sqlite_stores, write_archive
from .record import FOLDER, Entry, Submission, owner_key
from .resources import slurm_job
from .site import SiteProfile
from .submit import Outcome, check_jobs, check_other_cluster, write_scripts


class QueuedEval:
    """Its scripts, logs and frozen code lie in `out`, which `status` and `cancel` then take."""

    def __init__(self, work: EvalCommand, site: SiteProfile) -> None:
        work, folders = _for_any_folder(work, site)
        self.out, self._folder, self._cluster = work.out, work.out / FOLDER, site.cluster
        self._model, self._step = Path(work.model), work.step
        if (self.out / IDENTITY).exists():
            raise UserError(f"--out {self.out} is a run; give the evaluation a folder of its own")
        self.stages = scoring_stages(work, self.out, site)
        folders += self.stages[0].paths()
        for stage in self.stages:  # refuse bad settings before any file is written
            render(slurm_job(stage, site, 1, self._folder / "archive", folders))
        self._folder.mkdir(parents=True, exist_ok=True)
        archive = write_archive(self._folder, stage_files(self.stages))
        self.jobs = {x.label: slurm_job(x, site, 1, archive, folders) for x in self.stages}

    def write_scripts(self) -> list[Path]:
        return write_scripts(self._folder, self.jobs)

    def submit(self) -> list[Outcome]:
        check_jobs(self.jobs)
        if live := commands.settled_queue((owner_key(self.out),), self._cluster):
            raise UserError(
                f"job {live[0].id} is queued for {self.out}; wait for it, or end it with "
                "`pretrain cancel`"
            )
        check_other_cluster(self.out, self._cluster, [])
        self.write_scripts()
        record, outcomes, ids = Submission(cluster=self._cluster), [], list[int]()
        before = Submission.load(self.out)
        try:
            if self._step is not None and self._model.is_absolute():
                record.pins = pin(self._model, self._step, self.out)
                find_checkpoint(self._model, self._step)  # it may have been pruned just now
            for stage in self.stages:
                job = self.jobs[stage.label]
                ids.append(job_id := commands.submit(render(job), ids[-1:], job.carried))
                entry = Entry(label=stage.label, name=job.name, output=stage.output)
                record.stages.append(
                    entry.model_copy(update={"job_id": job_id, "files": job.files})
                )
                outcomes.append(Outcome(stage.label, "queued", job_id, job.log(job_id)))
        except BaseException:
            commands.cancel(ids, self._cluster)
            record.release_pins(keep=before.pins)
            raise
        before.release_pins(keep=record.pins)
        record.save(self.out)
        return outcomes


def _for_any_folder(work: EvalCommand, site: SiteProfile) -> tuple[EvalCommand, list[Path]]:
    """With absolute paths and a fixed step, checked; and the folders that the model needs."""
    defaults = Config(evaluation=work.evaluation)
    work = work.model_copy(
        update={"out": work.out.absolute(), "evaluation": with_resolved_files(defaults)}
    )
    for option, name in work.evaluation.files().items():
        if site.offline and is_url(name):
            shown = Download("corpus", name, defaults.staging_dir).shown
            raise UserError(f"the site is offline; give a local copy of {shown} with --{option}")
    check_evaluation_inputs(work.evaluation)
    if work.include_path:
        work.include_path = str(Path(os.path.expanduser(work.include_path)).absolute())
    path = Path(os.path.expanduser(work.model))
    if not os.path.isdir(path):  # noqa: PTH112  # never raises
        if work.model.startswith((".", "/", "~")) or os.path.lexists(path):
            raise UserError(f"{work.model} is not a folder; give a run, an export or a Hub name")
        return work, []
    work.model, folders = str(path.absolute()), [path.absolute()]
    if checkpoint := find_checkpoint(path, work.step, verify=False):
        work.step = checkpoint.step  # or the jobs of an array might each find another
        sources = Config.model_validate(checkpoint.settings).data.named_sources().values()
        folders += [source.path for source in sources]
        folders += [x.parent for x in sqlite_stores(checkpoint.path.absolute().parent.parent)]
    elif not (path / "config.json").exists():
        raise UserError(f"{path} has neither a checkpoint nor a config.json; check the path")
    return work, folders
