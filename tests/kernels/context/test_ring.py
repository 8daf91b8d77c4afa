import pytest
import torch
import torch.distributed as dist

from decay_attention import ring_attention, zigzag_cumsum, zigzag_positions, zigzag_split
from tests.kernels.cases import DECAYS, assert_matches, exact, make_inputs, run
from tests.ranks import on_ranks


def shard(inputs):
    rank, size = dist.get_rank(), dist.get_world_size()
    return {
        name: x if name == "sinks" else zigzag_split(x, rank, size, min(2, x.ndim - 1))
        for name, x in inputs.items()
    }


def assert_ring_matches(inputs, function=ring_attention, window=None, limit=2e-5, **options):
    """On each rank."""
    results = run(shard(inputs), function, window=window, **options)
    if "sinks" in results:
        results["sinks"] = results["sinks"].float()
        dist.all_reduce(results["sinks"])
    assert_matches(results, shard(exact(inputs, window=window)), limit)


def run_shards(cases, backend, methods):
    calls = zip(cases, methods or ["ring"] * len(cases), strict=True)
    return [run(shard(x), ring_attention, backend=backend, method=method) for x, method in calls]


def ring_results(size, cases, backend, methods=None):
    """Each case's results, put back in sequence order."""
    by_rank = on_ranks(size, run_shards, cases, backend, methods)
    for index, inputs in enumerate(cases):
        n = inputs["k"].shape[2]
        order = torch.cat([zigzag_positions(n, rank, size) for rank in range(size)]).argsort()
        yield {
            name: torch.cat([results[index][name] for results in by_rank], 2)[:, :, order]
            for name in by_rank[0][index]
        }


@pytest.mark.parametrize(("backend", "size"), [("cpu", 1), ("cpu", 2), ("cpu", 3), ("triton", 2)])
def test_ring_matches_float64(backend, size):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("these ranks talk over gloo; test_gpu.py has the NCCL ring")
    cases = [make_inputs(300, decay=decay) for decay in DECAYS] + [
        make_inputs(300, batch=2, heads=4, kv_heads=2, documents=3),
        make_inputs(300, decay="gape", documents=2, padding=0.3),
        make_inputs(300, decay="none", documents=300),  # every hop is wholly masked
        make_inputs(300, decay="alibi", rate=30),
    ]
    for inputs, results in zip(cases, ring_results(size, cases, backend), strict=True):
        assert_matches(results, exact(inputs))


def check_windows(backend, chunk, windows):
    n = 2 * chunk * dist.get_world_size()
    layouts = [{}, {"documents": 2, "batch": 2}, {"padding": 0.4}]
    for seed, window in enumerate(windows):
        decay, layout = list(DECAYS)[seed % 5], layouts[seed % 3]
        inputs = make_inputs(n, decay=decay, sinks=seed % 2 == 0, seed=seed, **layout)
        assert_ring_matches(inputs, window=window, backend=backend)


@pytest.mark.parametrize(("backend", "size"), [("cpu", 2), ("cpu", 3), ("triton", 2)])
def test_windows_and_sinks_match_float64(backend, size):
    """The windows end just before and just after the first key of another chunk."""
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("these ranks talk over gloo; test_gpu.py has the NCCL ring")
    windows = [42, 2, 41, 82, 1, 81, None, 40, 20, 122, 121, 65, 10**6, 159, 100]
    on_ranks(size, check_windows, backend, 40, windows if backend == "cpu" else windows[:3])


def test_bfloat16_error_does_not_grow_with_the_ring(monkeypatch):
    # Hops are rectangles, which round otherwise than strips, so one device gets rectangles too.
    monkeypatch.setattr("decay_attention.cpu.schedule._SHORT", 0)
    inputs = make_inputs(512, d=32, rate=0.01, dtype=torch.bfloat16)
    expected = exact(inputs)

    def errors(results):
        return {name: (results[name] - x).norm() for name, x in expected.items()}

    alone = errors(run(inputs, backend="cpu"))
    for size in (2, 4, 8):
        ring, again, gathered, gathered_again = ring_results(
            size, [inputs] * 4, "cpu", ["ring", "ring", "all_gather", "all_gather"]
        )
        torch.testing.assert_close((ring, gathered), (again, gathered_again), rtol=0, atol=0)
        for name, error in errors(ring).items():
            assert error <= 1.05 * alone[name], (size, name)
        for name in ("k", "v", "exposure", "clock"):  # all-gather sums no others across ranks
            assert errors(gathered)[name] <= 1.05 * alone[name], (size, name)


def summed(ticks, weights):
    ticks, weights = shard({"ticks": ticks, "weights": weights}).values()
    clock = zigzag_cumsum(ticks.requires_grad_())
    return clock.detach(), torch.autograd.grad(clock, ticks, weights)[0]


def test_cumsum_crosses_shards():
    ticks, weights = torch.rand(2, 3, 24), torch.randn(2, 3, 24, dtype=torch.float64)
    for rank, (clock, gradient) in enumerate(on_ranks(3, summed, ticks, weights)):
        torch.testing.assert_close(clock, zigzag_split(ticks.double().cumsum(-1), rank, 3))
        expected = weights.flip(-1).cumsum(-1).flip(-1).float()
        torch.testing.assert_close(gradient, zigzag_split(expected, rank, 3))


def test_positions():
    assert [zigzag_positions(8, rank, 2).tolist() for rank in (0, 1)] == [
        [0, 1, 6, 7],
        [2, 3, 4, 5],
    ]
    with pytest.raises(ValueError, match="multiple of 4"):
        zigzag_positions(10, 0, 2)
