"""The standard workloads of tools/bench_attention.py. The gates are synthetic, except in `recall`.

Its rates are drawn from those of the `recall` preset's eight heads, trained with seed 3, on real
text at 64K. `tools/trained_pairs.py --rates` wrote their distribution to recall_rates.json.
"""

import json
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, rms_norm

STANDARD = ("qdecay", "gape", "alibi", "fox")
WORKLOADS = (*STANDARD, "recall", "rate0", "none")  # the last two: every rate is 0, and no decay


def workload(
    name: str,
    n: int,
    heads: int,
    d: int,
    dtype: torch.dtype,
    device: torch.device,
    batch: int = 1,
    kv_heads: int | None = None,
) -> dict[str, Tensor]:
    """`attention`'s arguments. All that a model would learn wants a gradient."""
    torch.manual_seed(0)
    kv_heads = kv_heads or heads
    q, k, v = (torch.randn(batch, count, n, d) for count in (heads, kv_heads, kv_heads))
    inputs = {"q": rms_norm(q, [d]).to(dtype), "k": rms_norm(k, [d]).to(dtype), "v": v.to(dtype)}
    inputs |= _gates(name, batch, heads, kv_heads, n)
    fixed = {"rate"} if name in ("alibi", "fox") else set()
    return {key: x.to(device).requires_grad_(key not in fixed) for key, x in inputs.items()}


def _gates(name: str, batch: int, heads: int, kv_heads: int, n: int) -> dict[str, Tensor]:
    def uniform(low: float, high: float, count: int = heads) -> Tensor:
        return torch.empty(batch, count, n).uniform_(low, high)

    slopes = (2 ** (-8 * torch.arange(1, heads + 1) / heads))[None, :, None].repeat(batch, 1, n)
    if name == "alibi":
        return {"rate": slopes}
    if name == "qdecay":
        return {"rate": slopes * uniform(0.5, 1.5) * (uniform(0, 1) >= 0.1)}
    if name == "recall":
        trained = json.loads(Path(__file__).with_name("recall_rates.json").read_bytes())
        trained = [trained[head % len(trained)] for head in range(heads)]
        quantiles, off = (torch.tensor([x[key] for x in trained]) for key in ("quantiles", "off"))
        drawn = torch.randint(quantiles.shape[1], (batch, heads, n))
        rate = quantiles.expand(batch, -1, -1).gather(2, drawn)
        return {"rate": rate * (uniform(0, 1) >= off[:, None])}
    if name == "gape":
        exposure = uniform(0.5, 1, kv_heads).masked_fill(uniform(0, 1, kv_heads) < 0.02, 1e-4)
        return {"rate": 0.02 * uniform(0.5, 1.5), "exposure": exposure}
    if name == "fox":
        ticks = -logsigmoid(3 + torch.randn(batch, heads, n))
        return {"rate": torch.ones(batch, heads, n), "clock": ticks.double().cumsum(-1)}
    return {"rate": torch.zeros(batch, heads, n)} if name == "rate0" else {}
