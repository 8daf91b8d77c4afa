"""Ms-PoE (arXiv 2403.04797): each head divides positions by a ratio of its own.

Rotations add up, so the model rotates as it always does and we turn q and k back a little.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from pretrain.config.section import Natural, Positive
from pretrain.errors import UserError
from pretrain.patching import cache_in, forward_through

from .attention_tap import tapped
from .decoder import Decoder
from .model_parts import decoder_layers, describe, parts_named
from .prefill import sliced_mlps
from .stock_rotation import Frequencies, frequencies_by_layer, turned

Ratio = Annotated[float, Field(ge=1e-3, le=1e9)]


class MsPoE(Decoder):
    # A layer's ratios come from the prompt's last token, and change every token in later layers.
    takes_chunks: ClassVar[bool] = False

    min_ratio: Ratio = 1.2
    max_ratio: Ratio = 1.8
    threshold: Positive = 3.0
    """A key stands out if it gets this many times the mean attention."""
    first_layer: Natural = 2

    def settings(self) -> dict[str, Any]:
        return {"use_cache": True}  # or every step would rank the heads anew

    def ratios(self, q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        """[batch, kv heads], from the prompt's keys and its last query, all unrotated."""
        heads, real = k.shape[1], mask.to(k.device).bool()[:, None, None]
        logits = q.unflatten(1, (heads, -1)).float() @ k.float().mT / k.shape[-1] ** 0.5
        weights = logits.masked_fill(~real, -torch.inf).softmax(-1)
        awareness = (weights * real.sum(-1, keepdim=True) > self.threshold).sum((2, 3))
        rank = awareness.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return torch.linspace(self.min_ratio, self.max_ratio, heads, device=k.device)[rank]

    @contextmanager
    def patches(self, model: Any) -> Iterator[None]:
        layers = decoder_layers(model)
        if self.first_layer >= len(layers):
            raise UserError(
                f"Ms-PoE starts at layer {self.first_layer}, from 0, and this model has "
                f"{len(layers)}; use --decoder ms-poe:first_layer=0"
            )
        later = layers[self.first_layer :]
        ropes, inside = parts_named("Rope", later), set(later.modules())
        stock = {x: table for x, table in frequencies_by_layer(model).items() if x in inside}
        if not (ropes or stock):
            raise UserError(
                f"Ms-PoE needs a model that rotates as Llama does, and {describe(model)} does not; "
                "choose another decoder"
            )
        scaling = _Scaling(self, stock)
        with ExitStack() as stack:
            for rope in ropes:
                stack.enter_context(rope.register_forward_hook(scaling.after_rope))
            if stock:
                stack.enter_context(tapped(model, scaling.in_attention))
            stack.enter_context(forward_through(model, scaling.forward))
            stack.enter_context(sliced_mlps(model))
            yield


class _Scaling:
    """Ranks each layer's heads on the prompt, and keeps their ratios until the next prompt."""

    def __init__(self, options: MsPoE, frequencies: dict[Any, Frequencies]) -> None:
        self.options, self.frequencies = options, frequencies
        self.ratios: dict[Any, Tensor] = {}
        self.inputs: dict[str, Any] = {}

    def forward(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        cache, self.inputs = cache_in(inputs), inputs
        fresh = cache is None or not cache.get_seq_length()
        if getattr(cache, "is_compileable", False) or not (fresh or self.ratios):
            raise UserError("Ms-PoE needs a dynamic cache that it has filled itself")
        if fresh:
            self.ratios.clear()
        return forward(**inputs)

    def rank(self, layer: Any, q: Tensor, k: Tensor) -> None:
        """Set the layer's ratios from the prompt's q and k.

        The prompt ends at the first token whose logits are kept, or else at the last.
        """
        end = k.shape[2] + 1 - (self.inputs.get("logits_to_keep") or 1)
        mask = self.inputs.get("attention_mask")
        mask = torch.ones(len(k), end) if mask is None else mask[:, :end]
        self.ratios[layer] = self.options.ratios(q[:, :, end - 1], k[:, :, :end], mask)

    def after_rope(self, rope: Any, args: Any, encoded: Any) -> Any:
        _, q, k, positions = args
        if rope not in self.ratios:
            self.rank(rope, q, k)
        angles = positions[:, None, :, None] * rope.frequencies(q.device)
        q, k = self.slowed(rope, encoded.q, encoded.k, angles)
        return encoded._replace(q=q, k=k)

    def in_attention(self, module: Any, q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        if module not in self.frequencies:
            return q, k
        # Only distances count, so positions may end at 0, whatever the padding or the window.
        positions = torch.arange(1 - k.shape[2], 1, device=k.device)
        angles = positions[:, None] * self.frequencies[module]().to(k.device)
        if module not in self.ratios:
            self.rank(module, turned(q, -angles), turned(k, -angles))
        return self.slowed(module, q, k, angles)

    def slowed(self, layer: Any, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        back = angles * (1 / self.ratios[layer] - 1)[..., None, None]
        groups = q.unflatten(1, (k.shape[1], -1))
        return turned(groups, back[:, :, None, -q.shape[2] :]).flatten(1, 2), turned(k, back)
