import math

import pytest
import torch

from decay_attention import attention
from tests.kernels.cases import make_inputs

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("decay", ["gape", "all"])
@pytest.mark.parametrize(("window", "sinks"), [(None, False), (1, True), (2, False), (None, True)])
def test_reference_is_the_formula(decay, window, sinks):
    x = make_inputs(
        12, m=9, heads=4, kv_heads=2, decay=decay, documents=3, padding=0.4, rate=1, sinks=sinks
    )
    x = {
        name: t.double() if t.is_floating_point() else t for name, t in x.items() if name != "d_out"
    }
    out, stats = attention(**x, window=window, scale=0.3, backend="reference", return_stats=True)

    docs, mask = x["doc_ids"][0], x["key_mask"][0]
    empty_rows = 0
    for head in range(4):
        clock = x["clock"][0, head] if "clock" in x else [mask[: j + 1].sum() for j in range(12)]
        for row, i in enumerate(range(3, 12)):
            weights = {
                j: math.exp(
                    0.3 * x["q"][0, head, row] @ x["k"][0, head // 2, j]
                    - x["rate"][0, head, row]
                    * x["exposure"][0, head // 2, j]
                    * (clock[i] - clock[j])
                )
                for j in range(i + 1)
                if mask[j] and docs[j] == docs[i] and mask[j + 1 : i + 1].sum() < (window or 12)
            }
            total = sum(weights.values()) + (math.exp(x["sinks"][head]) if sinks else 0)
            expected = sum(
                (w / total * x["v"][0, head // 2, j] for j, w in weights.items()),
                torch.zeros(16, dtype=torch.float64),
            )
            empty_rows += not weights
            torch.testing.assert_close(out[0, head, row], expected, rtol=0, atol=1e-12)
            assert stats.lse[0, head, row].exp().item() == pytest.approx(total)
    assert 0 < empty_rows < 36


def test_without_decay_it_is_torchs_attention():
    x = make_inputs(50, heads=4, kv_heads=2, decay="none", dtype=torch.float64)
    qkv = x["q"], x["k"], x["v"]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *qkv, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(attention(*qkv, backend="reference"), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 8, 16)}, r"q must be \[batch, heads, m, d\]"),
        ({"q": torch.zeros(1, 2, 9, 16)}, "m = 9 and n = 8"),
        ({"k": torch.zeros(1, 3, 8, 16)}, "multiple of k's 3"),
        ({"v": torch.zeros(1, 1, 8, 16).half()}, "share a floating dtype"),
        ({"rate": torch.zeros(1, 8, 2)}, r"rate must be \[batch, heads, m\] = \[1, 2, 8\]"),
        ({"rate": -torch.ones(1, 2, 8)}, "rate must not be negative"),
        ({"clock": -torch.arange(16.0).view(1, 2, 8)}, "clock must never decrease"),
        ({"doc_ids": torch.tensor([[0, 0, 1, 1, 0, 0, 2, 2]])}, "doc_ids must never decrease"),
        *(({"window": x}, "must be an int of 1 or more") for x in (-1, 0, 4.0, True, "4", (3, 0))),
        ({"sinks": torch.zeros(1)}, r"sinks must be \[heads\] = \[2\]"),
        ({"sinks": torch.zeros(2, dtype=torch.long)}, "sinks must have a floating dtype"),
        ({"tolerance": -1}, "tolerance"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"backend": "flash"}, "flash backend has no decay"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    inputs = make_inputs(8) | change
    del inputs["d_out"]
    with pytest.raises(ValueError, match=message):
        attention(**inputs)
