"""A few rows of each layer's attention, in memory that is linear in the length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pretrain.errors import UserError

from .attention_tap import tapped
from .batch import left_padded
from .model_parts import describe, encodings, unwrapped, watching_attention
from .prefill import sliced_mlps


@torch.no_grad()
def visit_attention(
    model: Any, tokens: list[int], rows: Tensor, visit: Callable[[Tensor], None]
) -> None:
    """Call `visit` for each layer with the weights of those queries: [heads, rows, tokens]."""
    layers = 0

    def finish(logits: Tensor, window: int | None = None, sinks: Tensor | None = None) -> None:
        nonlocal layers
        layers += 1
        distances = _distances(rows, logits)
        logits.masked_fill_((distances < 0) | (distances >= (window or len(tokens))), -torch.inf)
        weights = logits.softmax(-1)
        if sinks is not None:
            weights *= (logits.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
        visit(weights)

    def stock(_: Any, q: Tensor, k: Tensor, mask: Any, options: Any) -> tuple[Tensor, Tensor]:
        logits = _logits(q, k, rows, options.get("scaling"))
        if cap := options.get("softcap"):
            logits = cap * (logits / cap).tanh()
        if isinstance(mask, Tensor) and mask.ndim == 4:
            part = mask[0, :, rows, : len(tokens)]
            logits += part.float().log() if part.dtype == torch.bool else part
            finish(logits)
        else:
            finish(logits, options.get("sliding_window"))
        return q, k

    def ours(_: Any, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        rate, exposure, clock = options["rate"], options["exposure"], options["clock"]
        logits = _logits(q, k, rows, None)
        if rate is not None:
            clock = (torch.ones_like(rate).double().cumsum(-1) if clock is None else clock)[0]
            decay = (clock[:, rows, None] - clock[:, None]).float() * rate[0, :, rows, None]
            if exposure is not None:
                decay *= exposure[0].repeat_interleave(q.shape[1] // k.shape[1], 0)[:, None]
            logits -= decay
        finish(logits, options["window"], options["sinks"])

    watching = watching_attention(model, ours) if encodings(model) else tapped(model, stock)
    with watching, sliced_mlps(model):
        unwrapped(model).base_model(input_ids=left_padded(model, [tokens])[0], use_cache=False)
    if not layers:
        raise UserError(
            f"cannot read the attention of {describe(model)}, which has code of its own"
        )


def _logits(q: Tensor, k: Tensor, rows: Tensor, scale: float | None) -> Tensor:
    groups = q[0, :, rows].unflatten(0, (k.shape[1], -1)).flatten(1, 2)
    products = (groups.float() @ k[0].float().mT).view(q.shape[1], len(rows), -1)
    return products * (scale or q.shape[-1] ** -0.5)


def _distances(rows: Tensor, logits: Tensor) -> Tensor:
    return rows.to(logits.device)[:, None] - torch.arange(logits.shape[-1], device=logits.device)
