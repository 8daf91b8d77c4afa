"""`decoding_step` against float64, and what it reads against the weights of what it leaves."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from decay_attention import decoding_step, key_bounds, one_query
from tests.kernels.cases import DECAYS, FAST, WINDOWS, assert_matches, exact, make_inputs
from tests.kernels.test_pruning import staircase

pytestmark = pytest.mark.quick

PER_KEY = ("k", "v", "exposure", "clock")


def step(inputs, spare=0, **options):
    """`spare` unfilled places follow the keys, as in a cache of fixed size."""
    on_gpu = options.get("backend") == "triton" and torch.cuda.is_available()
    inputs = {name: x.cuda() if on_gpu else x for name, x in inputs.items() if name != "d_out"}
    n = inputs["k"].shape[2]
    inputs.setdefault("bounds", key_bounds(inputs["k"], inputs.get("exposure")))
    if spare:
        for name in {*PER_KEY, "key_mask"} & inputs.keys():
            x, dim = inputs[name], 1 if name == "key_mask" else 2
            unfilled = x.new_ones(*x.shape[:dim], spare, *x.shape[dim + 1 :])
            inputs[name] = torch.cat([x, unfilled], dim)
        inputs["length"] = torch.tensor(n, device=inputs["k"].device)
    found = decoding_step(**inputs, **options)
    return found._make(x.cpu() for x in found)


def weights_of(inputs):
    """[batch, heads, n], by the formula."""
    q, k = inputs["q"].double(), inputs["k"].double()
    group, n = q.shape[1] // k.shape[1], k.shape[2]
    clock = inputs.get("clock", torch.arange(n).double())
    exposure = inputs.get("exposure", torch.ones(k.shape[:3])).repeat_interleave(group, 1)
    scores = (q * k.repeat_interleave(group, 1)).sum(-1) / math.sqrt(q.shape[3])
    return (scores - inputs["rate"] * exposure * (clock[..., -1:] - clock)).softmax(-1)


@pytest.fixture
def small_grain(monkeypatch):
    """Short caches then take the ways that long ones do."""
    monkeypatch.setattr(one_query, "NEAR", 16)
    monkeypatch.setattr(one_query, "GRAIN", 16)
    monkeypatch.setattr("decay_attention.triton.decoding._MOST_PARTS", 2)
    monkeypatch.setattr(one_query, "CALL_COST", 256)


@pytest.mark.usefixtures("small_grain")
@pytest.mark.parametrize("backend", FAST)
def test_awkward_steps(backend, monkeypatch):
    @settings(max_examples=200 if backend == "cpu" else 25)
    @given(
        n=st.sampled_from([1, 2, 16, 17, 129, 400, 700]),
        batch=st.integers(1, 2),
        heads=st.sampled_from([(1, 1), (2, 1), (6, 2), (3, 3)]),
        d=st.sampled_from([1, 20, 64]),
        decay=st.sampled_from(list(DECAYS)),
        padding=st.sampled_from([0, 0.3, 1]),
        rate=st.sampled_from([0.1, 3, 1e4]),
        scale=st.sampled_from([None, -0.1]),
        window=st.none() | st.sampled_from(WINDOWS),
        sinks=st.booleans(),
        spare=st.sampled_from([0, 37]),
        threads=st.sampled_from([1, 2, 6, 64]),
        cost=st.sampled_from([1, 256, 4096]),
    )
    def check(n, heads, scale, window, spare, threads, cost, **shape):
        monkeypatch.setattr(one_query, "CALL_COST", cost)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        inputs = make_inputs(n, m=1, heads=heads[0], kv_heads=heads[1], **shape)
        options = {"scale": scale, "window": window}
        found = step(inputs, spare, backend=backend, **options)
        assert_matches({"out": found.out}, {"out": exact(inputs, **options)["out"]})

    check()


@pytest.mark.usefixtures("small_grain")
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("decay", ["alibi", "gape", "fox", "all"])
@pytest.mark.parametrize("tolerance", [1e-5, 0.5])
def test_the_keys_left_unread_hold_less_than_the_tolerance(backend, decay, tolerance):
    """Each key's value is its own axis, so the output is the weights, and 0 for keys not read."""
    n = 256
    inputs = make_inputs(n, m=1, heads=4, kv_heads=2, d=n, decay=decay)
    inputs |= {"q": inputs["q"] / 8, "v": torch.eye(n).expand(1, 2, n, n)}
    inputs["rate"] = torch.tensor([0.25, 0.3, 0.3, 1])[None, :, None]
    if "exposure" in inputs:
        inputs["exposure"] = 1 + inputs["exposure"]
        inputs["exposure"][0, 0, 3] = 0.01
    found = step(inputs, backend=backend, tolerance=tolerance)
    unread = found.out[:, :, 0] == 0
    left = weights_of(inputs).where(unread, 0)
    assert left.sum(-1).amax() < tolerance and (decay == "alibi" or left.amax() < tolerance / n)
    assert (found.keys_read < n / 2).all()
    assert (unread.sum(-1).view(1, 2, 2) >= n - found.keys_read[..., None]).all()


