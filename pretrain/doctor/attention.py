"""Check the attention backend that a run would use against the reference in float64."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from decay_attention import attention, choose_backend
from pretrain.config import Config
from pretrain.training.fitting import with_dtype

from .finding import Finding

_TOKENS = 333  # several tiles, and no multiple of one
TOLERANCE = {"float32": 1e-3, "bfloat16": 4e-2}


def check(config: Config) -> Iterator[Finding]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype, size = with_dtype(config).train.dtype, config.model.head_size or 0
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

    error, where = relative_errors(
        functools.partial(attention, backend=backend), inputs, d_out
    ).max(0)
    names = ["the output", *(f"the gradient of {name}" for name in inputs)]
    tried = f"the {backend} backend in {dtype}, head size {size}"
    if error > TOLERANCE[dtype]:
        yield Finding(
            "FAIL",
            f"{tried}: {names[where]} is off by {error:.0e} of the reference",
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
    """Draw attention's inputs, with grouped heads and every gate, and its output's gradient."""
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


def relative_errors(
    function: Callable[..., Any],
    inputs: dict[str, Tensor],
    d_out: Tensor,
    shard: Callable[[Tensor], Tensor] = lambda whole: whole,
) -> Tensor:
    """The error of the output and of each gradient, against the reference backend in float64."""
    doc_ids = (torch.arange(d_out.shape[2], device=d_out.device) >= 50).long()[None]

    def results(run: Callable[..., Any], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        leaves = {name: change(x).detach().requires_grad_() for name, x in inputs.items()}
        out = run(**leaves)
        return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), change(d_out))]

    found = results(functools.partial(function, doc_ids=shard(doc_ids)), shard)
    reference = functools.partial(attention, doc_ids=doc_ids, backend="reference")
    pairs = zip(found, map(shard, results(reference, Tensor.double)), strict=True)
    return torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).nan_to_num(torch.inf)
