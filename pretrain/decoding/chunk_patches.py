"""What a stock transformers model needs for a chunk to be as exact and as fast as one call."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from decay_attention import attention
from pretrain.patching import replaced

from .attention_tap import registered
from .model_parts import frequency_buffers


@contextmanager
def rotating_up_to(model: Any, last: Tensor) -> Iterator[None]:
    """Show each rotation the `last` position too, since dynamic RoPE and LongRoPE scale by it."""

    def rotate(forward: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        end = last.to(position_ids).expand_as(position_ids[..., :1])
        tables = forward(x, torch.cat([position_ids, end], -1), *args, **kwargs)
        if isinstance(tables, Tensor):
            return tables[..., :-1, :]
        return tuple(table[..., :-1, :] for table in tables)

    with ExitStack() as stack:
        for module in frequency_buffers(model):
            if any(x in str(getattr(module, "rope_type", "")) for x in ("dynamic", "longrope")):
                patched = functools.partial(rotate, module.forward)
                stack.enter_context(replaced(module, "forward", patched))
        yield


def without_causal_masks() -> AbstractContextManager[None]:
    """Where SDPA's mask is merely causal, use our attention, which needs none after a cache.

    With a mask, SDPA leaves its fastest kernel, and copies the mask and any shared keys.
    """
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
        mask = args[0] if args else options["attention_mask"]
        extras = args[1:] or options.get("dropout") or options.get("position_bias") is not None
        if extras or not (
            k.shape == v.shape and q.dtype == k.dtype == v.dtype and _is_causal(mask)
        ):
            return sdpa(module, q, k, v, *args, **options)
        out = attention(q, k, v, scale=options.get("scaling"), tolerance=0)
        return out.transpose(1, 2).contiguous(), None

    return registered("sdpa", attend)


def _is_causal(mask: Tensor | None) -> bool:
    if mask is None or mask.dtype != torch.bool:
        return False
    new = mask.shape[-2]
    cached, own = mask[..., :-new].view(torch.uint8), mask[..., -new:]  # bytes reduce faster
    return bool(cached.numel() and cached.amin()) and own.equal(torch.ones_like(own).tril())
