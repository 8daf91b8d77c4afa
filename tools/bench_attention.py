"""Check decay attention against float64, then time it beside every peer present.

    python tools/bench_attention.py [--sections schedule pruned shorter unpruned growth decoding]

It needs only torch and triton, and runs from a bare checkout. Times are forward plus backward,
schedule included, except in `decoding`. They are on all cores or on one GPU, and the sides of a
ratio take turns.
"""

import argparse
import functools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from attention_peers import dense_peers, flex
from attention_workloads import STANDARD, WORKLOADS, workload
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))
from attention_steps import Steps

from decay_attention import attention
from decay_attention.block import for_heads

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
ERROR_LIMIT = 2e-2 if ON_GPU else 2e-5
TOLERANCE = 1e-5
# At 64K on the CPU, by workload and by the query heads that share a key/value head.
DECODING_TARGETS = {("qdecay", 1): 3, ("qdecay", 4): 3, ("alibi", 1): 8, ("gape", 1): 5}
Options = argparse.Namespace
Rows = Iterator[list[str]]
# What is timed, by workload and by who computes it: a function and its inputs.
Sides = dict[tuple[str, str], tuple[Callable[..., Tensor], dict[str, Tensor]]]


def inputs_of(
    options: Options, name: str, n: int, heads: int | None = None, dtype: torch.dtype = DTYPE
) -> dict[str, Tensor]:
    return workload(name, n, heads or options.heads, options.head_size, dtype, DEVICE)


def step(function: Callable[..., Tensor], inputs: dict[str, Tensor]) -> list[Tensor]:
    """One forward and backward pass. v, being random, also serves as the output's gradient."""
    out = function(**inputs)
    leaves = [x for x in inputs.values() if x.requires_grad]
    d_out = for_heads(inputs["v"].detach(), out.shape[1])
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]


def seconds(work: Callable[[], object]) -> float:
    # A GPU needs a first call to compile, and then a queue long enough to hide its start.
    calls = 5 if ON_GPU else 1
    if ON_GPU:
        work()
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def dense_sides(q: Tensor, heads: int) -> Sides:
    """The peers that have no bias, on `heads` heads of random, contiguous inputs like `q`."""
    inputs = workload("none", q.shape[2], heads, q.shape[3], q.dtype, q.device, batch=len(q))
    return {("dense", name): (peer, inputs) for name, peer in dense_peers(q.device).items()}


def best_times(sides: Sides, heads: int, rounds: int) -> dict[tuple[str, str], float]:
    """Time the sides in turn. Return each one's best time, scaled to `heads` heads."""
    best = dict.fromkeys(sides, math.inf)
    for _ in range(rounds):
        for side in list(best):
            function, inputs = sides[side]
            try:
                taken = seconds(functools.partial(step, function, inputs))
            except Exception as error:
                if side[1] == "ours":
                    raise
                print(f"{side[1]} cannot run here: {error!r:.200}", file=sys.stderr)
                del best[side]
                continue
            best[side] = min(best[side], taken * heads / inputs["q"].shape[1])
    return best


def race(
    options: Options,
    names: Iterable[str],
    n: int,
    tolerance: float,
    rounds: int,
    dtype: torch.dtype = DTYPE,
) -> Iterator[tuple[str, float, dict[str, float]]]:
    """Yield each workload, our best time, and the peers' best times for as many heads."""
    sides: Sides = {}
    for name in names:
        inputs = inputs_of(options, name, n, dtype=dtype)
        sides[name, "ours"] = functools.partial(attention, tolerance=tolerance), inputs
        if ON_GPU and not tolerance and name in options.flex:
            sides[name, "flex"] = flex, inputs
    peer_heads = (
        options.heads if n <= options.length // 4 else min(options.peer_heads, options.heads)
    )
    best = best_times(dense_sides(inputs["q"], peer_heads) | sides, options.heads, rounds)
    for name in names:
        peers = {who: x for (kind, who), x in best.items() if kind in ("dense", name)}
        yield name, peers.pop("ours"), peers


