"""Compare the ways to split a sequence, in real processes: time, and bytes and pairs by rank.

    python tools/bench_context.py [--ranks 2] [--workloads qdecay none] [--window W]

It starts its own ranks, unless torchrun or srun has. They talk over NCCL on GPUs, and gloo on CPUs.
A call is the trainer's, forward plus backward. Methods take turns, and the slowest rank counts.
"""

import argparse
import functools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from attention_workloads import WORKLOADS, workload
from bench_attention import DTYPE, ERROR_LIMIT, ON_GPU, seconds
from counting import CountingMessages
from torch import Tensor

from decay_attention import zigzag_split
from decay_attention.arguments import Inputs
from decay_attention.context.boundaries import Boundaries
from decay_attention.context.method_table import METHODS
from decay_attention.ring import attend
from pretrain.config.training import ParallelConfig
from pretrain.parallel.launch import launched_ranks
from pretrain.parallel.world import connect

Options = argparse.Namespace
Row = dict[str, Any]
COLUMNS = (
    "workload", "documents", "method", "time", "over the ring's", "messages", "MB sent, by rank",
    "million pairs, by rank", "most over mean",
)  # fmt: skip


def compare(options: Options, name: str, documents: int, device: torch.device) -> Iterator[Row]:
    """A row for each method that fits the heads. Every rank gets the same rows."""
    rank, size, n = dist.get_rank(), dist.get_world_size(), options.length
    shape = (n, options.heads, options.head_size, DTYPE, torch.device("cpu"))
    whole = workload(name, *shape, kv_heads=options.kv_heads)
    whole["doc_ids"] = torch.zeros(1, n, dtype=torch.long)
    whole["doc_ids"][0, 1 + torch.randperm(n - 1)[: documents - 1]] = 1
    whole["doc_ids"].cumsum_(1)
    shards = {
        key: zigzag_split(x.detach(), rank, size, min(2, x.ndim - 1)).to(device)
        for key, x in whole.items()
    }
    for key, x in shards.items():
        x.requires_grad_(whole[key].requires_grad)
    inputs = Inputs._make(map(shards.get, Inputs._fields))
    calls = {
        method: functools.partial(
            _step, inputs, method=method, window=options.window,
            boundaries=Boundaries.of(whole["doc_ids"], rank, size, method).to(device),
        )
        for method in METHODS
        if not METHODS[method].obstacle(options.kv_heads, size)
    }  # fmt: skip

    expected, counts = None, {}
    for method, call in calls.items():
        with CountingMessages(device.type) as counting:
            pairs, results = call()
        expected = expected or results  # the ring's
        messages = counting.sends + counting.collectives.total()
        values = (messages, counting.bytes_sent, pairs.sum().item(), _error(results, expected))
        counts[method] = [_by_rank(x, device) for x in values]
    best = dict.fromkeys(calls, math.inf)
    for _ in range(options.rounds):
        for method, call in calls.items():
            _by_rank(0, device)  # so that all start together
            best[method] = min(best[method], max(_by_rank(seconds(call), device)))
    for method, (messages, sent, pairs, errors) in counts.items():
        yield {
            "workload": name, "documents": documents, "method": method,
            "seconds": best[method], "over_ring": best[method] / best["ring"],
            "messages": [*map(int, messages)], "bytes_sent": [*map(int, sent)],
            "pairs": [*map(int, pairs)], "matches_ring": all(x <= ERROR_LIMIT for x in errors),
        }  # fmt: skip


def _step(inputs: Inputs, **options: Any) -> tuple[Tensor, list[Tensor]]:
    """The pairs, then the output and the gradients. q also serves as the output's gradient."""
    result = attend(inputs, ring=dist.group.WORLD, **options)
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    gradients = torch.autograd.grad(result.out, leaves, inputs.q.detach())
    return result.pairs, [result.out.detach(), *gradients]


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    errors = [(x - y).abs().max().float() / y.abs().max().clamp(min=1).float() for x, y in pairs]
    return torch.stack(errors).max().item()


def _by_rank(value: float, device: torch.device) -> list[float]:
    values = torch.zeros(dist.get_world_size(), dtype=torch.float64, device=device)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values.tolist()


def _cells(row: Row) -> list[str]:
    pairs = row["pairs"]
    return [
        row["workload"], str(row["documents"]), row["method"], f"{1000 * row['seconds']:,.1f} ms",
        f"{row['over_ring']:.2f}×", str(max(row["messages"])),
        *(", ".join(f"{x / 1e6:.1f}" for x in values) for values in (row["bytes_sent"], pairs)),
        f"{max(pairs) * len(pairs) / sum(pairs):.2f}×",
    ]  # fmt: skip


def run_rank(options: Options, rendezvous: str = "env://") -> None:
    device = connect(ParallelConfig(), rendezvous)

    def show(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    if not options.json:
        hardware = torch.cuda.get_device_name() if ON_GPU else "CPU"
        show(
            f"{options.ranks} ranks ({hardware}) over {dist.get_backend()}, "
            f"torch {torch.__version__}, {DTYPE}, {options.length:,} tokens, {options.heads} heads "
            f"({options.kv_heads} key/value), d = {options.head_size}, window {options.window}."
        )
        for name, method in METHODS.items():
            if obstacle := method.obstacle(options.kv_heads, options.ranks):
                show(f"{name} is left out: it {obstacle}.")
        show(f"\n| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for name in options.workloads:
        for documents in options.documents:
            for row in compare(options, name, documents, device):
                show(json.dumps(row) if options.json else f"| {' | '.join(_cells(row))} |")
                if not row["matches_ring"]:
                    sys.exit(f"{row['method']} and the ring give different results")
    dist.destroy_process_group()


def _local_rank(rank: int, options: Options, rendezvous: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // options.ranks))
    run_rank(options, rendezvous)


def parse(arguments: list[str], launched: int | None) -> Options:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--ranks", type=int, default=launched or gpus or 2, help="how many to start here")
    add("--workloads", nargs="+", choices=WORKLOADS, default=["qdecay", "none"])
    add("--documents", nargs="+", type=int, default=[1, 16], help="of random lengths, in a row")
    add("--length", type=int, default=65536 if ON_GPU else 8192, help="of the whole sequence")
    add("--heads", type=int, default=16 if ON_GPU else 8)
    add("--kv-heads", type=int, help="as many as --heads, unless given")
    add("--head-size", type=int, default=128 if ON_GPU else 64)
    add("--window", type=int)
    add("--rounds", type=int, default=3, help="the best one counts")
    add("--json", action="store_true", help="print a line of JSON for each row")
    options = parser.parse_args(arguments)
    if options.kv_heads is None:
        options.kv_heads = options.heads
    if any(x < 1 for x in (*vars(options).values(), *options.documents) if type(x) is int):
        parser.error("every number must be at least 1")
    if launched not in (None, options.ranks):
        parser.error(f"the launcher has started {launched} ranks; leave --ranks out")
    if options.ranks < 2 or (not launched and 0 < gpus < options.ranks):
        parser.error("it takes 2 ranks or more, and on GPUs a device for each")
    if options.length % (2 * options.ranks) or max(options.documents) > options.length:
        parser.error(f"--length must be a multiple of {2 * options.ranks}, and hold --documents")
    if options.heads % options.kv_heads:
        parser.error("--kv-heads must divide --heads")
    return options


def main() -> None:
    launched = launched_ranks()
    options = parse(sys.argv[1:], launched)
    if launched:
        run_rank(options)
        return
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        torch.multiprocessing.spawn(_local_rank, (options, rendezvous), options.ranks)


if __name__ == "__main__":
    main()
