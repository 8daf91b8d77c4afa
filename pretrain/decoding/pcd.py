"""Positional Contrastive Decoding (arXiv 2506.08371). docs/decoding.md has the maths.

Both passes run as one batch: the standard rows, then the same rows with a local-aware encoding.
The cache therefore holds two caches, one above the other. On an empty cache, a long call's passes
take turns instead: doubled, it would need twice the activations, and more than twice the time.
"""

import copy
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from weakref import WeakSet

import torch
from pydantic import Field
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pretrain.config.section import Count, Share
from pretrain.errors import UserError
from pretrain.patching import cache_in, forward_through, hidden, replaced

from .decoder import Decoder, Logits, unpatched
from .local_pass import Locality, LocalPass
from .model_parts import describe, input_device
from .prefill import in_chunks
from .two_rows import fast_two_row_linear

_PER_ROW = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
LONG_PROMPT = 512  # tokens
PAPERS_RATIO = 1e-4
_RESPONSIVE: WeakSet[Any] = WeakSet()


class PCD(Decoder):
    alpha: Share = 0.2
    """How far the slow pairs move toward the frequencies of the smaller base."""
    beta: Annotated[float, Field(ge=0, le=1e9)] = 2.5
    """The strength of the contrast. 0 is plain decoding."""
    ratio: Annotated[float, Field(ge=1e-12, le=1)] | None = None
    """The smaller base, as a share of the model's. Default: see `ratio_for`."""
    gamma: Count = 30
    """How many of the standard pass's best tokens may be chosen."""
    rate_factor: Annotated[float, Field(ge=1, le=1e9)] = 2.0
    """Without rotation, the local pass decays this many times as fast."""
    gate_floor: Annotated[float, Field(ge=0, le=1e9)] = 1.0
    """Before that, it raises QDecay's gate to at least this."""

    def ratio_for(self, bases: Collection[float]) -> float:
        """`ratio`, or the paper's. Where that would take a base B to 1 or less, B goes to √B."""
        least = min(bases, default=math.inf)
        return self.ratio or (PAPERS_RATIO if least * PAPERS_RATIO > 1 else least**-0.5)

    def contrast(self, standard: Tensor, local: Tensor) -> Tensor:
        """(1 + β)·L − β·L* for the top γ tokens of L, and −inf for the others."""
        standard = standard.float()
        if not self.beta:
            return standard
        best, tokens = standard.topk(min(self.gamma, standard.shape[-1]))
        scores = best + self.beta * (best - local.gather(-1, tokens))
        scores = scores.masked_fill(best == -math.inf, -math.inf)  # the model has banned these
        return torch.full_like(standard, -math.inf).scatter(-1, tokens, scores)

    def logits(self, model: Any, **inputs: Any) -> Logits:
        model = unpatched(model)
        local_pass = self._local_pass(model)
        output = in_chunks(model, lambda **chunk: self._both(local_pass, model, chunk), inputs)
        standard, local = output.logits.chunk(2)
        return Logits(standard.float(), self.contrast(standard, local))

    @contextmanager
    def patches(self, model: Any) -> Iterator[None]:
        local_pass = self._local_pass(model)
        if not self.beta:
            yield
            return

        def contrasted(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
            output = self._both(local_pass, forward, inputs)
            output.logits = self.contrast(*output.logits.chunk(2))
            return output

        def follow_beams(cache: Any, beams: Tensor) -> Any:
            cache.reorder_cache(torch.cat([beams, beams + len(beams)]))
            return cache

        with (
            forward_through(model, contrasted),
            replaced(model, "_reorder_cache", follow_beams),
            fast_two_row_linear(model),
            hidden(model, "_cache"),  # transformers 4 would reuse a static cache of half the rows
        ):
            yield

    def _local_pass(self, model: Any) -> LocalPass:
        local_pass = LocalPass(model)
        if model not in _RESPONSIVE:
            _check_response(model, local_pass)
            _RESPONSIVE.add(model)
        for base in local_pass.bases:
            if self.beta and self.ratio and base * self.ratio <= 1:
                warnings.warn(
                    f"PCD's smaller base is B' = {self.ratio:g} × {base:g} = {base * self.ratio:g}"
                    f", so its frequencies do not fall from pair to pair; a ratio above "
                    f"{1 / base:g} avoids that",
                    stacklevel=2,
                )
        return local_pass

    def _both(
        self, local_pass: LocalPass, forward: Callable[..., Any], inputs: dict[str, Any]
    ) -> Any:
        given = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        batch = len(given)
        _check_inputs(inputs, batch)
        doubled = {name: _doubled(name, inputs[name], batch) for name in _PER_ROW if name in inputs}
        rows = torch.arange(2 * batch, device=given.device) >= batch
        locality = Locality(
            self.alpha, self.ratio_for(local_pass.bases), self.rate_factor, self.gate_floor
        )
        if given.shape[1] >= LONG_PROMPT and _can_take_turns(inputs):
            return _in_turn(
                lambda local: local_pass.on(rows[:batch] | local, locality), forward, inputs
            )
        with local_pass.on(rows, locality):
            return forward(**inputs | doubled)


def _can_take_turns(inputs: dict[str, Any]) -> bool:
    cache = cache_in(inputs)
    if inputs.get("output_hidden_states") or inputs.get("output_attentions"):
        return False
    if cache is None:
        return inputs.get("use_cache") is False
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    plain = type(cache) is DynamicCache and all(type(x) in kinds for x in cache.layers)
    return plain and not cache.offloading and not cache.get_seq_length()


def _in_turn(
    side: Callable[[bool], Any], forward: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    """Run the two sides one after the other, leaving logits and cache as one doubled pass would."""
    cache = cache_in(inputs)
    second = copy.deepcopy(cache)  # it is empty
    names = [name for name, value in inputs.items() if value is cache and cache is not None]
    with side(False):
        output = forward(**inputs)
    with side(True):
        local = forward(**inputs | dict.fromkeys(names, second)).logits
    output.logits = torch.cat([output.logits, local])
    for layer in getattr(cache, "layers", []):
        other = second.layers.pop(0)
        for name, x in vars(layer).items():  # keys, values, and in our models the gates
            if isinstance(x, Tensor) and x.ndim:
                setattr(layer, name, torch.cat([x, getattr(other, name)]))
    return output


def _doubled(name: str, value: Any, batch: int) -> Any:
    if isinstance(value, dict):  # a mask for each type of layer
        return {key: _doubled(name, mask, batch) for key, mask in value.items()}
    axis = -2 if name == "position_ids" else 0  # some models have several positions a token
    if value is None or value.shape[axis] != batch:  # one row stands for all
        return value
    return torch.cat([value, value], axis)


def _check_inputs(inputs: dict[str, Any], batch: int) -> None:
    for name, value in inputs.items():
        if name not in _PER_ROW and isinstance(value, Tensor) and value.ndim > 1:
            raise UserError(f"PCD cannot take `{name}`; it decodes text only")
    for layer in getattr(cache_in(inputs), "layers", [])[:1]:
        keys = getattr(layer, "keys", None)
        if keys is not None and keys.ndim == 4 and len(keys) != 2 * batch:
            raise UserError("this cache was not made under PCD, which needs two; leave it out")


@torch.no_grad()
def _check_response(model: Any, local_pass: LocalPass) -> None:
    """Refuse a model whose logits ignore even an extreme local pass: PCD would do nothing."""
    if local_pass.rotaries or local_pass.tables or local_pass.encodings:
        ids, logits = torch.arange(1, 9, device=input_device(model))[None], []
        extreme = Locality(alpha=1, ratio=1e-8, rate_factor=1e9, gate_floor=1)
        for local in (False, True):
            with local_pass.on(torch.tensor([local], device=ids.device), extreme):
                logits.append(model(input_ids=ids, use_cache=False).logits)
        if not torch.equal(*logits):
            return
    raise UserError(
        f"{describe(model)} has no rotation or decay that PCD can change, so there is nothing to "
        "contrast; choose another decoder"
    )
