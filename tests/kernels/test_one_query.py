"""A decoding step, which has a path of its own on the CPU, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from decay_attention import attention
from decay_attention.cpu import backend as cpu_backend
from tests.kernels.cases import DECAYS, WINDOWS, assert_matches, exact, make_inputs

pytestmark = pytest.mark.quick


def step(inputs, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(cpu_backend, "Tables")  # the path under test needs none
        arguments = {name: x for name, x in inputs.items() if name != "d_out"}
        return {"out": attention(**arguments, **options)}


@settings(max_examples=60)
@given(
    n=st.integers(1, 700),
    batch=st.integers(1, 3),
    heads=st.sampled_from([(1, 1), (2, 1), (9, 3), (3, 3)]),
    d=st.sampled_from([1, 20, 64]),
    decay=st.sampled_from(list(DECAYS)),
    documents=st.sampled_from([0, 3]),
    padding=st.sampled_from([0, 0.3, 1]),
    rate=st.sampled_from([0.1, 1e4]),
    scale=st.sampled_from([None, 0.1]),
    strided=st.booleans(),
    window=st.none() | st.sampled_from(WINDOWS),
    sinks=st.booleans(),
)
def test_awkward_steps(n, heads, scale, strided, window, **shape):
    inputs = make_inputs(n, m=1, heads=heads[0], kv_heads=heads[1], **shape)
    if strided:
        inputs |= {name: inputs[name].mT.contiguous().mT for name in "qk"}
        inputs["v"] = torch.nn.functional.pad(inputs["v"], (0, 3))[..., :-3]
    options = {"scale": scale, "window": window}
    assert_matches(step(inputs, **options), {"out": exact(inputs, **options)["out"]})


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2), (torch.float64, 1e-12)]
)
def test_the_bias_keeps_its_precision_at_64k(dtype, limit):
    inputs = make_inputs(65_001, m=1, decay="alibi", dtype=dtype)
    inputs["rate"] = torch.full((1, 2, 1), 0.5)
    found = step(inputs)
    assert found["out"].dtype == dtype
    assert_matches(found, {"out": exact(inputs)["out"]}, limit)