@pytest.mark.usefixtures("small_grain")
@pytest.mark.parametrize("backend", FAST)
def test_a_geometric_tail_at_the_bound_is_left_unread_and_within_tolerance(backend):
    inputs = staircase(513, [0, 256], 0.05, 0.01)
    inputs |= {name: inputs[name][:, :, -1:] for name in ("q", "rate")}
    found = step(inputs, backend=backend, tolerance=0.01)
    assert found.keys_read == 257 and 0.007 < weights_of(inputs)[..., :256].sum() <= 0.01


@pytest.mark.usefixtures("small_grain")
@pytest.mark.parametrize("backend", FAST)
def test_far_keys_are_never_touched(backend):
    inputs = make_inputs(900, m=1, heads=2, kv_heads=2, decay="alibi")
    inputs["rate"] = torch.tensor([2, 0.2])[None, :, None]
    expected, inputs["bounds"] = exact(inputs)["out"], key_bounds(inputs["k"])
    inputs["k"][:, :, :-250] = inputs["v"][:, :, :-250] = math.nan
    assert_matches({"out": step(inputs, backend=backend).out}, {"out": expected})


@pytest.mark.usefixtures("small_grain")
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("cause", ["a long key", "a shielded key", "no rate", "a stopped clock"])
def test_a_far_key_that_matters_is_read(backend, cause):
    inputs = make_inputs(600, m=1, heads=2, kv_heads=2)
    inputs["rate"].fill_(1), inputs["exposure"].fill_(1)
    inputs["k"][0, 0, 5] = 4 * inputs["q"][0, 0, 0]
    if cause == "a long key":
        inputs["k"][0, 0, 5] *= 100
    elif cause == "a shielded key":
        inputs["exposure"][0, 0, 5] = 0
    elif cause == "no rate":
        inputs["rate"][0, 0] = 0
    else:
        inputs["clock"][0, 0, 5:] = inputs["clock"][0, 0, 5]
    assert weights_of(inputs)[0, 0, 5] > 0.5
    found = step(inputs, backend=backend)
    assert_matches({"out": found.out}, {"out": exact(inputs)["out"]})
    assert found.keys_read[0, 1] < 100


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 2e-2), (torch.float64, 1e-5)])
@pytest.mark.parametrize("decay", ["alibi", "all"])
def test_other_dtypes_at_64k(dtype, limit, decay):
    inputs = make_inputs(65_001, m=1, kv_heads=2, decay=decay, dtype=dtype)
    inputs["rate"] = torch.tensor([0.5, 0.001])[None, :, None]
    found = step(inputs)
    assert found.out.dtype == dtype and found.keys_read[0, 0] < 30_000
    assert_matches({"out": found.out}, {"out": exact(inputs)["out"]}, limit)


def test_bounds_grow_a_piece_at_a_time():
    inputs, pieces = make_inputs(30, kv_heads=2), []
    k, exposure = inputs["k"], inputs["exposure"]
    for part in (slice(9), slice(9, 10), slice(10, 30)):
        pieces.append(key_bounds(k[:, :, part], exposure[:, :, part], *pieces[-1:]))
    for j, found in zip((9, 10, 30), pieces, strict=True):
        expected = k[:, :, :j].norm(dim=-1).amax(-1), exposure[:, :, :j].amin(-1)
        torch.testing.assert_close(found, torch.stack(expected, -1))


def test_the_way_for_other_devices_gives_the_same(monkeypatch):
    inputs = make_inputs(90, m=1, batch=2, padding=0.3, sinks=True)
    expected = exact(inputs, window=50)["out"]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_matches({"out": step(inputs, 7, window=50, backend="cpu").out}, {"out": expected})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(1, 2, 2, 16)}, "one query a head"),
        ({"q": torch.ones(1, 2, 1, 16, requires_grad=True)}, "no gradient"),
        ({"rate": -torch.ones(1, 2, 1)}, "rate must not be negative"),
        ({"rate": torch.ones(1, 2, 1), "bounds": -torch.ones(1, 1, 2)}, "exposure must not be"),
        ({"bounds": torch.ones(1, 2, 2)}, "bounds must be"),
        ({"length": torch.tensor(10)}, "from 1 to the cache's 9"),
        ({"length": torch.tensor([3])}, "length must be"),
        ({"length": 3}, "length must be"),
        ({"backend": "flash"}, "auto, cpu or triton"),
    ],
)
def test_bad_input_is_refused(change, message):
    q, k, v = map(make_inputs(9, m=1).get, "qkv")
    with pytest.raises(ValueError, match=message):
        decoding_step(**{"q": q, "k": k, "v": v, "bounds": key_bounds(k)} | change)
