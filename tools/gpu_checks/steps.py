"""Time real steps of `1.3b`: as it is, with two other settings, and as a compiled Llama.

Nothing is saved, which would take longer than the steps.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
from bench_attention import DEVICE, ON_GPU
from train_peers import llama_step

from pretrain.config import Config
from pretrain.parallel.imports import importing_frameworks
from pretrain.parallel.world import connect
from pretrain.training.preflight import preflight
from pretrain.training.speed import peak_flops, speed

from .presets import briefly, config_of, data_of, pace, rendezvous
from .runner import Run

with importing_frameworks():
    from pretrain.parallel.groups import form_groups
    from pretrain.training.trainer import Trainer


def default(run: Run, *overrides: str) -> None:
    trainer = new_trainer(run, *overrides)
    spec, results, seconds = trainer.spec, [], []
    for _ in range(spec.config.train.steps):
        started = time.perf_counter()
        results.append(trainer.train_step())  # it waits for the device
        seconds.append(time.perf_counter() - started)
        print(f"Step {trainer.step}: loss {results[-1].loss:.4f}, {seconds[-1]:.3f} s.")
    timing, losses = pace(spec.config, seconds), [x.loss for x in results]
    figures = speed(spec, results[-1].pairs, timing["step_seconds"], peak_flops(DEVICE))
    run.report(
        backend=spec.backend,
        compile=spec.config.compile_mode(DEVICE.type),
        recompute=spec.config.train.recompute,
        **timing,
        model_tflops=figures["model_tflops"],
        computed_tflops=figures["computed_tflops"],
        mfu=figures.get("mfu"),
        pairs=statistics.mean(x for name, x in figures.items() if name.startswith("pairs/")),
        memory_gb=results[-1].metrics["memory_gb"],
    )
    finite = all(math.isfinite(x.grad_norm) for x in results)
    run.report(losses=losses, gradients_finite=finite, ok=finite and losses[-1] < losses[0])


def compile_parts(run: Run, *overrides: str) -> None:
    default(run, "train.compile=true", *overrides)


def keep_attention(run: Run, *overrides: str) -> None:
    default(run, "train.recompute=keep_attention", *overrides)


def llama(run: Run, *overrides: str) -> None:
    spec, losses, seconds = preflight(_config(run, *overrides)), [], []
    config, step = spec.config, llama_step(spec, DEVICE, compiled=True)
    for _ in range(config.train.steps):
        started = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - started)
    memory = torch.cuda.max_memory_reserved() / 1e9 if ON_GPU else None
    run.report(**pace(config, seconds), memory_gb=memory, ok=losses[-1] < losses[0])


def warm_ups(run: Run) -> dict[str, Callable[[], object]]:
    data_of(run, packed=False)  # before the jobs, which all read it
    return {
        f"1.3b: {section.__name__}": functools.partial(section, run, *briefly(run))
        for section in (default, compile_parts, keep_attention, llama)
    }


def new_trainer(run: Run, *overrides: str) -> Trainer:
    config = _config(run, *overrides)
    device = connect(config.parallel, rendezvous(config))
    form_groups(config.parallel, device)
    return Trainer(preflight(config), device)


def _config(run: Run, *overrides: str) -> Config:
    data = data_of(run, packed=False)
    return config_of(run, "1.3b", data, "model.encoding=alibi+qdecay", *overrides)
