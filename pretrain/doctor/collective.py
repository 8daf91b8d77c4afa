"""Whether ranks can reach each other, and split a sequence's attention by each method."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch
import torch.distributed as dist

from decay_attention import ring_attention, zigzag_split
from pretrain.config import Config
from pretrain.config.training import ContextMethod, ParallelConfig
from pretrain.errors import Failure, RankError
from pretrain.parallel.failure import explain
from pretrain.parallel.launch import start_ranks
from pretrain.parallel.watchdog import Watchdog
from pretrain.parallel.world import Channel, check_devices, connect
from pretrain.processes import tell_parent

from .attention import TOLERANCE, random_inputs, relative_errors
from .finding import Finding

_SECONDS_ALLOWED = 300
_REMEDY = "run again with NCCL_DEBUG=INFO; NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names a network"


def check(_: Config) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            start_ranks(torch.cuda.device_count() or 2, _serve, folder)
        except RankError as error:
            yield Finding("FAIL", str(error).rpartition("\n")[2], _REMEDY)
            return
        yield from map(Finding._make, json.loads(Path(folder, "findings").read_bytes()))


def examine_ranks(device: torch.device) -> list[Finding]:
    """Return findings on an all-reduce and each way to split a sequence. All ranks call this."""
    check_devices(Channel(ParallelConfig()), device)  # a run needs gloo on GPUs too
    return [_all_reduce(device), *_context_methods(device)]


def _all_reduce(device: torch.device) -> Finding:
    ranks, times = dist.get_world_size(), []
    values = torch.empty(1 << (26 if device.type == "cuda" else 22), device=device)
    for _ in range(5):
        values.fill_(dist.get_rank())
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    tried = (
        f"an all-reduce of {values.nbytes >> 20} MiB over {ranks} ranks, by {dist.get_backend()}"
    )
    if (values != ranks * (ranks - 1) / 2).any():
        return Finding("FAIL", f"{tried}, gives a wrong sum", _REMEDY)
    bandwidth = 2 * (ranks - 1) / ranks * values.nbytes / min(times)
    return Finding("ok", f"{tried}: {bandwidth / 1e9:.2f} GB/s of bus bandwidth")


def _context_methods(device: torch.device) -> Iterator[Finding]:
    """Yield a finding for each context method: its error against one device in float64."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    tokens = 2 * 37 * ranks
    inputs, d_out = random_inputs(getattr(torch, dtype), 64, device.type, tokens, kv_heads=ranks)

    def shard(whole: torch.Tensor) -> torch.Tensor:
        return zigzag_split(whole, rank, ranks, dim=min(2, whole.ndim - 1))

    for method in get_args(ContextMethod):
        split = functools.partial(ring_attention, method=method)
        error = relative_errors(split, inputs, d_out, shard).max()
        dist.all_reduce(error, dist.ReduceOp.MAX)
        text = f"{method} over {ranks} ranks in {dtype}: output and gradients off by {error:.0e}"
        remedy = f"do not train with parallel.context_method={method}; please report this"
        yield Finding("FAIL", text, remedy) if error > TOLERANCE[dtype] else Finding("ok", text)


def _serve(rendezvous: str, folder: str) -> None:
    def end(failure: Failure) -> None:
        tell_parent(failure)
        os._exit(1)

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    hung = Failure(1, f"a collective did not end within {_SECONDS_ALLOWED} s")
    Watchdog(Path(folder), rank, ranks, lambda _: end(hung)).allow(_SECONDS_ALLOWED)
    try:
        findings = examine_ranks(connect(ParallelConfig(), rendezvous))
        if rank == 0:
            Path(folder, "findings").write_text(json.dumps(findings))
        dist.barrier()
    except Exception as error:
        end(explain(error, rank))
    os._exit(0)  # unloading torch would take a second
