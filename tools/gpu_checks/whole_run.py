"""`125m` with `rope+gape` in the real loop: train and save, resume halfway, and export."""

import functools
import gc
import math
import shutil
from collections.abc import Callable
from typing import Any

from pretrain.checkpoint.paths import checkpoint_path
from pretrain.config import Config
from pretrain.errors import Failure
from pretrain.hf.exporting.export import export
from pretrain.parallel.imports import importing_frameworks
from pretrain.runs.metrics import read_metrics
from pretrain.training.preflight import RunSpec
from pretrain.training.rank import run_rank

from .presets import briefly, config_of, data_of, pace, rendezvous
from .runner import Run

with importing_frameworks():  # now, and not on this section's time
    import pretrain.training.loop  # noqa: F401

# Some of torch's GPU kernels add up in no fixed order, so two runs drift apart.
RESUME_LIMIT = 1e-2


def train_resume_export(run: Run) -> None:
    config = _config(run)
    half = config.checkpoint.every = config.train.steps // 2
    spec, rows = _train(run, config)
    tokens = config.train.global_batch * config.train.seq_len
    timing = pace(spec.config, [tokens / row["tokens_per_second"] for row in rows])
    last = {name: rows[-1].get(name) for name in ("model_tflops", "mfu", "memory_gb")}
    run.report(backend=spec.backend, **timing, **last)
    losses, validation = _losses(rows), rows[-1]["validation_loss"] or math.nan
    finite = all(row["grad_norm"] is not None for row in rows)
    learned = losses[-1] < losses[0] and validation < losses[0]
    run.report(
        losses=losses, validation_loss=validation, gradients_finite=finite, ok=finite and learned
    )

    # As if the job had died after its first save.
    shutil.rmtree(checkpoint_path(config.run_dir, config.train.steps))
    _, again = _train(run, config)
    resumed = sum(x == y for x, y in zip(rows, again, strict=True))  # a new row has a new time
    drifts = [abs(x / y - 1) for x, y in zip(_losses(again), losses, strict=True)]
    run.report(
        resumed_from_step=resumed,
        loss_difference=max(drifts),
        limit=RESUME_LIMIT,
        ok=resumed == half and all(x <= RESUME_LIMIT for x in drifts),
    )

    step, _, (error, limit) = export(config.run_dir, run.scratch / "export")
    run.report(exported_step=step, logits_error=error, limit=limit, ok=error <= limit)


def warm_ups(run: Run) -> dict[str, Callable[[], object]]:
    data_of(run, packed=True)
    return {"125m": functools.partial(_train_briefly, run)}


def _train_briefly(run: Run) -> None:
    _train(run, _config(run, *briefly(run)))


def _config(run: Run, *overrides: str) -> Config:
    keys = ["model.encoding=rope+gape", "validation.sequences=2", *overrides]
    return config_of(run, "125m", data_of(run, packed=True), *keys)


def _train(run: Run, config: Config) -> tuple[RunSpec, list[dict[str, Any]]]:
    def on_failure(failure: Failure) -> None:  # the rank then ends this process
        print(failure.report)
        run.record(status="crashed", note=failure.report.splitlines()[-1][:300])

    gc.collect()  # the trainer before, if any
    return run_rank(config, rendezvous(config), on_failure).spec, read_metrics(config.run_dir)


def _losses(rows: list[dict[str, Any]]) -> list[float]:
    return [math.nan if row["loss"] is None else row["loss"] for row in rows]
