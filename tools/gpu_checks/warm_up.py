"""Compile on all cores at once what the later sections would each compile on one.

They then find it in Triton's and torch.compile's caches. Nothing is judged here: what fails will
fail again in its own section.
"""

import importlib
import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path

from .runner import Run, describe

_MOST_PROCESSES = 16  # each has a CUDA context, and some a model of two layers
_SECONDS_TO_END = 3


def fill_caches(run: Run) -> None:
    quiet, jobs = run._replace(journal=Path(os.devnull)), {}
    for module in ("steps", "whole_run", "attention", "kernels", "decoding"):  # the slowest first
        try:
            own = list(importlib.import_module(f".{module}", __package__).warm_ups(quiet).items())
        except Exception as error:
            run.report(job=module, seconds=None, note=describe(error))
        else:
            jobs.update(own[:1] if run.small else own)  # the interpreter compiles nothing

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("fork" if run.small else "spawn")
    most, running = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES), {}
    while (jobs or running) and run.seconds_left() > _SECONDS_TO_END:
        for name in list(jobs)[: most - len(running)]:
            process = context.Process(target=_work, args=(jobs.pop(name),))
            process.start()
            running[process.sentinel] = name, process, time.perf_counter()
        for sentinel in wait(running, max(0, run.seconds_left() - _SECONDS_TO_END)):
            name, process, started = running.pop(sentinel)
            process.join()
            note = f"ended with status {process.exitcode}" if process.exitcode else ""
            run.report(job=name, seconds=time.perf_counter() - started, note=note)
    for name, process, _ in running.values():
        process.kill()
        run.report(job=name, seconds=None, note="not finished")
    for name in jobs:
        run.report(job=name, seconds=None, note="not started")
    # torch.compile chose among its kernels by timing them while the jobs shared the GPU.
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        choice.unlink()


def _work(job: Callable[[], object]) -> None:
    job()
    os._exit(0)  # an orderly exit would wait for NCCL's and the data loader's threads
