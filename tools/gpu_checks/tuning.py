"""Try the stored table's candidates, and write a table with those that are right and faster."""

import multiprocessing
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import compile_kernels
import torch
from bench_attention import DEVICE, seconds

from decay_attention import backends
from decay_attention.triton import tuning as triton_tuning
from decay_attention.triton.tuning import Launch, Tuning, overridden

from .cases import ERROR_LIMIT, Call, Case, error, same_bits
from .report import TILES
from .runner import Run, UnavailableError, describe

# The head size and the gates. What the presets use comes first, in case time runs out.
_ENTRIES = [(d, gates) for gates in ("rate", "exposure", "clock", "none") for d in (128, 64)]
_WORKLOADS = {"rate": "qdecay", "exposure": "gape", "clock": "fox", "none": "none"}
LEAST_GAIN = 1.02  # of a whole forward and backward pass; less may be noise
_SECONDS_TO_END = 5


class Entry(NamedTuple):
    name: str
    architecture: int
    checked: list[Case]
    timed: Case
    current: Tuning
    candidates: list[tuple[str, Launch]]  # each with its kernel's name


class Trial:
    """Holds one entry's inputs, and their results in float64."""

    def __init__(self, entry: Entry) -> None:
        self._current, self._timed = entry.current, Call(entry.timed)
        self._checked = [(call, call.exact()) for call in map(Call, entry.checked)]

    def judge(self, tuning: Tuning) -> dict[str, Any]:
        worst = 0.0
        with overridden(tuning):
            for call, exact in self._checked:
                found = call()
                worst = max(error(found, exact), worst)  # in this order, it keeps a NaN
                if not worst <= ERROR_LIMIT:
                    return _findings("differs from float64", worst)
                if not same_bits(found, call()):
                    return _findings("gives other bits the second time", worst)
        turns = [[self._seconds(x) for x in (self._current, tuning)] for _ in range(3)]
        before, after = map(min, zip(*turns, strict=True))
        verdict = "faster" if before / after >= LEAST_GAIN else "no faster"
        return _findings(verdict, worst, before / after)

    def _seconds(self, tuning: Tuning) -> float:
        with overridden(tuning):
            return seconds(self._timed)


def tune(run: Run) -> None:
    entries, winners = list(_entries(run.small)), {}
    if os.environ.get(triton_tuning.VARIABLE):  # an earlier tuning's gains must not be lost
        winners = dict(triton_tuning.table())
    jobs = [(entry, *candidate) for entry in entries for candidate in entry.candidates]
    # These processes only compile. Two cores stay free for the timing that goes on meanwhile.
    size = max(1, min(len(os.sched_getaffinity(0)) - 2, len(jobs), 32))
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, hidden):
        pool = multiprocessing.get_context("spawn").Pool(size)
    with pool:
        compiling = iter([pool.apply_async(_compile, job) for job in jobs])
        for entry in entries:
            if run.seconds_left() < _SECONDS_TO_END:
                run.report(entry=entry.name, verdict="no time left")
                continue
            if winner := choose(run, entry, compiling):
                winners[entry.name] = winner
            triton_tuning.write_table(partial := run.out / f"{TILES}.partial", winners)
            partial.replace(run.out / TILES)


def choose(run: Run, entry: Entry, compiling: Iterator[Any]) -> Tuning | None:
    """Try each candidate in its kernel's place, then the best of each kernel together."""
    trial, faster = Trial(entry), []
    for (kernel, launch), compiled in zip(entry.candidates, compiling, strict=False):
        print(f"Trying {launch} for {kernel} of {entry.name}.")  # in case it crashes
        findings = _try(run, trial, entry.current._replace(**{kernel: launch}), compiled)
        run.report(entry=entry.name, kernel=kernel, launch=launch, **findings)
        if findings["verdict"] == "faster":
            faster.append((findings["speed_up"], kernel, launch))
    if not faster:
        return None
    best = entry.current._replace(**{kernel: launch for _, kernel, launch in sorted(faster)})
    findings = trial.judge(best)
    if kept := findings["verdict"] == "faster":
        findings["verdict"] = "kept"
    run.report(entry=entry.name, kernel="the best together", launch=None, **findings)
    return best if kept else None


def _entries(small: bool) -> Iterator[Entry]:
    architecture = 90 if small else backends.architecture(DEVICE)
    if architecture not in compile_kernels.SHARED_KB:
        raise UnavailableError(f"tools/compile_kernels.py does not know sm_{architecture}")
    for d, gates in _ENTRIES[1:2] if small else _ENTRIES:
        name = triton_tuning.entry_name(architecture, d, gates)
        current, listed = triton_tuning.table()[name], triton_tuning.candidates(name).items()
        candidates = [
            (k, x) for k, launches in listed for x in launches if x != getattr(current, k)
        ]
        timed = Case(_WORKLOADS[gates], d, 16_384, batch=2, heads=8, kv_heads=8, documents=2)
        # A ring's hops have their own versions of the kernels, which add to earlier results.
        checked = [timed._replace(length=4200), timed._replace(length=2104, kv_heads=4, ring=2)]
        if small:
            checked = [timed := Case(timed.workload, d, 200, heads=1, kv_heads=1)]
            # The second is sure to fit, so that one is always run.
            candidates = [candidates[0], ("forward", current.forward._replace(other=32))]
        yield Entry(name, architecture, checked, timed, current, candidates)


def _try(run: Run, trial: Trial, tuning: Tuning, compiled: Any) -> dict[str, Any]:
    # Not all of the time: a process that the compiler has crashed never answers.
    compiled.wait(max(0, run.seconds_left() - _SECONDS_TO_END) * 2 / 3)
    if not compiled.ready() or run.seconds_left() < _SECONDS_TO_END:
        return _findings("no time left")
    if problems := compiled.get():
        return _findings(problems)
    return trial.judge(tuning)


def _compile(entry: Entry, name: str, launch: Launch) -> str:
    """Fill Triton's cache for a trial. Return what the compiler's report has against it."""
    try:
        with (
            overridden(entry.current._replace(**{name: launch})),
            compile_kernels.compiling_for(entry.architecture) as compiled,
        ):
            for case in entry.checked:
                Call(case, torch.device("cpu"))()
        versions = {x.hash: (x, options) for x, options in compiled if x.name == f"{name}_kernel"}
        usages = [compile_kernels.usage_of(name, *version) for version in versions.values()]
    except Exception as failure:
        return describe(failure)
    target = compile_kernels.Case(entry.architecture, "bfloat16", entry.timed.head_size, "")
    # Whether serialised products cost more than the tile gains is for the timing to say.
    found = (compile_kernels.problems(target, x._replace(serialised=False)) for x in usages)
    return "; ".join(sorted(set().union(*found)))


def _findings(
    verdict: str, worst: float | None = None, speed_up: float | None = None
) -> dict[str, Any]:
    return {"error": worst, "speed_up": speed_up, "verdict": verdict}
