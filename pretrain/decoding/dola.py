"""DoLa (arXiv 2309.03883): contrast the last layer with the earlier one that differs most."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor

from pretrain.config.section import Positive, Share
from pretrain.patching import forward_through

from .decoder import Decoder
from .model_parts import decoder_layers

_BUCKET = 20  # layers at most, every other one of which is a candidate


class DoLaLow(Decoder):
    high: ClassVar[bool] = False

    plausibility: Share = 0.1
    """A token needs this share of the best token's probability."""
    repetition_penalty: Positive = 1.2

    def settings(self) -> dict[str, Any]:
        return {"repetition_penalty": self.repetition_penalty}

    def candidates(self, layers: int, tied: bool) -> range:
        """The early layers that may be contrasted. Candidate n is the state after n layers."""
        if self.high:
            return range(max(layers // 2, layers - _BUCKET), layers, 2)
        first = min(2, layers - 1) if tied else 0  # a tied head would read the input token back
        return range(first, max(first + 1, min(layers // 2, _BUCKET)), 2)

    def contrast(self, final: Tensor, early: Tensor) -> Tensor:
        """Subtract the log-probabilities of the early layer that differs most from the final.

        `final` is [..., vocabulary], and `early` is [candidates, ..., vocabulary].
        """
        final, early = final.float().log_softmax(-1), early.float().log_softmax(-1)
        p, q = final.exp(), early.exp()
        entropy = torch.special.entr
        divergence = (entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2).sum(-1, keepdim=True)
        premature = early.take_along_dim(divergence.argmax(0, keepdim=True), 0)[0]
        implausible = (p < self.plausibility * p.amax(-1, keepdim=True)) | (p == 0)
        return (final - premature).masked_fill(implausible, -math.inf)

    def patches(self, model: Any) -> AbstractContextManager[None]:
        layers, head = decoder_layers(model), model.get_output_embeddings()
        tied = head.weight is model.get_input_embeddings().weight
        if head.weight.is_meta:  # offloading parts the two
            tied = model.config.tie_word_embeddings

        def contrasted(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
            states: list[Tensor] = []
            keep = functools.partial(_keep_input, states, inputs.get("logits_to_keep", 0))
            with ExitStack() as hooks:
                for n in self.candidates(len(layers), tied):
                    hooks.enter_context(layers[n].register_forward_pre_hook(keep, with_kwargs=True))
                output = forward(**inputs)
            early = head(torch.stack([x.to(states[0].device, head.weight.dtype) for x in states]))
            output.logits = self.contrast(output.logits, early.to(output.logits.device))
            return output

        return forward_through(model, contrasted)


class DoLaHigh(DoLaLow):
    high: ClassVar[bool] = True


def _keep_input(states: list[Tensor], last: int, _: Any, args: Any, kwargs: Any) -> None:
    """Add a copy of a layer's `last` inputs to `states`, so that the rest can be freed."""
    states.append((args[0] if args else kwargs["hidden_states"])[:, -last:].clone())
