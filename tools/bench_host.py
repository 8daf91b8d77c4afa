"""Time the host's share of a micro-batch beside that of transformers' Llama, with no GPU.

    python tools/bench_host.py [--layers 2,12] [--compile default,true] [--profile] [KEY=VALUE ...]

The model is `125m` with tensors so small that their arithmetic takes next to no time. It runs as on
an H100: under DeepSpeed, compiled by Inductor, and with the Triton backend, whose launches stop
once their arguments are bound. Llama is compiled layer by layer. All take turns in one thread, and
each is given its median CPU time. The driver's own time for each launch is not in the figures.
"""

import argparse
import contextlib
import cProfile
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from compile_kernels import compiling_for
from train_peers import llama_step
from train_workloads import one_long_document

from decay_attention import backends
from decay_attention.triton import schedule, tables
from pretrain.config import Config
from pretrain.parallel.imports import importing_frameworks
from pretrain.parallel.world import connect
from pretrain.runs.loading import load_config
from pretrain.training.preflight import preflight

with importing_frameworks():
    from pretrain.parallel.groups import form_groups
    from pretrain.training.trainer import Trainer

CPU, H100 = torch.device("cpu"), 90
TOKENS, MICRO_BATCHES = 8, 8
TINY = (
    "data.tokenizer=bytes model.width=16 model.heads=2 model.head_size=8 model.mlp_width=16 "
    f"train.seq_len={TOKENS} train.micro_batch=2 train.global_batch={2 * MICRO_BATCHES} "
    "attention.backend=triton tracking.gates_every=0 validation.sequences=0"
)
Step = Callable[[], object]


@contextlib.contextmanager
def launches_stopped() -> Iterator[list[Any]]:
    """Make the CPU pass for an H100 whose Triton kernels do nothing. Yield their launches."""

    def skip_compiler(kernel: Any, key: str, signature: Any, device: int, *_: Any) -> object:
        return kernel.device_caches[device][0].setdefault(key, object())

    with (
        compiling_for(H100) as launches,
        mock.patch.object(triton.JITFunction, "_do_compile", skip_compiler),
        mock.patch.object(backends, "architecture", lambda _: H100),
        # So that these few queries are sorted by reach, as those of a real sequence are.
        mock.patch.object(schedule, "SHORTEST_CLASS", TOKENS // 2),
        mock.patch.object(tables, "GRAIN", triton.language.constexpr(TOKENS // 2)),
    ):
        yield launches


def with_compile(config: Config, mode: str) -> Config:
    """Set `train.compile`, where `default` is what a GPU would get."""
    values = {"default": config.compile_mode("cuda"), "true": True, "false": False}
    train = config.train.model_copy(update={"compile": values.get(mode, mode)})
    return config.model_copy(update={"train": train})


def median_milliseconds(steps: dict[Any, Step], repeats: int, launches: list[Any]) -> dict:
    """Return each step's CPU time for one micro-batch."""
    times: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(1 + repeats):
        for name, step in steps.items():
            launches.clear()
            start = time.thread_time()
            step()
            times[name].append(1000 * (time.thread_time() - start) / MICRO_BATCHES)
    return {name: statistics.median(x[1:]) for name, x in times.items()}  # the first compiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", default="2,12")
    parser.add_argument("--compile", default="default", help="of default, layers, true and false")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--profile", action="store_true", help="profile our last model's step")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="of the `125m` preset")
    options = parser.parse_args()
    depths, modes = [int(x) for x in options.layers.split(",")], options.compile.split(",")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # attention writes nothing, so DeepSpeed may skip the updates
    torch.backends.mkldnn.enabled = False  # it takes longer to set up a product than to do it

    with tempfile.TemporaryDirectory() as folder, launches_stopped() as launches:
        keys = [f"data.path={one_long_document(Path(folder))}", f"run_dir={folder}/run"]
        keys += [*TINY.split(), *options.overrides]
        parallel = load_config("125m", keys).parallel
        form_groups(parallel, connect(parallel, f"file://{folder}/rendezvous"))
        steps: dict[tuple[str, int], Step] = {}
        for layers in depths:
            config = load_config("125m", [*keys, f"model.layers={layers}"])
            steps["Llama", layers] = llama_step(preflight(config), CPU, compiled=True)
            for mode in modes:
                steps[mode, layers] = Trainer(preflight(with_compile(config, mode)), CPU).train_step
        times = median_milliseconds(steps, options.repeats, launches)
        if options.profile:
            with cProfile.Profile() as profile:
                steps[modes[-1], depths[-1]]()
            profile.print_stats("cumulative")

    print("| `train.compile` | layers | our ms | Llama's | ratio |\n|---|---|---|---|---|")
    for mode in modes:
        for layers in depths:
            ours, theirs = times[mode, layers], times["Llama", layers]
            print(f"| {mode} | {layers} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}× |")
    for mode in modes if len(depths) > 1 else ():
        slope, base = statistics.linear_regression(depths, [times[mode, x] for x in depths])
        print(f"{mode}: {base:.1f} + {slope:.2f} × layers ms")


if __name__ == "__main__":
    main()
