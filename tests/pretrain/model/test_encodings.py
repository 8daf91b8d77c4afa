"""Each encoding against its formula, written out."""

import dataclasses
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import softplus

from decay_attention import attention
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.model.builtin_encodings import alibi_slopes, builtin_encoding
from pretrain.model.encoding import Site

pytestmark = pytest.mark.quick

N, HEADS, KV_HEADS, D, WIDTH = 20, 4, 2, 8, 16
SITE = Site(0, 1, WIDTH, HEADS, KV_HEADS, D, slice(None), slice(None))
POSITIONS = torch.arange(N)[None]
OPTIONS = {"rope": {"base": 500.0}, "qdecay": {}, "gape": {"span": 7, "strength": 1}}
OPTIONS["decay"] = {}


def build(name, disturbed=True, **qdecay):
    torch.manual_seed(0)
    encoding = builtin_encoding(name, SITE, OPTIONS | {"qdecay": qdecay})
    for parameter in encoding.parameters():
        parameter.data += disturbed * 0.5 * torch.randn_like(parameter)
    return (
        encoding,
        torch.randn(1, N, WIDTH),
        torch.randn(1, HEADS, N, D),
        torch.randn(1, KV_HEADS, N, D),
    )


def test_alibi_slopes():
    assert alibi_slopes(8).tolist() == [2.0**-k for k in range(1, 9)]
    expected = [2.0**-k for k in (1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5)]
    assert alibi_slopes(12).tolist() == pytest.approx(expected)


def test_balanced_slopes_are_the_same_slopes_in_an_order_that_never_changes():
    for heads in range(1, 130):
        assert torch.equal(*(alibi_slopes(heads, x).sort()[0] for x in ("standard", "balanced")))
    assert (-2 * alibi_slopes(12, "balanced").log2()).round().tolist() == [
        16,
        2,
        1,
        5,
        4,
        3,
        14,
        7,
        6,
        12,
        10,
        8,
    ]
    order = (-4 * alibi_slopes(32, "balanced").log2()).round().tolist()
    assert order[:16] == [32, 2, 7, 6, 26, 11, 19, 15, 29, 3, 22, 10, 27, 14, 23, 18]
    assert order[16:] == [31, 1, 9, 8, 25, 16, 24, 17, 30, 4, 13, 12, 28, 5, 21, 20]


@pytest.mark.parametrize("name", ["alibi+qdecay", "fox", "rope+alibi"])
def test_each_decay_starts_at_the_slopes_of_its_sites_order(name):
    site = dataclasses.replace(SITE, slope_order="balanced")
    _, *inputs = build(name)
    _, _, rate, _, tick = builtin_encoding(name, site, OPTIONS)(*inputs, POSITIONS)
    found = rate if tick is None else rate * tick
    assert found[0, :, 0].tolist() == pytest.approx([2**-8, 2**-2, 2**-6, 2**-4])


