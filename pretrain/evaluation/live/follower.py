"""The process beside a training that has its due steps evaluated, here or as Slurm jobs."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from pretrain.config import Config
from pretrain.evaluation.request import Evaluation
from pretrain.tracking.address import OFF, URI_VARIABLE, choose_address

from .step_jobs import ARCHIVE_VARIABLE, StepQueue
from .steps import evaluate_in_child, ready_evaluations

_SECONDS_BETWEEN_LOOKS = 1.0
_LONG_BACKLOG = 4


def watch_backlog(config: Config) -> NoReturn:
    os.nice(10)
    with contextlib.suppress(OSError):  # short of memory, Linux then kills it before a rank
        Path("/proc/self/oom_score_adj").write_text("1000")
    queue = StepQueue() if ARCHIVE_VARIABLE in os.environ else None
    work, warned = queue.plan.work if queue else Evaluation.of_run(config, 0), False
    while True:
        backlog = ready_evaluations(config.run_dir)
        if len(backlog) >= _LONG_BACKLOG and not warned:
            warned = True
            print(
                f"warning: {len(backlog)} checkpoints are kept until they are evaluated. If the "
                "disk may fill up, raise evaluation.every or lower evaluation.samples.",
                file=sys.stderr,
            )
        if queue:  # the chain's own jobs evaluate the last step
            backlog = queue.offer([x for x in backlog if x.step < config.train.last_step])
        for pending in backlog[:1]:
            evaluate_in_child(work.at(pending.step), step_env(config) | {"OMP_NUM_THREADS": "1"})
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def step_env(config: Config) -> dict[str, str]:
    """The variables that give a step's process the run's MLflow store, and its GPU or none."""
    address, gpu = choose_address(config.run_dir, config.tracking.uri), config.evaluation.gpu
    store = address.environment | {URI_VARIABLE: address.uri} if address else {URI_VARIABLE: OFF}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = "" if gpu is None else visible.split(",")[gpu] if visible else str(gpu)
    return store | {"CUDA_VISIBLE_DEVICES": device}
