"""The fast backends against float64: the output and all seven gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from decay_attention import attention, operators
from decay_attention.cpu import tiles as cpu_tiles
from decay_attention.triton import backend as triton_backend
from decay_attention.triton import schedule_kernels as triton_schedule_kernels
from decay_attention.triton.tuning import Launch, Tuning
from tests.kernels.cases import DECAYS, FAST, WINDOWS, assert_matches, exact, make_inputs, run

pytestmark = pytest.mark.parametrize("backend", FAST)


@pytest.mark.quick
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("documents", [0, 3])
def test_every_decay(backend, decay, documents):
    inputs = make_inputs(333, d=24, decay=decay, documents=documents)
    assert_matches(run(inputs, backend=backend), exact(inputs))


@settings(max_examples=24)
@given(
    n=st.integers(1, 300),
    cached=st.sampled_from([0, 0, 0.3, 1]),
    batch=st.integers(1, 2),
    heads=st.sampled_from([(1, 1), (2, 1), (4, 2), (3, 3)]),
    d=st.sampled_from([1, 8, 20, 64]),
    decay=st.sampled_from(list(DECAYS)),
    documents=st.sampled_from([0, 2, 40]),
    padding=st.sampled_from([0, 0, 0.3]),
    scale=st.sampled_from([None, 0.1]),
    window=st.none() | st.sampled_from(WINDOWS),
    sinks=st.booleans(),
)
def test_awkward_shapes(backend, n, cached, heads, scale, window, **shape):
    m = max(1, n - int(cached * n))
    inputs = make_inputs(n, m=m, heads=heads[0], kv_heads=heads[1], **shape)
    options = {"scale": scale, "window": window}
    assert_matches(run(inputs, backend=backend, **options), exact(inputs, **options))


@pytest.mark.parametrize("decay", ["none", "all"])
def test_strided_inputs(backend, decay):
    inputs = make_inputs(150, batch=2, kv_heads=2, decay=decay)
    strided = {name: x.transpose(0, 2).contiguous().transpose(0, 2) for name, x in inputs.items()}
    strided["k"] = inputs["k"].mT.contiguous().mT
    strided["d_out"] = inputs["d_out"] = torch.ones(()).expand_as(inputs["q"])
    assert_matches(run(strided, backend=backend), exact(inputs))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_half_precision(backend, dtype, limit):
    inputs = make_inputs(300, d=32, documents=2, dtype=dtype)
    results = run(inputs, backend=backend)
    assert results["out"].dtype == results["k"].dtype == dtype
    assert_matches(results, exact(inputs), limit)


def test_autocast_does_not_narrow_the_bias(backend):
    inputs = make_inputs(200)
    with torch.autocast("cpu", torch.bfloat16):
        results = run(inputs, backend=backend)
    assert_matches(results, exact(inputs))


@pytest.fixture
def long_key_tiles(monkeypatch):
    """The interpreter pays by the tile."""
    if not torch.cuda.is_available():
        launches = Tuning(Launch(16, 1024, 8, 1), Launch(16, 1024, 8, 1), Launch(1024, 16, 8, 1))
        monkeypatch.setattr(triton_schedule_kernels.GRAIN, "value", 1024)
        monkeypatch.setattr(triton_schedule_kernels.CHUNK, "value", 1024)
        monkeypatch.setattr(triton_backend, "tuning_for", lambda _: launches)


def test_far_positions_stay_apart_in_bfloat16(backend, long_key_tiles):
    """With equal keys, the weights of positions 65,000 and 65,001 differ by the decay alone."""
    n = 65_002
    inputs = make_inputs(n, m=1, heads=1, decay="alibi", dtype=torch.bfloat16)
    inputs["rate"].fill_(1)
    inputs["k"].zero_()
    inputs["v"].zero_()[0, 0, -2:, :2] = torch.eye(2)
    before, last = run(inputs, backend=backend)["out"][0, 0, 0, :2].float()
    assert (last / before).item() == pytest.approx(torch.e, rel=1e-2)


@pytest.mark.parametrize(
    "case",
    [{"rate": 1e6}, {"documents": 200}, {"padding": 1.0}, {"padding": 0.7, "documents": 9}],
    ids=["huge rate", "one-token documents", "all padding", "masked tiles"],
)
def test_extremes_stay_finite(backend, case):
    inputs = make_inputs(200, **case)
    results = run(inputs, backend=backend)
    assert all(x.isfinite().all() for x in results.values())
    expected = exact(inputs)
    assert_matches(results, {name: expected[name] for name in ("out", "q", "k", "v", "rate")})


def test_extreme_sinks_and_empty_rows(backend):
    inputs = make_inputs(60, heads=4, padding=0.3)
    inputs["sinks"] = torch.tensor([-torch.inf, -1e4, 0, 1e4])
    results = run(inputs, backend=backend, window=5)
    assert not results["out"][:, :, :18].any()
    assert_matches(results, exact(inputs, window=5))


@pytest.mark.parametrize("name", ["q", "k", "rate", "exposure", "clock", "sinks"])
def test_nan_comes_out_as_nan(backend, name):
    """The trainer relies on this to skip the step."""
    inputs = make_inputs(200, heads=1, sinks=name == "sinks")
    inputs[name][0 if name == "sinks" else (0, 0, 100)] = torch.nan
    assert run(inputs, backend=backend)["out"].isnan().any()


def test_the_same_bits_twice(backend):
    inputs = make_inputs(300, heads=4, documents=2, sinks=True)
    first, second = (run(inputs, backend=backend, window=200) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_rate_gradient_of_a_query_that_retrieves_a_far_key(backend, long_key_tiles):
    inputs = make_inputs(60_100, m=1, heads=1, d=64, decay="alibi", dtype=torch.bfloat16)
    inputs["rate"].zero_()
    query = inputs["q"][0, 0, 0].float()
    inputs["k"][0, 0, 100] = query * (8 * 19 / query.square().sum())  # a logit of 19
    expected = exact(inputs)
    retrieved = inputs["v"][0, 0, 100].double()
    assert torch.cosine_similarity(expected["out"][0, 0, 0], retrieved, 0) > 0.9999
    found = run(inputs, backend=backend)["rate"]
    assert found.item() == pytest.approx(expected["rate"].item(), rel=0.02)


@pytest.mark.parametrize("sink", [5.0, 19.0])
def test_a_sink_keeps_the_rates_gradient_centred(backend, sink):
    """As above, with the clock making the distance. The second sink takes half of the row."""
    inputs = make_inputs(200, m=1, heads=1, d=64, decay="fox", dtype=torch.bfloat16)
    inputs["rate"].zero_()
    inputs["clock"] *= 300
    query = inputs["q"][0, 0, 0].float()
    inputs["k"][0, 0, 0] = query * (8 * 19 / query.square().sum())
    inputs["sinks"] = torch.tensor([sink])
    found = run(inputs, backend=backend)["rate"]
    assert found.item() == pytest.approx(exact(inputs)["rate"].item(), rel=0.02)


def test_offsets_past_two_to_the_31(backend):
    """The storage is never touched between the rows, so it takes no memory."""
    inputs = make_inputs(300, batch=1, heads=3, kv_heads=3, decay="alibi", dtype=torch.float16)
    expected = exact(inputs)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    storage = torch.empty(300 * 2**23, dtype=torch.float16, device=device)
    assert len(storage) > 2**31
    far = {
        "q": storage.as_strided((1, 3, 300, 16), (0, 16, 2**23, 1)),
        "k": storage.as_strided((1, 3, 300, 16), (0, 2**30 + 2**13, 16, 1), 1024),
        "v": storage.as_strided((1, 3, 300, 16), (0, 16, 2**23, 1), 64),
    }
    for name, view in far.items():
        inputs[name] = view.copy_(inputs[name])
    assert_matches(run(inputs, backend=backend), expected, 2e-3)


def test_memory_is_linear(backend, monkeypatch):
    monkeypatch.setattr(cpu_tiles, "_PAIRS_IN_CACHE", 1 << 15)  # a fixed size, but over n × 64
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # the mode sees only this thread

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "decay_attention":  # look inside the operator
                with self:
                    return getattr(operators, function.overloadpacket.__name__)(*args)
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    n = 1024
    with Largest() as largest:
        run(make_inputs(n, heads=1), backend=backend, tolerance=0)
    assert n * 16 <= largest.size <= n * 64


@pytest.mark.parametrize("sinks", [False, True])
def test_stats(backend, sinks):
    inputs = make_inputs(200, padding=0.2, sinks=sinks)
    del inputs["d_out"]
    _, expected = attention(**inputs, backend="reference", return_stats=True)
    if backend == "triton" and torch.cuda.is_available():
        inputs = {name: x.cuda() for name, x in inputs.items()}
    _, stats = attention(**inputs, backend=backend, return_stats=True)
    torch.testing.assert_close(stats.lse.cpu(), expected.lse)
    torch.testing.assert_close(stats.reach.cpu(), expected.reach)
    assert stats.pairs.shape == (1, 2)


@pytest.mark.parametrize("decay", ["none", "all"])
def test_one_sequences_nan_stays_out_of_the_others(backend, decay):
    inputs = make_inputs(300, batch=3, heads=1, decay=decay, documents=2, padding=0.1)
    clean = run(inputs, backend=backend)
    for x in inputs.values():
        if x.is_floating_point():
            x[0, 0, 0] = x[2, 0, -1] = torch.nan
    middle = {name: x[1] for name, x in run(inputs, backend=backend).items()}
    assert_matches(middle, {name: x[1] for name, x in clean.items()})
