"""Feed a long input through a model's cache in chunks, so that memory follows the cache.

The results are those of one call, but for rounding.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .model_parts import encodings, frequency_buffers, unwrapped
from .patching import cache_in, replaced

CHUNK_TOKENS = 2048  # of all rows together
CHUNK_LOGITS = 1 << 25
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")
_KEYS_ONLY = (DynamicLayer, DynamicSlidingWindowLayer)  # with no recurrent state

Inputs = dict[str, Any]


@torch.no_grad()
def chunked_logits(
    model: Any, ids: Tensor, mask: Tensor | None = None, last: int | None = None
) -> Iterator[Tensor]:
    """Yield the logits of each row's `last` tokens, or of all, in order and a few at a time.

    `ids` and `mask` are [batch, tokens], as from `left_padded`. Each result is
    [batch, some tokens, vocabulary], in the model's dtype.
    """
    model = unwrapped(model)
    inputs = plain_inputs(model, ids, mask, last or ids.shape[1])
    size = max(1, CHUNK_LOGITS // (len(ids) * len(model.get_input_embeddings().weight)))
    for chunk, wanted in _chunks(model, inputs):
        forward = _layers_once(model, chunk)
        is_sliced = wanted > size and "logits_to_keep" in chunk and _layers(model) is not model
        # Not tensors of places, which a device map would move away from the last layer's output.
        places = [slice(n, min(n + size, 0) or None) for n in range(-wanted, 0, size)]
        with _rotating_as_whole(model, inputs):
            logits = (forward(logits_to_keep=places[0]) if is_sliced else forward()).logits
        if is_sliced:
            yield logits
            yield from (forward(logits_to_keep=x).logits for x in places[1:])
        elif wanted:
            yield from logits[:, -wanted:].split(size, 1)


def plain_inputs(model: Any, ids: Tensor, mask: Tensor | None, last: int) -> Inputs:
    """The inputs of one uncached call that wants the logits of the `last` tokens."""
    mask = torch.ones_like(ids) if mask is None else mask
    wished = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": last}
    taken = inspect.signature(unwrapped(model).forward).parameters
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    return inputs | {name: value for name, value in wished.items() if name in taken}


def _chunks(model: Any, inputs: Inputs) -> Iterator[tuple[Inputs, int]]:
    """Split a call. Each part comes with the number of its last tokens whose logits are wanted."""
    batch, tokens = _tokens(inputs).shape[:2]
    size, wanted = max(1, CHUNK_TOKENS // batch), inputs.get("logits_to_keep") or tokens
    if tokens <= size or not _can_split(model):
        yield inputs, wanted
        return
    shared: Inputs = {"use_cache": True}
    if cache_in(inputs) is None:
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else None
        shared[name or "past_key_values"] = DynamicCache(config=model.config)
    for start in range(0, tokens, size):
        end = min(start + size, tokens)
        chunk = {x: inputs[x][:, start:end] for x in _PER_TOKEN if inputs.get(x) is not None}
        if (mask := inputs.get("attention_mask")) is not None:
            chunk["attention_mask"] = mask[:, : mask.shape[1] - tokens + end]
        kept = max(0, end - max(start, tokens - wanted))
        yield inputs | shared | chunk | {"logits_to_keep": max(1, kept)}, kept


def _tokens(inputs: Inputs) -> Tensor:
    return inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]


def _can_split(model: Any) -> bool:
    """Whether the model is known to go on from its cache by many tokens at once."""
    if encodings(model):
        return True
    return (
        type(model).__module__.startswith("transformers.")
        and "logits_to_keep" in inspect.signature(model.forward).parameters
        and model._supports_default_dynamic_cache()
        and all(type(x) in _KEYS_ONLY for x in DynamicCache(config=model.config).layers)
    )


@contextmanager
def _rotating_as_whole(model: Any, inputs: Inputs) -> Iterator[None]:
    """Show every chunk's rotation the last position, by which dynamic RoPE and LongRoPE scale."""

    def rotate(forward: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        end = inputs["position_ids"].max().to(position_ids).expand_as(position_ids[..., :1])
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


def _layers_once(model: Any, inputs: Inputs) -> Callable[..., Any]:
    """`model(**inputs)`, whose layers run only the first time that it is called.

    The model's own forward pass must make the logits, since some scale or cap them.
    """
    decoder, kept = _layers(model), []
    layers = decoder.forward

    @functools.wraps(layers)
    def once(*args: Any, **kwargs: Any) -> Any:
        if not kept:
            kept.append(layers(*args, **kwargs))
        return kept[0]

    def forward(**changes: Any) -> Any:
        with replaced(decoder, "forward", once):
            return model(**inputs | changes)

    return forward


def _layers(model: Any) -> Any:
    """The module that runs all the layers, or `model` if transformers does not know it."""
    return model.base_model.get_decoder()
