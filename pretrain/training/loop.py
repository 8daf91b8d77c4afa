"""The training loop, as every rank runs it."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from pretrain.checkpoint.saving import Saver, prune
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.evaluation.live.asking import evaluating, is_evaluated
from pretrain.parallel.watchdog import startup_timeout
from pretrain.parallel.world import all_reduce_sums
from pretrain.runs.metrics import METRICS, MOST_SKIPS_IN_A_ROW
from pretrain.runs.pins import protected_steps, unpin
from pretrain.signals import stop_requested

from .parent_check import changed_parent_warning, starts_a_retrofit
from .profiling import profiling
from .reporting import reporting
from .schedule import learning_rate
from .speed import peak_flops, speed
from .state import take_snapshot
from .trainer import Trainer


def run_loop(
    trainer: Trainer,
    check_lock: Callable[[], None] = lambda: None,
    allow_seconds: Callable[[float], None] = lambda _: None,
) -> None:
    """Train to the last step, or until a signal reaches any rank, and save that step."""
    spec, config = trainer.spec, trainer.spec.config
    on_saved = functools.partial(_release_old_steps, config)
    saver, skips = Saver(config, check_lock, config.run_dir / METRICS, on_saved), 0
    periods = [x for x in (config.checkpoint.every, config.checkpoint.milestone_every) if x]
    with contextlib.ExitStack() as stack:
        leader = dist.get_rank() == 0
        report = stack.enter_context(reporting(spec, trainer.step)) if leader else lambda _: None
        step_profiler = stack.enter_context(profiling(config, trainer.step))
        stack.callback(saver.wait)
        ask = stack.enter_context(evaluating(config)) if leader else lambda _: None
        if starts_a_retrofit(spec):
            if (warning := changed_parent_warning(trainer)) and leader:
                tqdm.write(warning, sys.stderr)
            if losses := trainer.validation_losses():  # what the steps to come are measured against
                report({"step": 0, "loss": None, "tokens": spec.phase.tokens(0)} | losses)

        stop = _any_rank_wants_to_stop(trainer.device)
        while trainer.step < spec.last_step and not stop:
            row = _step(trainer)
            step_profiler()
            stop, step = _any_rank_wants_to_stop(trainer.device), trainer.step
            if step % config.validation.every == 0 or step == config.train.steps:
                row |= trainer.validation_losses()
            check_lock()
            report(row)

            if row["grad_norm"] is not None:
                skips = 0 if math.isfinite(row["grad_norm"]) else skips + 1
            if skips == MOST_SKIPS_IN_A_ROW:
                raise UserError(
                    f"the gradient was not finite for {skips} steps in a row, up to step {step}; "
                    "lower train.lr or set data.skip_batches, and run again to resume"
                )
            saver.check()
            if evaluated := is_evaluated(config, step):
                ask(step)
            if stop or evaluated or step == spec.last_step or any(step % x == 0 for x in periods):
                saver.save(functools.partial(take_snapshot, trainer))
            allow_seconds(config.parallel.timeout)
        allow_seconds(startup_timeout(config.parallel.timeout))


def _step(trainer: Trainer) -> dict[str, Any]:
    spec, step = trainer.spec, trainer.step + 1
    row = {"step": step, "loss": None, "grad_norm": None, "lr": learning_rate(spec.schedule, step)}
    row["tokens"] = spec.phase.tokens(step)
    # With no target, a step would still move the weights, by momentum and weight decay.
    if spec.config.data.skips(step) or not spec.mix.has_targets(spec.phase.sequences(step)):
        trainer.step = step
        return row
    started = time.perf_counter()
    result = trainer.train_step()
    pace = speed(spec, result.pairs, time.perf_counter() - started, peak_flops(trainer.device))
    return row | {"loss": result.loss, "grad_norm": result.grad_norm} | pace | result.metrics


def _release_old_steps(config: Config) -> None:
    """After a save, unpin the step that the run started from, and prune its older checkpoints."""
    for source in filter(None, (config.init_from, config.run_dir)):
        unpin(source, config.run_dir)
    prune(config.run_dir, config.checkpoint, protected_steps(config.run_dir))


def _any_rank_wants_to_stop(device: torch.device) -> bool:
    return bool(all_reduce_sums({"stop": torch.tensor(stop_requested(), device=device)})["stop"])
