"""The shared tests' short blocks lie mostly on the diagonal. Here they are cut as long ones are."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import rms_norm

from decay_attention.cpu import schedule as cpu_schedule
from decay_attention.cpu import tiles as cpu_tiles
from tests.kernels import test_pruning
from tests.kernels.cases import DECAYS, WINDOWS, assert_matches, exact, make_inputs, run
from tests.kernels.test_backends import (  # noqa: F401
    test_autocast_does_not_narrow_the_bias,
    test_awkward_shapes,
    test_every_decay,
    test_extreme_sinks_and_empty_rows,
    test_extremes_stay_finite,
    test_half_precision,
    test_memory_is_linear,
    test_nan_comes_out_as_nan,
    test_offsets_past_two_to_the_31,
    test_one_sequences_nan_stays_out_of_the_others,
    test_stats,
    test_strided_inputs,
    test_the_same_bits_twice,
)
from tests.kernels.test_pruning import (  # noqa: F401
    test_a_window_skips_the_tiles_outside_it,
    test_dropped_mass_is_within_tolerance_on_random_inputs,
    test_hostile_inputs_match_float64,
    test_pruning_within_a_window,
)

pytestmark = pytest.mark.quick


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(cpu_schedule, "_SHORT", 0)
    return "cpu"


def test_tolerance_0_skips_only_other_documents(backend):
    test_pruning.test_tolerance_0_skips_only_other_documents(backend)


@settings(max_examples=40)
@given(
    n=st.integers(65, 700),
    cached=st.sampled_from([0, 0, 0.5]),
    decay=st.sampled_from(list(DECAYS)),
    documents=st.sampled_from([0, 2]),
    padding=st.sampled_from([0, 0, 0.3]),
    window=st.none() | st.sampled_from(WINDOWS),
    largest=st.sampled_from([(40, 50), (2048, 33), (33, 4096)]),
    on_cpu=st.booleans(),
    seed=st.integers(0, 99),
)
def test_tiles_match_float64_however_they_are_cut(n, cached, window, largest, on_cpu, **options):
    """Small limits cut these tiles as the real ones cut those of long sequences."""
    inputs = make_inputs(n, m=n - int(cached * n), heads=4, kv_heads=2, rate=1, **options)
    with (
        mock.patch.object(cpu_schedule, "_SHORT", 0),
        mock.patch.multiple(cpu_schedule, _TALLEST=largest[0], _WIDEST=largest[1]),
        mock.patch.object(cpu_tiles, "_PAIRS_IN_CACHE", 1 << 12),
        mock.patch.object(torch.Tensor, "is_cpu", on_cpu),  # other devices have no fused kernel
    ):
        results = run(inputs, backend="cpu", window=window)
    assert_matches(results, exact(inputs, window=window))


def test_gates_like_a_trained_models_cost_few_pairs_beyond_their_reach():
    """A few queries have no decay and sharper logits. The others reach 50 to 900 keys."""
    n = 2100
    inputs = make_inputs(n, kv_heads=2, decay="alibi")
    off = torch.rand(1, 2, n) < torch.tensor([[0.1], [0]])
    inputs["rate"] = 2 ** -(1 + 4 * torch.rand(1, 2, n)) * ~off
    inputs["q"] = rms_norm(inputs["q"], [16]) * (1 + 1.3 * off[..., None])
    inputs["k"] = rms_norm(inputs["k"], [16])
    assert_matches(run(inputs, backend="cpu"), exact(inputs))
    stats = test_pruning.stats_of(inputs, backend="cpu")
    within_reach = stats.reach.minimum(torch.arange(1, n + 1)).sum(-1)
    assert (stats.pairs < 1.5 * within_reach).all()


def test_a_padded_query_with_a_huge_logit_has_finite_gradients(backend):
    """Its lse is so large that rounding alone could make a weight overflow."""
    inputs = make_inputs(300, decay="fox", rate=1e10)
    inputs["key_mask"] = torch.arange(300)[None] < 100
    assert all(x.isfinite().all() for x in run(inputs, backend=backend).values())
