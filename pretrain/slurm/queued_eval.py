"""`pretrain eval --site`: the evaluation's stages, queued by themselves."""

import os
from pathlib import Path

from data_prep.sources.remote import is_url
from pretrain.checkpoint.finding import find_checkpoint
from pretrain.config import Config
from pretrain.data.downloads import Download
from pretrain.data.staging import with_resolved_files
from pretrain.errors import UserError
from pretrain.jobs import Evaluate
from pretrain.pipeline.stages import check_evaluation_inputs, scoring_stages
from pretrain.runs.folder import IDENTITY, JOB_FILES
from pretrain.runs.pins import pin
from slurm_helpers import commands

from .batch import Batch, Outcome, machines_of
from .freezing import sqlite_stores
from .record import owner_key
from .site import SiteProfile


class QueuedEval(Batch):
    """An evaluation's jobs, one for each of its `devices`. Its `out` is their owner."""

    def __init__(self, work: Evaluate, site: SiteProfile) -> None:
        if work.part:
            raise UserError("--part is for an array of your own; with --site, give --devices")
        if (jobs := work.devices or 1) > site.array_size:
            raise UserError(
                f"--devices is above the site's array_size of {site.array_size}; lower it"
            )
        self._work, mounts = _for_any_folder(work, site)
        self._work.devices, self._work.settings.jobs = None, jobs
        if ((out := self._work.out) / IDENTITY).exists():
            raise UserError(f"--out {out} is a run; give the evaluation a folder of its own")
        stages = scoring_stages(self._work, out, machines_of(site))
        super().__init__(out, out / JOB_FILES, stages, site, mounts)

    def submit(self) -> list[Outcome]:
        self.check_jobs()
        if live := commands.settled_queue((owner_key(self.owner),), self.site.cluster):
            raise UserError(
                f"job {live[0].id} is queued for {self.owner}; wait for it, or end it with "
                "`pretrain cancel`"
            )
        self.check_other_cluster([])
        model, step = Path(self._work.model), self._work.step
        with self._recording() as record:
            if step is not None and model.is_absolute():
                record.pins = pin(model, step, self.owner)
                find_checkpoint(model, step)  # it may have been pruned just now
            return [self._queue(stage, record, self._queued[-1:]) for stage in self.stages]


def _for_any_folder(work: Evaluate, site: SiteProfile) -> tuple[Evaluate, list[Path]]:
    """Check the job, and give it absolute paths and a fixed step. Add its model's folders."""
    defaults = Config(evaluation=work.settings)
    work = work.model_copy(
        update={"out": work.out.absolute(), "settings": with_resolved_files(defaults)}
    )
    for option, name in work.settings.files().items():
        if site.offline and is_url(name):
            shown = Download("corpus", name, defaults.staging_dir).shown
            raise UserError(f"the site is offline; give a local copy of {shown} with --{option}")
    check_evaluation_inputs(work.settings)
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
