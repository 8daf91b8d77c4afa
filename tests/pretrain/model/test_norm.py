"""The CPU's own RMSNorm against torch's in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pretrain.model.norm import RMSNorm

pytestmark = pytest.mark.quick


def results(norm, x, weight, d_out):
    x, norm.weight = x.detach().requires_grad_(), nn.Parameter(weight)
    out = norm(x)
    return out, *torch.autograd.grad(out, (x, norm.weight), d_out)


@given(
    size=st.sampled_from([2, 7, 64, 513]),
    rows=st.lists(st.integers(1, 5), min_size=2, max_size=3),
    magnitude=st.sampled_from([0, 1e-3, 1, 1e4]),
    offset=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_output_and_gradients_match_float64(size, rows, magnitude, offset, seed):
    torch.manual_seed(seed)
    x, d_out = (torch.randn(2, *rows, 2 * size) + offset)[..., :size].transpose(1, 2)
    tensors = x.mul_(magnitude), torch.randn(size) + offset, d_out
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(nn.functional, "rms_norm")
        found = results(RMSNorm(size, 1e-5), *tensors)
    expected = results(nn.RMSNorm(size, 1e-5), *(x.double() for x in tensors))
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).abs().max() <= 1e-5 * exact.abs().max()
