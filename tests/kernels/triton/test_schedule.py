"""What Triton's schedule visits, and what it asks of the device."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from decay_attention import attention, backends, ring_attention
from decay_attention.arguments import Inputs, causal_block
from decay_attention.triton import schedule as triton_schedule
from decay_attention.triton import schedule_kernels as triton_schedule_kernels
from decay_attention.triton import tables as triton_tables
from decay_attention.triton.tuning import Launch
from tests.kernels.cases import DECAYS, DIFFERENTIABLE, make_inputs
from tests.kernels.test_pruning import group_short_blocks
from tests.ranks import on_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOOLS = Path(__file__).parents[3] / "tools"
Counting = runpy.run_path(str(TOOLS / "counting.py"))["Counting"]


def tiles_by_token(side, tile):
    """For the first head. Every token must have exactly one slot."""
    tokens = side.indices[0, 0, triton_tables.TOKEN.value].cpu()
    slots = (tokens >= 0).nonzero()[:, 0]
    ranked, order = tokens[slots].sort()
    assert ranked.tolist() == list(range(len(slots)))
    return slots[order] // tile


def visited(runs, own, other, launch):
    """[own tokens, other tokens]: how often a kernel visits each pair, and how often unmasked."""
    tiles = tiles_by_token(other, launch.other)
    bounds = runs.tiles[0, 0].cpu()[tiles_by_token(own, launch.own)]
    a, b, c, d = bounds[..., None].unbind(2)
    return ((a <= tiles) & (tiles < d)).sum(1), ((b <= tiles) & (tiles < c)).sum(1)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    cached=st.sampled_from([0, 300, 601]),
    causal=st.booleans(),
    documents=st.sampled_from([0, 3]),
    padding=st.sampled_from([0, 0.002]),
    window=st.sampled_from([None, 129, 700]),
)
def test_every_pair_within_reach_is_visited_once(seed, cached, causal, window, **layout):
    """Rates and exposures vary widely, so each class holds quite different tokens."""
    n, launch = 2000, Launch(32, 16, 8, 1)
    x = make_inputs(n, m=n - cached, heads=1, seed=seed, **layout)
    x["rate"] = 10 ** (2 * torch.rand_like(x["rate"]) - 1.5)
    inputs = Inputs._make(x[name].to(DEVICE) if name in x else None for name in Inputs._fields)
    block = causal_block(inputs, 0.25, 5.0, window)
    if cached and not causal:  # a hop: the cached keys alone
        keys = (None if t is None else t.narrow(min(2, t.ndim - 1), 0, cached) for t in block.keys)
        block, n = block._replace(keys=block.keys._make(keys), causal=False), cached
    with pytest.MonkeyPatch.context() as patch:
        group_short_blocks(patch)
        patch.setattr(triton_schedule_kernels.OWN_TILES, "value", 16 if DEVICE == "cuda" else 64)
        schedule = triton_schedule.Schedule(block, torch.zeros_like(inputs.rate), None)
        queries, keys = schedule.queries, schedule.keys
        by_query = visited(schedule.key_runs(launch), queries, keys, launch)
        by_key = visited(schedule.query_runs(launch), keys, queries, launch)
    assert queries.order.classes > 1 and keys.order.classes > 1

    elapsed = x["clock"][0, 0, cached:, None] - x["clock"][0, 0, :n]
    visible = elapsed >= 0
    if "doc_ids" in x:
        visible &= x["doc_ids"][0, cached:, None] == x["doc_ids"][0, :n]
    if "key_mask" in x:
        visible &= x["key_mask"][0, :n]
    if window:
        position = x.get("key_mask", torch.ones(1, 2000))[0].cumsum(0)
        visible &= position[cached:, None] - position[:n] < window
    ceiling = 0.25 * x["q"][0, 0].norm(dim=1) * x["k"][0, 0, :n][visible.any(0)].norm(dim=1).amax()
    reach = ((ceiling + 5) / x["rate"][0, 0])[:, None]
    needed = visible & (elapsed * x["exposure"][0, 0, :n] <= reach)
    for visits, unmasked in (by_query, [counts.T for counts in by_key]):
        assert visits.max() == 1 and visits[needed].all()
        assert visible[unmasked > 0].all()
        assert layout["documents"] or window or not visits[visible].all()


def test_short_blocks_prune():
    workload = runpy.run_path(str(TOOLS / "attention_workloads.py"))["workload"]
    scheduled_pairs = runpy.run_path(str(TOOLS / "attention_pairs.py"))["scheduled_pairs"]
    inputs = workload("qdecay", 4096, 8, 64, torch.float32, DEVICE)
    shares = scheduled_pairs(inputs, 1e-5).double().mean((1, 2)) / (4096 * 4097 / 2)
    assert 0.3 < shares.min() <= shares.max() <= 0.78


def operations(function, n, decay, window=None):
    """With a window come sinks."""
    small = make_inputs(2, decay=decay, documents=1, dtype=torch.float16, d=64)
    inputs = {
        name: x.new_empty([*x.shape[: min(2, x.ndim - 1)], n, *x.shape[3:]], device="meta")
        for name, x in small.items()
    }
    if window:
        inputs["sinks"] = torch.empty(2, dtype=torch.float16, device="meta")
    d_out = inputs.pop("d_out")
    leaves = [inputs[name].requires_grad_() for name in DIFFERENTIABLE if name in inputs]
    with pytest.MonkeyPatch.context() as patch, Counting("meta") as counting:
        patch.setattr(backends, "architecture", lambda _: 90)
        patch.setattr(InterpretedFunction, "run", JITFunction.run)  # now the one that counts
        torch.autograd.grad(function(**inputs, window=window), leaves, d_out)
    assert counting.launches["key_backward_kernel"] > 0
    # Apart from the work, each gate and the document ids are checked in three operations.
    checked = len(inputs.keys() & {"rate", "exposure", "clock", "doc_ids"})
    assert [counting.launches.pop(x, 0) for x in ("lt", "any", "bitwise_not")] == [checked] * 3
    return counting.totals()


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("n", [100, 2048, 8192, 1 << 20])
@pytest.mark.parametrize("window", [None, 512])
def test_a_call_asks_for_at_most_40_operations_and_no_read(decay, n, window):
    counts = operations(attention, n, decay, window)
    assert counts["launches"] <= 40 and counts["host_reads"] == 0


def ring_operations(sizes, window):
    found = []
    for size in sizes:
        dist.destroy_process_group()
        dist.init_process_group("cpu:fake,meta:fake", rank=1, world_size=size, store=FakeStore())
        found.append(operations(ring_attention, 8192, "gape", window))
    return found


@pytest.mark.parametrize(("window", "hops"), [(None, 7), (20_000, 6)])
def test_a_hop_asks_for_at_most_40_operations_and_three_messages(window, hops):
    """Keys in the forward pass; keys, and their gradients, in the backward pass.

    The window spans five chunks: rank 1 of 8 lends its early one to five ranks, its late to one.
    """
    ((four, eight),) = on_ranks(1, ring_operations, (4, 8), window)
    assert (four["sends"], eight["sends"]) == (3 * 3, 3 * hops)
    assert 0 < eight["launches"] - four["launches"] <= 40 * 4 and four["launches"] <= 40 * 4
    assert eight["collectives"] == eight["host_reads"] == 0
