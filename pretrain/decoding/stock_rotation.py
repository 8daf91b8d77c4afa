"""Find out how each layer of a stock transformers model rotates, by watching it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .attention_tap import tapped
from .model_parts import frequency_buffers, input_device

Frequencies = Callable[[], Tensor]  # read at each use, since some change with the length
_NOISE = 0.05  # relative; well above bfloat16's rounding


def turned(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate `x` by `angles`. Pair j is columns j and j + pairs. Further columns do not turn."""
    pairs, cos, sin = angles.shape[-1], angles.cos(), angles.sin()
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)


@torch.no_grad()
def frequencies_by_layer(model: Any) -> dict[Any, Frequencies]:
    """Measure each rotating attention module's frequencies. Empty unless `turned` fits them all.

    Given one token over and over, a layer's keys differ only by their rotation.
    """
    tables = [
        functools.partial(getattr, module, name)
        for module, names in frequency_buffers(model).items()
        for name in names
    ]
    found: dict[Any, Frequencies] = {}
    errors = []

    def watch(module: Any, q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        def error(table: Frequencies) -> float:
            if 2 * len(table()) > k.shape[-1]:
                return torch.inf
            angles = torch.arange(k.shape[2], device=k.device)[:, None] * table().to(k.device)
            return float((turned(k[:, :, :1].expand_as(k), angles) - k).norm() / k.norm())

        if error(lambda: torch.zeros(1)) > _NOISE:
            found[module] = min(tables, key=error)
            errors.append(error(found[module]))
        return q, k

    if tables:
        token = model.config.get_text_config().vocab_size // 2
        with tapped(model, watch):
            model(input_ids=torch.full((1, 16), token, device=input_device(model)), use_cache=False)
    return found if max(errors, default=0) <= _NOISE else {}