def check(options: Options) -> Rows:
    """The greatest error in the output or any gradient, relative to its greatest value."""
    yield ["workload", "length", "error", "limit"]
    # Enough for Triton to group tokens, and for the CPU backend to use tiles.
    n, heads = (8500, 2) if ON_GPU else (2100, options.heads)
    n = min(options.length, n)
    for name in WORKLOADS:
        inputs = inputs_of(options, name, n, heads)
        doubled = {
            key: x.detach().double().requires_grad_(x.requires_grad) for key, x in inputs.items()
        }
        expected = step(functools.partial(attention, backend="reference"), doubled)
        pairs = zip(step(attention, inputs), expected, strict=True)
        errors = [(x - y).abs().max() / y.abs().max().clamp(min=1) for x, y in pairs]
        error = torch.stack(errors).max().item()
        yield [name, f"{n:,}", f"{error:.1e}", f"{ERROR_LIMIT:.0e}"]
        if not error <= ERROR_LIMIT:
            sys.exit(f"{name} does not match float64, so nothing was timed")


def schedule(options: Options) -> Rows:
    """Pairs in the tiles that Triton's sm_90 kernels visit, as a share of the causal triangle."""
    from attention_pairs import scheduled_pairs

    yield ["workload", "length", "ring", "forward", "backward, queries", "backward, keys"]
    n = options.length
    cases = [(name, n, 1) for name in STANDARD] + [("qdecay", n // 16, 1), ("qdecay", n, 8)]
    for name, length, ring in cases:
        pairs = scheduled_pairs(inputs_of(options, name, length), TOLERANCE, ring)
        yield [name, f"{length:,}", str(ring), *(_share(x, length) for x in pairs)]


def pruned(options: Options) -> Rows:
    """At the default tolerance, beside causal attention with no bias."""
    yield ["workload", "length", "pairs", "ours", "peers", "faster than the best by"]
    n = options.length
    for name, ours, peers in race(options, STANDARD, n, TOLERANCE, options.rounds):
        with torch.no_grad():
            pairs = attention(**inputs_of(options, name, n), return_stats=True)[1].pairs
        ratio = min(peers.values(), default=math.nan) / ours
        yield [name, f"{n:,}", _share(pairs, n), _time(ours), _times(peers), f"{ratio:.1f}×"]


def shorter(options: Options) -> Rows:
    """`qdecay` at lengths where less has faded, beside causal attention with no bias."""
    yield ["length", "dtype", "ours", "peers", "faster than the best by"]
    cases = [(128, DTYPE, 30), (16, DTYPE, 8), (4, DTYPE, 2)]
    cases += [(16, torch.bfloat16, 2), (4, torch.bfloat16, 1)] * (not ON_GPU)
    for divisor, dtype, rounds in cases:
        n = max(1, options.length // divisor)
        ((_, ours, peers),) = race(options, ["qdecay"], n, TOLERANCE, rounds, dtype)
        ratio = min(peers.values(), default=math.nan) / ours
        yield [f"{n:,}", str(dtype), _time(ours), _times(peers), f"{ratio:.2f}×"]


def unpruned(options: Options) -> Rows:
    """With nothing pruned. Only flex has the same bias; the other peers have none."""
    yield ["workload", "length", "tolerance", "ours", "peers", "our time over theirs"]
    n = options.length
    cases = [(STANDARD, length, 0.0) for length in ((n // 16, n // 4, n) if ON_GPU else [n // 16])]
    for names, length, tolerance in [*cases, (("rate0",), n // 4, TOLERANCE)]:
        rounds = options.rounds * (3 if length == n // 16 else 1)
        for name, ours, peers in race(options, names, length, tolerance, rounds):
            ratios = ", ".join(f"{peer} {ours / x:.2f}×" for peer, x in peers.items())
            yield [name, f"{length:,}", f"{tolerance:g}", _time(ours), _times(peers), ratios]


def growth(options: Options) -> Rows:
    """`alibi` at four times the length. Memory is the peak of a fresh process, with the inputs."""
    yield ["length", "time", "memory", "time, relative", "memory, relative"]
    lengths = options.length, 4 * options.length
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = [[pool.apply(_alone, (options, n)) for n in lengths] for _ in range(options.rounds)]
    costs = torch.tensor(runs, dtype=torch.float64).amin(0)
    for n, cost, relative in zip(lengths, costs.tolist(), (costs / costs[0]).tolist(), strict=True):
        yield [
            f"{n:,}",
            _time(cost[0]),
            f"{cost[1] / 1e9:.2f} GB",
            *(f"{x:.2f}×" for x in relative),
        ]


def decoding(options: Options) -> Rows:
    """Attention for one new token, the mean of 256, beside SDPA with no bias."""
    yield ["workload", "kv heads", "error", "keys read", "ours", "sdpa", "faster by", "target"]
    n, heads = options.length, options.heads
    cases = [(name, heads, False) for name in (*STANDARD, "rate0")]
    if heads % 4 == 0 and heads > 4:
        cases += [
            (name, heads // 4, dealt) for name in ("qdecay", "alibi") for dealt in (False, True)
        ]
    for name, kv_heads, dealt in cases:
        inputs = workload(name, n, heads, options.head_size, DTYPE, DEVICE, kv_heads=kv_heads)
        if dealt:  # each group gets a gentle slope, as with model.slope_order=balanced
            inputs["rate"] = inputs["rate"].unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)
        steps = Steps(inputs, 256)
        error, share = steps.error(), steps.share_read()
        if not error <= ERROR_LIMIT:
            sys.exit(f"a decoding step of {name} does not match float64, so it was not timed")
        rounds = [steps.seconds() for _ in range(options.rounds)]
        ours, sdpa = (min(times) for times in zip(*rounds, strict=True))
        judged = n == 65_536 and not ON_GPU
        target = DECODING_TARGETS.get((name, heads // kv_heads)) if judged else None
        yield [
            name + ", slopes dealt out" * dealt,
            str(kv_heads),
            f"{error:.1e}",
            f"{share:.1%}",
            *map(_time, (ours, sdpa)),
            f"{sdpa / ours:.1f}×",
            f"{target}× {'met' if sdpa / ours >= target else 'MISSED'}" if target else "",
        ]


def _alone(options: Options, n: int) -> tuple[float, int]:
    before = _peak_bytes()
    taken = seconds(functools.partial(step, attention, inputs_of(options, "alibi", n)))
    return taken, _peak_bytes() - before


def _peak_bytes() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    # Not getrusage, whose peak a new process inherits from its parent.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _share(pairs: Tensor, n: int) -> str:
    return f"{pairs.double().mean().item() / (n * (n + 1) / 2):.1%}"


def _time(taken: float) -> str:
    return f"{taken:.2f} s" if taken >= 1 else f"{1000 * taken:.2f} ms"


def _times(peers: dict[str, float]) -> str:
    return ", ".join(f"{peer} {_time(taken)}" for peer, taken in peers.items())


def main() -> None:
    sections = {x.__name__: x for x in (schedule, pruned, shorter, unpruned, growth, decoding)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--sections", nargs="*", choices=sections, default=list(sections), help="after the check")
    add("--length", type=int, default=65536, help="the other lengths follow from this one")
    add("--heads", type=int, default=8)
    add("--head-size", type=int, default=128 if ON_GPU else 64)
    add("--peer-heads", type=int, help="time dense peers on this many heads at the full length")
    add("--rounds", type=int, default=3 if ON_GPU else 1, help="the best one counts")
    add("--flex", nargs="*", choices=STANDARD, default=["qdecay", "fox"], help="each one compiles")
    options = parser.parse_args()
    if not ON_GPU:  # for the schedule's kernels; Triton reads it when it is imported
        os.environ["TRITON_INTERPRET"] = "1"
    # The fused backward pass gives each thread whole heads.
    options.peer_heads = options.peer_heads or (
        options.heads if ON_GPU else torch.get_num_threads()
    )
    if (
        min(
            options.heads,
            options.head_size,
            options.peer_heads,
            options.rounds,
            options.length // 16,
        )
        < 1
    ):
        parser.error("--length must be at least 16, and the other numbers at least 1")

    hardware = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, {DTYPE}, batch 1,", end=" ")
    print(f"{options.heads} heads, d = {options.head_size}.")
    if options.peer_heads < options.heads and "pruned" in options.sections:
        print(
            f"At {options.length:,}, peers run {options.peer_heads} heads; their time is scaled up."
        )
    for section in (check, *(sections[name] for name in options.sections)):
        print(f"\n{section.__name__}: {section.__doc__}\n")
        for index, row in enumerate(section(options)):
            print("|", " | ".join(f"{cell:10}" for cell in row), "|", flush=True)
            if index == 0:
                print("|" + "|".join("-" * (2 + max(10, len(cell))) for cell in row) + "|")


if __name__ == "__main__":
    main()
