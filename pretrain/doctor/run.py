"""Whether the config could start in its run folder, and its checkpoints would fit."""

import shutil
from collections.abc import Iterator

from pretrain.config import Config
from pretrain.config.steering import Steering
from pretrain.planning import disk
from pretrain.planning.plan import make_plan
from pretrain.runs.folder import check_run_folder
from pretrain.runs.lock import lock_holder
from pretrain.training.fitting import with_dtype
from pretrain.training.preflight import preflight

from .finding import Finding


def check(config: Config) -> Iterator[Finding]:
    run_dir, plan = config.run_dir, make_plan(with_dtype(config))
    check_run_folder(run_dir)
    if job := lock_holder(run_dir):
        yield Finding("warn", f"{run_dir} is in use by {job}", "wait, or choose another run_dir")
        return
    sources = config.data.named_sources().values()
    prepared = sources and all(source.is_prepared for source in sources)
    spec = preflight(config, steering=Steering(change=True)) if prepared else None
    resume = spec and spec.resume
    if spec and spec.is_changed:
        text = f"{run_dir} has had another batch size, length or mix"
        yield Finding("warn", text, "train with --change, or restore the run's settings")

    written = sum(x.stat().st_size for x in run_dir.glob("checkpoints/*/*.safetensors"))
    needed = disk.all_checkpoints(plan.model, config, extra=1).size - written
    free = shutil.disk_usage(next(x for x in (run_dir, *run_dir.parents) if x.exists())).free
    room = (
        f"checkpoints need {max(needed, 0) / 1e9:,.1f} GB more, and {free / 1e9:,.1f} GB are free"
    )
    if needed > free:
        yield Finding("FAIL", f"{run_dir}: {room}", "make room, or keep fewer (checkpoint.keep)")
    else:
        start = f"resumes from step {resume.step:,}" if resume else "starts anew"
        yield Finding("ok", f"{run_dir} {start}; {room}")