@pytest.mark.parametrize(("name", "pairs"), [("rope", 4), ("p-rope", 3), ("nope", 0)])
def test_rotation(name, pairs):
    encoding, x, q, k = build(name)
    theta = torch.tensor([500.0 ** (-2 * j / D) if j < pairs else 0.0 for j in range(D // 2)])
    turn = torch.polar(torch.ones(N, D // 2), POSITIONS.T * theta)
    for before, after in zip((q, k), encoding(x, q, k, POSITIONS), strict=False):
        torch.testing.assert_close(
            torch.complex(*after.chunk(2, -1)), torch.complex(*before.chunk(2, -1)) * turn
        )


def test_far_positions_stay_apart_in_bfloat16():
    encoding = build("rope")[0].bfloat16()
    q = torch.zeros(1, 1, 2, D, dtype=torch.bfloat16).index_fill(-1, torch.tensor(0), 1)
    first, second = encoding(None, q, q, torch.tensor([[65_000, 65_001]])).q[0, 0].float()
    assert (first @ second).item() == pytest.approx(math.cos(1), abs=0.01)


def test_gape_is_the_papers_mask():
    encoding, x, q, k = build("rope+gape")
    encoded, v = encoding(x, q, k, POSITIONS), torch.randn_like(k)
    gate = softplus(
        torch.einsum("bhnd,hd->bhn", q, encoding.gate.weight) + encoding.gate.bias[:, None]
    )
    landmark = (
        torch.einsum("bhnd,hd->bhn", k, encoding.landmark.weight) + encoding.landmark.bias[:, None]
    )
    landmark = landmark.sigmoid().repeat_interleave(2, 1)[:, :, None]
    i, j = POSITIONS.T, POSITIONS
    mask = (
        softplus(encoding.strength)[:, None, None]
        * gate[..., None]
        * (j * (1 - landmark) + i * landmark)
        / 7
    )
    rotated = build("rope")[0](x, q, k, POSITIONS)
    expected = torch.nn.functional.scaled_dot_product_attention(
        rotated.q, rotated.k, v, mask.masked_fill(j > i, -math.inf), enable_gqa=True
    )
    found = attention(encoded.q, encoded.k, v, rate=encoded.rate, exposure=encoded.exposure)
    torch.testing.assert_close(found, expected)


def test_a_landmarks_exposure_is_not_rounded_to_zero():
    encoding, *inputs = build("nope+gape", disturbed=False)
    encoding.landmark.bias.data.fill_(20)
    exposure = encoding.bfloat16()(*(x.bfloat16() for x in inputs), POSITIONS).exposure
    torch.testing.assert_close(
        exposure, torch.full((1, KV_HEADS, N), math.exp(-20)), atol=0, rtol=1e-5
    )


@pytest.mark.parametrize("decay", ["alibi", "fox"])
def test_qdecay(decay):
    encoding, x, q, k = build(f"{decay}+qdecay")
    encoded = encoding(x, q, k, POSITIONS)
    gate = (1 + x @ encoding.gate.weight.T + encoding.gate.bias).relu().mT
    assert (encoded.rate == 0).any()
    if decay == "alibi":
        torch.testing.assert_close(
            encoded.rate, gate * torch.tensor([[4.0**-h] for h in (1, 2, 3, 4)])
        )
    else:
        forget = encoding.decay.forget
        torch.testing.assert_close(encoded.rate, gate)
        torch.testing.assert_close(
            encoded.tick, -(x @ forget.weight.T + forget.bias).sigmoid().log().mT
        )


@pytest.mark.parametrize("gate", ["relu", "sigmoid", "softplus"])
def test_qdecay_starts_as_the_plain_decay_and_keeps_its_floor(gate):
    encoding, *inputs = build("fox+qdecay", disturbed=False, gate=gate)
    torch.testing.assert_close(encoding(*inputs, POSITIONS).rate, torch.ones(1, HEADS, N))
    encoding, *inputs = build("fox+qdecay", gate=gate, floor=0.5)
    assert encoding(*inputs, POSITIONS).rate.min() == 0.5


@pytest.mark.parametrize("name", BUILTIN_ENCODINGS)
def test_the_query_gate_is_read_back_from_the_rate(name):
    whole, x, q, k = build(name)
    half = builtin_encoding(
        name, replace(SITE, own_heads=slice(2, 4), own_kv_heads=slice(1, 2)), OPTIONS
    )
    half.load_state_dict(whole.state_dict())
    found = half.query_gate(half(x, q[:, 2:], k[:, 1:], POSITIONS).rate)
    if not name.endswith(("qdecay", "gape")):
        assert found is None
        return
    weight, bias = whole.gate.weight, whole.gate.bias[:, None]
    expected = (
        softplus(torch.einsum("bhnd,hd->bhn", q, weight) + bias)
        if name.endswith("gape")
        else (1 + weight @ x.mT + bias).relu()
    )
    torch.testing.assert_close(found, expected[:, 2:])
