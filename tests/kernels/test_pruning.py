"""Pruning against float64, on inputs chosen to break its bound."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from decay_attention import attention, ring_attention
from decay_attention.cpu import backend as cpu_backend
from decay_attention.triton import schedule as triton_schedule
from tests.kernels.cases import FAST, assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import shard
from tests.ranks import on_ranks

N = 900


def group_short_blocks(patch):
    """Triton's grouped path, at lengths that the interpreter can manage."""
    patch.setattr(triton_schedule, "SHORTEST_CLASS", 256)
    patch.setattr(triton_schedule, "SHORTEST_EXPOSED", 128)


@pytest.fixture(params=["cpu", "triton", "triton grouped"])
def backend(request, monkeypatch):
    if request.param == "triton grouped":
        group_short_blocks(monkeypatch)
    return request.param.split()[0]


def decaying(n=N, decay="alibi", heads=1, **options):
    """Inputs whose rows reach back 20 to 200 keys."""
    inputs = make_inputs(n, decay=decay, heads=heads, **options)
    inputs["rate"] = 0.2 + torch.rand_like(inputs["rate"])
    if "exposure" in inputs:
        inputs["exposure"] = 0.8 + 0.2 * inputs["exposure"]
    return inputs


def huge_far_key(n=N):
    """Key 5 outweighs the decay for one query near the end, which it alone can see."""
    inputs = decaying(n)
    inputs["q"][..., 0] = 0
    inputs["q"][0, 0, -7, 0], inputs["rate"][0, 0, -7] = 4, 0.25
    inputs["k"][0, 0, 5, 0] = 0.25 * n + 10
    assert (exact(inputs)["out"][0, 0, -7] - inputs["v"][0, 0, 5]).abs().max() < 0.1
    return inputs


def landmarks(n=N):
    inputs = decaying(n, "gape", heads=2)
    inputs["exposure"][..., 3::41] = 1e-4
    inputs["exposure"][..., 7::97] = 0
    return inputs


def rates_of_zero(n=N):
    inputs = decaying(n)
    inputs["rate"][..., 300::53] = 0
    inputs["rate"][..., -2] = -0.0
    return inputs


