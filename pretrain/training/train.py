"""Train a config: in new local processes, or as one of the ranks that torchrun or srun started."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist

from pretrain.checkpoint.manifest import DamagedCheckpointError
from pretrain.checkpoint.paths import checkpoint_paths
from pretrain.config import Config
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.errors import StoppedError, UserError
from pretrain.evaluation.live.asking import ask_again, finish_evaluations
from pretrain.parallel.launch import launched_ranks, start_ranks
from pretrain.runs.folder import IDENTITY, check_run_folder
from pretrain.runs.lock import locked
from pretrain.signals import catching_stops, exiting_on_stop, stop_requested

from .fitting import check_fit
from .notices import without_effect
from .preflight import RunSpec, preflight
from .rank import run_rank, serve_rank


def train(config: Config, steering: Steering = NO_STEERING) -> None:
    """Train to the last step, from the run's newest checkpoint if it has one.

    A signal raises `StoppedError`, or ends the process if there is nothing to save yet.
    """
    ranks, launched = config.parallel.ranks, launched_ranks()
    needs = f"parallel.data × context × tensor × pipeline needs {ranks} ranks"
    if launched not in (None, ranks):
        raise UserError(f"{needs}, but {launched} were started; change either")
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else ranks
    if 0 < torch.cuda.device_count() < here:
        raise UserError(
            f"{here} ranks need a GPU each, and there are {torch.cuda.device_count()}; "
            "use fewer ranks, more nodes, or CUDA_VISIBLE_DEVICES= for the CPU"
        )
    with catching_stops():
        if launched:
            try:
                run_rank(config, steering=steering)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()
            if os.environ["RANK"] == "0":
                finish_evaluations(config)
            return
        with contextlib.ExitStack() as held, exiting_on_stop(held.close):
            spec = _checked_spec(config, steering, held)
            finished = is_finished(spec)
        if finished:
            print(f"{config.run_dir} has already reached step {spec.last_step:,}.", file=sys.stderr)
            for notice in filter(None, [*without_effect(spec), spec.unsaved_length_scale]):
                print(notice, file=sys.stderr)
            ask_again(config, spec.last_step)
        elif stop_requested():
            raise StoppedError
        else:
            check_fit(spec.config, spec.architecture.vocab_size, ranks)
            start_ranks(ranks, serve_rank, config, steering)
        finish_evaluations(config)


def is_finished(spec: RunSpec) -> bool:
    """Whether the run's newest checkpoint is sound, and at the last step or past it."""
    newest = spec.resume
    if not newest or spec.rewinds or newest.step < spec.last_step:
        return False
    try:
        newest.verify_weights()
    except DamagedCheckpointError:
        return False
    return newest.path == checkpoint_paths(spec.config.run_dir)[-1]


def _checked_spec(config: Config, steering: Steering, held: contextlib.ExitStack) -> RunSpec:
    """Check before starting the ranks, which would find a mistake only after slow imports."""
    if os.path.lexists(config.run_dir / IDENTITY):
        check_run_folder(config.run_dir)
        held.enter_context(locked(config.run_dir))  # a live job would remove what we read
    return preflight(config, steering=steering)
