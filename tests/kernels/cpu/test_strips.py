"""The CPU backend's tiles on the diagonal."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from decay_attention.arguments import Inputs, causal_block
from decay_attention.cpu import backend as cpu_backend
from decay_attention.cpu import schedule as cpu_schedule
from tests.kernels.cases import DECAYS, WINDOWS, assert_matches, exact, make_inputs, run
from tests.kernels.test_pruning import decaying, dropped_mass, stats_of

pytestmark = pytest.mark.quick


@settings(max_examples=60)
@given(
    n=st.integers(1, 400),
    batch=st.integers(1, 3),
    heads=st.sampled_from([(1, 1), (2, 1), (6, 3), (5, 5)]),
    decay=st.sampled_from(list(DECAYS)),
    documents=st.sampled_from([2, 0, 40]),
    padding=st.sampled_from([0, 0, 0.3]),
    room=st.sampled_from([1, 2, 4, 100]),
    seed=st.integers(0, 99),
    window=st.none() | st.sampled_from(WINDOWS),
    sinks=st.booleans(),
)
def test_pruned_strips_match_float64_however_heads_are_grouped(n, heads, room, window, **options):
    inputs = make_inputs(n, heads=heads[0], kv_heads=heads[1], **options)
    if "rate" in inputs:  # each head of each sequence has its own reach
        inputs["rate"] = (0.5 + torch.rand_like(inputs["rate"])) * 4 ** -torch.rand(
            options["batch"], heads[0], 1
        )
    if "exposure" in inputs:
        inputs["exposure"] = 0.3 + inputs["exposure"]
    with (
        mock.patch.multiple(cpu_schedule, _BATCH_TOKENS=2 * room * n, _UNPRUNED=0),
        mock.patch.object(cpu_backend, "_is_plain", return_value=False),
    ):
        assert_matches(run(inputs, backend="cpu", window=window), exact(inputs, window=window))


@pytest.mark.parametrize("exposure", [0.25, 1, 4])
@pytest.mark.parametrize(("margin", "pruned"), [(0.01, True), (-0.01, False)])
def test_keys_are_dropped_just_past_the_bound(exposure, margin, pruned):
    """The last query's earlier keys are all at the bound at once: parallel to it, one tick away."""
    n, tolerance = 513, 0.01
    inputs = make_inputs(n, heads=1)
    inputs["q"].fill_(0.5)
    inputs["k"].fill_(0.5)
    inputs["exposure"].fill_(exposure)
    inputs["clock"] = (torch.arange(n) == n - 1).double().expand(1, 1, n)
    inputs["rate"].fill_((math.log(n / tolerance) + margin) / exposure)
    dropped = dropped_mass(inputs, backend="cpu", tolerance=tolerance).max()
    assert tolerance / 2 < dropped <= tolerance if pruned else dropped < 1e-5


@pytest.mark.parametrize("decay", ["alibi", "gape", "fox"])
def test_pairs_fall(decay):
    assert stats_of(decaying(1024, decay), backend="cpu").pairs < 0.5 * 1024**2 / 2


def test_positions_past_two_to_the_24_stay_apart():
    """A ring's own block has positions from anywhere in the sequence."""
    x = make_inputs(100, decay="alibi", rate=1)
    inputs = Inputs(*(x.get(name) for name in Inputs._fields))
    near, far = (
        cpu_backend.forward(
            causal_block(inputs._replace(clock=first + torch.arange(100)[None, None]), 0.25, 20),
            None,
            torch.float32,
        )[0]
        for first in (0, 2**24 - 50)
    )
    torch.testing.assert_close(far, near)


def test_no_product_is_given_subnormal_numbers(monkeypatch):
    """They take many times longer. A mean over many tokens makes gradients this small."""
    smallest = []

    def bmm(*factors):
        smallest.extend(x[x != 0].abs().min() for x in factors)
        return torch.bmm(*factors)

    monkeypatch.setattr(torch.Tensor, "bmm", bmm)
    inputs = decaying(300)
    inputs["d_out"] *= 1e-8
    run(inputs, backend="cpu", tolerance=0)
    assert torch.finfo(torch.float32).tiny < min(smallest) < 1e-20
