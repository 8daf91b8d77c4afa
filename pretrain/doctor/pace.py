"""The speed and memory of a config's first steps, beside what `pretrain plan` expects."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from pretrain.config import Config
from pretrain.planning.plan import make_plan
from pretrain.planning.rates import Rates
from pretrain.runs.metrics import read_metrics

from .finding import Finding

STEPS = 20


def trial_of(config: Config, run_dir: Path) -> Config:
    """A config that trains only the first steps, in another folder and in no MLflow store."""
    return config.model_copy(
        update={
            "run_dir": run_dir,
            "train": config.train.model_copy(update={"stop_after": STEPS}),
            "tracking": config.tracking.model_copy(update={"uri": "off"}),
            "evaluation": config.evaluation.model_copy(update={"every": None, "gpu": None}),
        }
    )


def planned_seconds(trial: Config) -> float:
    plan = make_plan(trial)
    return plan.estimator(Rates()).assess(plan.config).time.total


def beside_the_plan(trial: Config, on_gpus: bool) -> Iterator[Finding]:
    """Compare the speed and memory of a trial that has run with the plan's estimates."""
    rows = [row for row in read_metrics(trial.run_dir) if "tokens_per_second" in row]
    if not any(row["grad_norm"] is not None for row in rows):
        remedy = "see data.skip_batches, or lower train.lr"
        yield Finding("FAIL", f"none of the first {STEPS} steps changed the weights", remedy)
        return
    train, ranks, steady = trial.train, trial.parallel.ranks, rows[len(rows) // 4 :]  # compiled

    def median(name: str) -> float:
        return statistics.median(row[name] for row in steady)

    tokens, rate = train.global_batch * train.seq_len, median("tokens_per_second")
    planned, device = tokens / planned_seconds(trial), "GPU" if on_gpus else "rank"
    text = (
        f"{len(rows)} steps on {ranks} ranks: {rate:,.0f} tokens/s, where the plan estimates "
        f"{planned:,.0f} on H100s. At that pace the run takes "
        f"{train.steps * tokens / rate * ranks / 3600:,.1f} {device}-hours"
    )
    if on_gpus and rate < planned / 2:
        yield Finding("warn", text, "give `pretrain plan` your --bandwidth, or set profile.start")
    else:
        yield Finding("ok", text)

    plan = make_plan(trial)
    held = (plan.on_gpu if on_gpus else plan.on_cpu).total / 1e9
    peak = rows[-1]["memory_gb"]
    yield Finding("ok", f"the fullest rank peaks at {peak:.1f} GB; the plan estimates {held:.1f}")
    if names := [name for name in rows[-1] if name.startswith("imbalance/")]:
        yield Finding("ok", ", ".join(f"{name} is {median(name):.2f}" for name in names))
