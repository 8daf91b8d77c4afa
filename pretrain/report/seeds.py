"""Average a task's scores, or its paired differences, over the seeds of an experiment."""

import math
from collections.abc import Sequence

from pretrain.config.task_names import HARNESS, parse_task
from pretrain.evaluation.intervals import Estimate, metric_bounds, over_seeds
from pretrain.runs.rows import Row

_BEST = {"recall": 100, "salience": 1}


def kind_of(task: str) -> str:
    """What a task measures: recall, salience, perplexity, inside, or `HARNESS`."""
    if task.startswith(f"{HARNESS}:"):
        return HARNESS
    try:
        name, mode = parse_task(task)[0]
    except ValueError:
        return "recall"
    return mode if mode in ("salience", "inside") else name if name == "perplexity" else "recall"


def mean_score(task: str, results: Sequence[Row]) -> Estimate:
    """The mean of one result for each seed, with an interval inside the task's range."""
    kind = kind_of(task)
    bounds = float(kind == "perplexity"), _BEST.get(kind, math.inf)
    if kind == HARNESS:
        bounds = metric_bounds(task.split("/")[1], max(row["score"] for row in results))
    return over_seeds([Estimate(x["score"], x["low"], x["high"]) for x in results], *bounds)


def mean_gain(task: str, gains: Sequence[Estimate]) -> Estimate:
    """The mean of one `gain_by_sample` for each seed. For perplexity it is a ratio."""
    most = _BEST.get(kind := kind_of(task), math.inf)
    estimate = over_seeds(gains, -most, most)
    return estimate.exp() if kind == "perplexity" else estimate