def clock_that_jumps_and_stops(n=N):
    inputs = decaying(n, "fox")
    ticks = torch.rand(1, 1, n, dtype=torch.float64)
    ticks[..., n // 3 : 5 * n // 6] = 0
    ticks[..., [40, 128, n - 50]] = 1e4
    return inputs | {"clock": 1e9 + ticks.cumsum(-1)}


def documents(n=N):
    inputs = rates_of_zero(n)
    return inputs | {
        "doc_ids": torch.bucketize(torch.arange(n), torch.tensor([127, 128, 700]))[None]
    }


def padding(n=N):
    """Padded queries have no diagonal entry to bound their row with, and padded keys are huge."""
    inputs = decaying(n, "all", padding=0.2)
    inputs["key_mask"][0, n // 2 : n // 2 + 150] = False
    inputs["k"][:, :, ~inputs["key_mask"][0]] *= 100
    return inputs


def cached_queries():
    inputs = decaying(1300, "all", m=200, heads=2)
    inputs["rate"][..., ::30] = 0
    inputs["exposure"][..., 11] = 0
    return inputs


def everything(n=N):
    inputs = make_inputs(n, batch=2, heads=2, documents=1, padding=0.05, rate=2, seed=3)
    inputs["exposure"] = torch.where(
        inputs["exposure"] < 1e-4, 1e-4, inputs["exposure"].sqrt().ceil()
    )
    return inputs


WHOLE = [
    huge_far_key, landmarks, rates_of_zero, clock_that_jumps_and_stops, documents, padding,
    everything,
]  # fmt: skip


@pytest.mark.parametrize("case", [*WHOLE, cached_queries])
def test_hostile_inputs_match_float64(backend, case):
    inputs = case()
    assert_matches(run(inputs, backend=backend), exact(inputs))


def test_pruning_within_a_window(backend):
    """The window hides some landmarks, and the decay keys that the window holds."""
    inputs = decaying(N, "gape", padding=0.05, sinks=True)
    inputs["exposure"][..., 3::41] = 1e-4
    inputs["rate"][..., ::7] = 0
    assert_matches(run(inputs, backend=backend, window=400), exact(inputs, window=400))


def test_far_and_near_queries_in_one_rectangle():
    inputs = decaying(4000, m=2000)
    inputs["rate"][..., ::2] = 0
    assert_matches(run(inputs, backend="cpu"), exact(inputs))
    assert stats_of(inputs, backend="cpu").pairs < 0.7 * 2000 * 3000
    assert_matches(run(inputs, backend="cpu", window=2500), exact(inputs, window=2500))


@pytest.mark.parametrize("rate", [1 / 16, 1 / 100, 1 / 256])
@pytest.mark.parametrize(("m", "open_rows"), [(900, 0), (1024, 768), (2000, 768), (2000, 900)])
def test_cpu_tiles_miss_no_row_at_any_rate(m, open_rows, rate):
    inputs = make_inputs(m + 1024, m=m, heads=1, decay="alibi")
    inputs["rate"].fill_(rate)[..., m - open_rows :] = 0
    assert dropped_mass(inputs, backend="cpu").abs().max() <= 1e-5


def stats_of(inputs, function=attention, **options):
    on_gpu = options["backend"] == "triton" and torch.cuda.is_available()
    arguments = {name: x.cuda() if on_gpu else x for name, x in inputs.items() if name != "d_out"}
    stats = function(**arguments, **options, return_stats=True)[1]
    return stats._make(x.cpu() for x in stats)


def dropped_mass(inputs, **options):
    doubled = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    whole = stats_of(doubled, backend="reference").lse
    return -(stats_of(inputs, **options).lse - whole).nan_to_num(0).expm1()


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("tolerance", [1e-2, 0.5])
def test_dropped_mass_is_within_tolerance_where_the_bound_is_tight(backend, tolerance):
    """One query, and every earlier key at the bound at once: as long as the longest, parallel to
    the query and one tick away. Each head puts the bound at another distance."""
    n = 1025
    inputs = make_inputs(n, m=1, heads=3, decay="fox")
    inputs["q"].fill_(0.5)
    inputs["k"].fill_(0.5)
    inputs["clock"] = (torch.arange(n) == n - 1).double().expand(1, 3, n)
    inputs["rate"][0, :, 0] = math.log(n / tolerance) + torch.tensor([0.01, -0.1, -1])
    dropped = dropped_mass(inputs, backend=backend, tolerance=tolerance)
    assert tolerance / 2 < dropped.max() <= tolerance


def staircase(n, edges, rate, tolerance):
    """The last query's own key has all the mass. The keys between two `edges` are as long as each
    other and parallel to it, and the nearest of them lies just beyond the geometric reach."""
    inputs = make_inputs(n, heads=1, decay="alibi")
    inputs["q"].zero_()[..., -1, 0] = 4
    inputs["k"].zero_()
    inputs["rate"].fill_(rate)
    for first, stop in itertools.pairwise(edges):
        logit = rate * (n - stop) - math.log((1 + 1 / rate) / tolerance) - 0.01
        inputs["k"][0, 0, first:stop, 0] = 5 + logit
    inputs["k"][0, 0, -1, 0] = 5
    return inputs


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_a_geometric_tail_at_the_bound_is_dropped_and_within_tolerance(backend, rate):
    inputs = staircase(513, [0, 256], rate, 0.01)
    inputs |= {name: inputs[name][:, :, -1:] for name in ("q", "rate")}
    assert 0.007 < dropped_mass(inputs, backend=backend, tolerance=0.01).max() <= 0.01


def test_each_rectangle_of_a_row_drops_no_tail_of_its_own():
    inputs = staircase(2048, [0, 1024, 1536, 1792], 0.05, 0.01)
    assert 0 < dropped_mass(inputs, backend="cpu", tolerance=0.01)[0, 0, -1] <= 0.01


def dropped_in_a_ring():
    inputs = staircase(768, [0, 128, 256, 512], 0.05, 0.01)
    inputs["k"][0, 0, :128] = 0  # the rank's own early chunk; the others come with two hops
    whole = stats_of({name: x.double() for name, x in inputs.items()}, backend="reference").lse
    found = stats_of(shard(inputs), ring_attention, backend="cpu", tolerance=0.01).lse
    return -(found - shard({"lse": whole})["lse"]).expm1().min().item()


def test_the_hops_of_a_ring_share_the_tolerance():
    assert 0 < max(on_ranks(3, dropped_in_a_ring)) <= 0.01


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_tritons_loops_for_a_rate_of_0_match_float64(monkeypatch, dtype, limit):
    """Most queries are off, and some of those retrieve a far key, which is hard on d_rate."""
    group_short_blocks(monkeypatch)
    inputs = decaying(520, heads=2, sinks=True, dtype=dtype)
    inputs["rate"][..., torch.arange(520) % 4 > 0] = 0
    inputs["q"][0, :, 501:504] = 2 * inputs["k"][0, 0, 1]
    found = run(inputs, backend="triton")
    assert_matches(found, exact(inputs), limit)
    monkeypatch.setattr(triton_schedule, "_counts_tokens", lambda _: False)
    assert not torch.equal(found["rate"], run(inputs, backend="triton")["rate"])  # other loops


@pytest.mark.parametrize("seed", range(4))
def test_dropped_mass_is_within_tolerance_on_random_inputs(backend, seed):
    inputs = make_inputs(N, heads=1, d=4, documents=seed % 2, padding=0.1 * (seed // 2), seed=seed)
    inputs["rate"] = 10 ** (3 * torch.rand(1, 1, N) - 2)
    inputs["q"] *= 0.3
    assert dropped_mass(inputs, backend=backend, tolerance=0.1).max() <= 0.1


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("decay", ["alibi", "gape", "fox"])
def test_pairs_fall(backend, decay):
    inputs = decaying(2048, decay)
    assert stats_of(inputs, backend=backend).pairs < 0.35 * 2048**2 / 2


@pytest.mark.parametrize(("decay", "m"), [("none", 1024), ("gape", 1024), ("none", 128)])
def test_a_window_skips_the_tiles_outside_it(backend, decay, m):
    """Each row pays for its window, and at most for a tile's overhang on both sides."""
    inputs = make_inputs(1024, m=m, heads=1, decay=decay)
    assert stats_of(inputs, backend=backend, window=64, tolerance=0).pairs <= m * (64 + 128)


@pytest.mark.parametrize("backend", FAST)
def test_tolerance_0_skips_only_other_documents(backend):
    inputs = decaying(1024)
    assert stats_of(inputs, backend=backend, tolerance=0).pairs >= 1024**2 / 2
    inputs["doc_ids"] = torch.arange(1024)[None] // 256
    assert 4 * 256**2 / 2 <= stats_of(inputs, backend=backend, tolerance=0).pairs <= 4 * 256**2


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("gate", ["rate", "exposure"])
def test_a_few_open_gates_do_not_keep_their_neighbours_alive(backend, gate, monkeypatch):
    group_short_blocks(monkeypatch)
    inputs = decaying(2048, "gape")
    inputs[gate][..., ::50] = 0
    assert stats_of(inputs, backend=backend).pairs < 0.5 * 2048**2 / 2


def check_ring(backend, cases):
    with pytest.MonkeyPatch.context() as patch:
        group_short_blocks(patch)
        for case in cases:
            inputs = case()
            assert_matches(
                run(shard(inputs), ring_attention, backend=backend), shard(exact(inputs))
            )


@pytest.mark.parametrize(
    ("backend", "size", "cases"), [("cpu", 3, WHOLE), ("triton", 2, [huge_far_key, padding])]
)
def test_hostile_inputs_in_a_ring(backend, size, cases):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("these ranks talk over gloo; test_gpu.py has the NCCL ring")
    on_ranks(size, check_ring, backend, cases)


def pairs_on_hops(backend):
    """The clock jumps between chunks, so only a query with rate 0 reaches another rank's keys."""
    inputs = decaying(1024, "fox")
    inputs["clock"] += 1e4 * (torch.arange(1024) // 256)
    found = []
    for last_rate in (1, 0):
        inputs["rate"][..., -1] = last_rate
        in_ring = stats_of(shard(inputs), ring_attention, backend=backend).pairs
        cutoff_of_the_whole = {"tolerance": 1e-5 / dist.get_world_size()}
        alone = stats_of(shard(inputs), backend=backend, **cutoff_of_the_whole).pairs
        found.append((in_ring - alone).item())
    return found


@pytest.mark.parametrize("backend", FAST)
def test_a_hop_that_no_query_reaches_computes_nothing(backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("these ranks talk over gloo; test_gpu.py has the NCCL ring")
    first, second = on_ranks(2, pairs_on_hops, backend)
    assert first[0] == 0 and first[1] >= 512  # the last query is on the first rank
    assert second == [0, 0]


def hops_computed(padding):
    inputs, found = shard(make_inputs(160, decay="none", padding=padding)), []
    forward = cpu_backend.forward

    def counted(*arguments):
        result, pairs = forward(*arguments)
        found.append(bool(pairs.any()))
        return result, pairs

    with mock.patch.object(cpu_backend, "forward", counted):
        run(inputs, ring_attention, window=10)
    return found[1:]


def test_a_hop_beyond_the_window_computes_nothing():
    """Only neighbours' chunks touch. With padding, the schedule finds that out."""
    assert on_ranks(4, hops_computed, 0) == [[True], [True, True], [True, True], [True]]
    assert on_ranks(4, hops_computed, 0.05)[1] == [True, False, True]


def ring_pairs():
    inputs = shard(make_inputs(16_384, decay="alibi", rate=0.5))
    del inputs["d_out"]
    return ring_attention(**inputs, return_stats=True)[1].pairs.sum().item()


def test_pruned_work_stays_balanced_around_the_ring():
    pairs = on_ranks(4, ring_pairs)
    assert sum(pairs) < 0.25 * 16_384**2
    assert max(pairs) < 1.1 * min(pairs)
