"""The backend that a run would use, against the reference in float64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from decay_attention import attention, choose_backend
from pretrain.config import Config

from .finding import Finding

_TOKENS = 333  # several tiles, and no multiple of one
TOLERANCE = {"float32": 1e-3, "bfloat16": 4e-2}


def check(config: Config) -> Iterator[Finding]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype, size = config.train.dtype, config.model.head_size or 0
    inputs, d_out = random_inputs(getattr(torch, dtype), size, device)
    if config.attention.backend == "flash":  # it has no decay
        inputs = {name: inputs[name] for name in "qkv"}
    try:
        backend = choose_backend(
            inputs["q"], backend=config.attention.backend, decay="rate" in inputs, packed=True
        )
    except ValueError as refusal:
        yield Finding("FAIL", str(refusal), "set attention.backend=auto")
        return

    ours = _results(inputs, d_out, backend=backend)
    exact = {name: x.double() for name, x in inputs.items()}
    reference = _results(exact, d_out.double(), backend="reference")
    errors = torch.stack([(ours[x] - y).norm() / y.norm() for x, y in reference.items()])
    error, where = errors.nan_to_num(torch.inf).max(0)
    tried = f"the {backend} backend in {dtype}, head size {size}"
    if error > TOLERANCE[dtype]:
        yield Finding(
            "FAIL",
            f"{tried}: {list(reference)[where]} is off by {error:.0e} of the reference",
            "do not train with it; install the torch and triton of constraints.txt, empty "
            "~/.triton/cache, or set another attention.backend",
        )
        return
    yield Finding("ok", f"{tried}: output and {len(inputs)} gradients off by {error:.0e} at most")
    if device == "cuda" and backend in ("cpu", "reference"):
        yield Finding(
            "warn",
            "that backend is slow on a GPU",
            "`pretrain doctor CONFIG attention.backend=triton` says what keeps Triton from running",
        )


def random_inputs(
    dtype: torch.dtype, size: int, device: str, tokens: int = _TOKENS, kv_heads: int = 2
) -> tuple[dict[str, Tensor], Tensor]:
    """Grouped heads with every gate, and rates from none to enough for pruning."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, d_out = (
        torch.randn(1, group * kv_heads, tokens, size, generator=generator).to(device, dtype)
        for group in (2, 1, 1, 2)
    )
    rate, exposure, tick = (
        torch.rand(1, group * kv_heads, tokens, generator=generator).to(device)
        for group in (2, 1, 2)
    )
    gates = {"rate": (rate - 0.2).relu(), "exposure": exposure, "clock": tick.double().cumsum(-1)}
    return {"q": q, "k": k, "v": v} | gates, d_out


def _results(inputs: dict[str, Tensor], d_out: Tensor, **options: Any) -> dict[str, Tensor]:
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    doc_ids = (torch.arange(_TOKENS, device=d_out.device) >= 50).long()[None]
    gates: dict[str, Any] = {name: x for name, x in leaves.items() if name not in ("q", "k", "v")}
    out = attention(leaves["q"], leaves["k"], leaves["v"], doc_ids=doc_ids, **gates, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    names = (f"the gradient of {name}" for name in leaves)
    return {"the output": out.detach(), **dict(zip(names, gradients, strict=True))}
