"""Check a decoding step against float64, and time it beside SDPA with no bias."""

import functools
from collections.abc import Callable

import torch
from attention_steps import Steps
from attention_workloads import STANDARD, workload
from bench_attention import DEVICE, ON_GPU

from .cases import ERROR_LIMIT
from .runner import Run, describe


def race(run: Run) -> None:
    for name, kv_heads in _cases(run.small):
        steps = _steps(run.small, name, kv_heads, 512 if run.small else 65_536)
        error, share = steps.error(), steps.share_read()
        steps.seconds()  # SDPA may plan anew for each length
        ours, sdpa = steps.seconds()
        graphed, note = None, ""
        try:
            if ON_GPU:  # a capture fails if the host reads anything
                graphed = steps.graph_seconds(steps.ours), steps.graph_seconds(steps.sdpa)
        except RuntimeError as failure:
            note = describe(failure)
        run.report(
            workload=name,
            length=steps.lengths[-1],
            heads=steps.inputs["q"].shape[1],
            kv_heads=kv_heads,
            keys_read=share,
            ours_ms=1000 * ours,
            sdpa_ms=1000 * sdpa,
            faster_than_sdpa=sdpa / ours,
            in_a_graph_ms=graphed and 1000 * graphed[0],
            faster_in_a_graph=graphed and graphed[1] / graphed[0],
            error=error,
            limit=ERROR_LIMIT,
            ok=error <= ERROR_LIMIT and not note,
            note=note,
        )


def warm_ups(run: Run) -> dict[str, Callable[[], object]]:
    return {"decoding": functools.partial(_launch, run.small)}


def _cases(small: bool) -> list[tuple[str, int]]:
    if small:
        return [("gape", 2), ("fox", 1)]
    return [*((name, 8) for name in STANDARD), ("qdecay", 2)]


def _steps(small: bool, name: str, kv_heads: int, n: int) -> Steps:
    heads, d, count = (2, 16, 2) if small else (8, 128, 32)
    inputs = workload(name, n, heads, d, torch.bfloat16, DEVICE, kv_heads=kv_heads)
    return Steps(inputs, count, "triton")


def _launch(small: bool) -> None:
    for name, kv_heads in _cases(small):
        _steps(small, name, kv_heads, 256).error()
