"""From samples to results: one row for each task, length and decoder."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pretrain.config.task_names import HARNESS, LOOKUP_TASKS, parse_task
from pretrain.runs.evaluations import COST, total_cost
from pretrain.runs.rows import Row

from .intervals import Estimate, clustered_mean, mean, mean_by_document, metric_bounds, paired_gain

_BY_HEAD = ("entropy", "needle_mass", "gate", "off", "landmarks", "reach", "pairs")
_EXCERPT = 300  # characters


def summarise(samples: Iterable[Row]) -> Iterator[Row]:
    cells: dict[tuple[Any, ...], dict[int, Row]] = defaultdict(dict)
    for row in samples:
        excerpts = {"prompt": row.get("prompt", "")[-_EXCERPT:]}
        excerpts["answers"] = [answer[:_EXCERPT] for answer in row.get("answers", [])]
        cells[row["task"], row["length"], row["decoder"]][row["index"]] = row | excerpts
    ordered = sorted(cells, key=lambda x: (x[0], x[1] or 0, x[2] != "greedy", x[2]))
    for task, length, decoder in ordered:
        by_index = cells[task, length, decoder]
        rows = [by_index[n] for n in sorted(by_index)]
        head = {"task": task, "length": length, "decoder": decoder}
        ((name, mode),) = parse_task(task)
        if name == HARNESS:
            yield from _harness_results(head, rows)
            continue
        tokens = statistics.fmean(x["prompt_tokens"] for x in rows)
        counts = {"samples": len(rows), "prompt_tokens": tokens}
        if any(row["score"] is None for row in rows):
            yield missing_result(task, length, decoder, "the model's output is not finite") | counts
            continue
        scores, most = [row["score"] for row in rows], 1 if mode == "salience" else 100
        if name == "perplexity":
            documents = [row["document"] for row in rows]
            counts["documents"] = len(set(documents))
            estimate = mean_by_document(scores, documents).within(0, math.inf)
            details = _inside(rows) if mode else _by_position(rows)
            estimate = estimate if mode else estimate.exp()
        elif mode == "inside":
            estimate, details = mean(scores, 0), _inside(rows)
        else:
            estimate, details = mean(scores, 0, most), _recall(rows)
            if name in LOOKUP_TASKS:
                details |= _lookups(rows)
                estimate = clustered_mean(scores, details["questions"])
            greedy = cells.get((task, length, "greedy"), {}) if decoder != "greedy" else {}
            both = [n for n in by_index if greedy.get(n, {}).get("score") is not None]
            if both:
                pairs = [(by_index[n], greedy[n]) for n in both]
                details["gain"] = gain_by_sample(task, pairs)._asdict()
        yield head | estimate._asdict() | counts | details | _stated_cost(rows)


def _stated_cost(rows: Sequence[Row]) -> Row:
    """The total cost as a result has it, with the pairs as a share."""
    cost = total_cost(rows).get(COST, {})
    if "causal_pairs" in cost:
        cost["pairs"] = cost.pop("computed_pairs") / cost.pop("causal_pairs")
    return {COST: {name: float(f"{x:.5g}") for name, x in cost.items()}} if cost else {}


def gain_by_sample(task: str, pairs: Sequence[tuple[Row, Row]]) -> Estimate:
    """The mean of the first sample's score less the second's. Perplexity's samples hold losses."""
    ours, theirs = ([pair[n]["score"] for pair in pairs] for n in (0, 1))
    gains = [x - y for x, y in zip(ours, theirs, strict=True)]
    if task.partition(":")[0] == "perplexity":
        # Before format version 3 no sample named its document, so all may be of one.
        documents = [(y | x).get("document", 0) for x, y in pairs]
        return mean_by_document(gains, documents)
    if (mode := task.rpartition(":")[2]) in ("likelihood", "inside"):  # which never tie by luck
        return mean(gains).within(-100, 100)
    questions = sum(len(x.get("right", ())) for x, _ in pairs)
    return paired_gain(ours, theirs, 1 if mode == "salience" else 100, questions)


def missing_result(task: str, length: int | None, decoder: str, reason: str) -> Row:
    """A result with no score, and the reason why."""
    head = {"task": task, "length": length, "decoder": decoder}
    return head | dict.fromkeys(Estimate._fields) | {"missing": reason}


def _by_position(rows: list[Row]) -> Row:
    losses = {
        x: statistics.fmean(row["by_position"][x] or 0 for row in rows)
        for x in rows[0]["by_position"]
    }
    return {"by_position": {position: math.exp(min(x, 700)) for position, x in losses.items()}}


def _recall(rows: list[Row]) -> Row:
    details: Row = {"example": {name: rows[0][name] for name in ("prompt", "answers", "output")}}
    if "depth" in rows[0]:
        details["by_depth"] = {
            str(depth): statistics.fmean(row["score"] for row in rows if row["depth"] == depth)
            for depth in sorted({row["depth"] for row in rows})
        }
    if "rank" in rows[0]:
        ranks = [row["rank"] for row in rows]
        details["median_rank"] = statistics.median(ranks)
        details["top_8"] = statistics.fmean(rank <= 8 for rank in ranks)
    if "log_probability" in rows[0]:
        logs = [row["log_probability"] for row in rows]
        details["log_probability"] = None if None in logs else statistics.fmean(logs)
    return details


def _lookups(rows: list[Row]) -> Row:
    by_depth = defaultdict(list)
    for row in rows:
        for depth, right in zip(row["depths"], row["right"], strict=True):
            by_depth[round(depth, 1)].append(100 * right)
    return {
        "questions": sum(map(len, by_depth.values())),
        "chance": statistics.fmean(row["chance"] for row in rows),
        "by_depth": {str(x): statistics.fmean(by_depth[x]) for x in sorted(by_depth)},
    }


def _inside(rows: list[Row]) -> Row:
    means = {
        name: np.mean(np.array(found, float), 0).round(5).tolist()
        for name in _BY_HEAD
        if (found := [row[name] for row in rows if name in row])
    }
    return means | {name: rows[0][name] for name in ("maps", "tokens") if name in rows[0]}


def _harness_results(head: Row, rows: list[Row]) -> Iterator[Row]:
    if "missing" in rows[-1]:
        yield missing_result(head["task"], head["length"], head["decoder"], rows[-1]["missing"])
    samples = [row for row in rows if "metrics" not in row]
    generation = rows[-1].get("generation", {})
    for name, values in rows[-1].get("metrics", {}).items():
        (task, metric, *_), estimate = name.split("/"), Estimate(*values)
        estimate = estimate.within(*metric_bounds(metric, estimate.score or 0))
        # A group has no samples, and names the settings of all its tasks.
        own = [x for x in samples if x["subtask"] == task]
        used = {k: v for k, v in generation.items() if k == task or not own}
        lengths = [x["prompt_tokens"] for x in own or samples]
        counts = {"samples": len(lengths), "longest_prompt": max(lengths, default=0)}
        details = {"generation": used} if used else {}
        details |= {x: rows[-1][x] for x in ("fewshot_seed",) if x in rows[-1]}
        details |= _stated_cost(rows[-1:])
        yield head | {"task": f"{HARNESS}:{name}"} | estimate._asdict() | counts | details
