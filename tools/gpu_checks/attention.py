"""Time attention, forward plus backward, beside the dense kernels and FlexAttention."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from attention_peers import dense_peers, flex
from attention_workloads import workload
from bench_attention import DEVICE, DTYPE, TOLERANCE, seconds, step
from torch import Tensor

from decay_attention import attention

from .cases import Call, Case
from .runner import Run, describe

_SLOW_SECONDS = 0.2  # a side that takes longer is timed in one round only


def lengths(small: bool) -> tuple[int, int, int]:
    return (32, 64, 256) if small else (4096, 16_384, 65_536)


@functools.cache
def inputs_of(small: bool, name: str, n: int) -> dict[str, Tensor]:
    return workload(name, n, *((1, 16) if small else (8, 128)), DTYPE, DEVICE)


def ours(tolerance: float = TOLERANCE) -> Callable[..., Any]:
    return functools.partial(attention, backend="triton", tolerance=tolerance)


def race(run: Run) -> None:
    longest = lengths(run.small)[-1]
    _compare(run, "recall", longest, TOLERANCE)  # what the targets and `plan` need comes first
    _time_packed_rows(run)
    for n in lengths(run.small):
        _compare(run, "qdecay", n, 0.0)
    for n in lengths(run.small):
        _compare(run, "qdecay", n, TOLERANCE)
    for name in ("gape", "alibi", "fox"):
        _compare(run, name, longest, TOLERANCE)


def warm_ups(run: Run) -> dict[str, Callable[[], object]]:
    sides = [("ours", ours(), 0), ("ours, unpruned", ours(0.0), 0)]
    sides += [("flex", flex, index) for index in range(3)]
    return {
        f"attention: {name} at {n:,}": functools.partial(_launch, run.small, function, n)
        for name, function, index in sides
        for n in [lengths(run.small)[index]]
    }


def _launch(small: bool, function: Callable[..., Tensor], n: int) -> None:
    step(function, inputs_of(small, "qdecay", n))


def _compare(run: Run, name: str, n: int, tolerance: float) -> None:
    inputs = inputs_of(run.small, name, n)
    plain = {key: inputs[key] for key in "qkv"}
    dense = {peer: (function, plain) for peer, function in dense_peers(DEVICE).items()}
    sides = {"ours": (ours(tolerance), inputs), **dense}
    if not tolerance:
        sides["flex"] = flex, inputs
    is_judged = name == "recall" or not tolerance
    best, notes = _best_times(sides, rounds=3 if is_judged and not run.small else 1)

    with torch.no_grad():
        pairs = ours(tolerance)(**inputs, return_stats=True)[1].pairs.sum().item()
    _, heads, _, d = inputs["q"].shape
    fastest = min((best[peer] for peer in dense if peer in best), default=None)
    run.report(
        workload=name,
        length=n,
        heads=heads,
        head_size=d,
        tolerance=tolerance,
        pairs=pairs / (heads * n * (n + 1) / 2),
        # As in the trainer's figures: two products a pair, and the backward pass twice the forward.
        computed_tflops=12 * d * pairs / best["ours"] / 1e12,
        **{f"{x}_ms": 1000 * best[x] if x in best else None for x in ("ours", *dense, "flex")},
        faster_than_dense=fastest and fastest / best["ours"],
        faster_than_flex=best["flex"] / best["ours"] if "flex" in best else None,
        note="; ".join(notes),
    )


def _time_packed_rows(run: Run) -> None:
    """Time what the trainer gets for rows of several documents with no decay: `varlen` on a GPU."""
    n, (batch, heads, d) = lengths(run.small)[0], (2, 1, 16) if run.small else (16, 8, 128)
    call = Call(Case("none", d, n, batch, heads, heads, documents=3, stock=True))
    taken = min(seconds(call) for _ in range(3))
    documents = torch.cat([row.bincount() for row in call.inputs.doc_ids])
    pairs = (documents * (documents + 1) // 2).sum().item()
    run.report(
        workload="packed",
        backend=call.backend,
        length=n,
        batch=batch,
        heads=heads,
        head_size=d,
        pairs=pairs / (batch * n * (n + 1) / 2),
        computed_tflops=12 * d * heads * pairs / taken / 1e12,
        ours_ms=1000 * taken,
    )


def _best_times(sides: dict[str, Any], rounds: int) -> tuple[dict[str, float], list[str]]:
    """The sides take turns. Also return why any peer cannot run."""
    best, notes, left = {}, [], dict(sides)
    for _ in range(rounds):
        for side, arguments in list(left.items()):
            try:
                taken = seconds(functools.partial(step, *arguments))
            except Exception as error:
                if side == "ours":
                    raise
                notes.append(f"{side}: {describe(error)}")
                del left[side]
                continue
            best[side] = min(taken, best.get(side, math.inf))
            if taken > _SLOW_SECONDS:
                del left[side]
    return best, notes
