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

from pretrain.patching import cache_in, replaced

from .chunk_patches import rotating_up_to, without_causal_masks
from .model_parts import encodings, unwrapped

CHUNK_TOKENS = 4096  # of all rows together. Fewer save little memory, and cost time
CHUNK_LOGITS = 1 << 25
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")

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
        wanted = min(wanted, last or wanted)  # not every model takes logits_to_keep
        forward = _layers_once(model, chunk)
        is_sliced = wanted > size and "logits_to_keep" in chunk and _layers(model) is not model
        # Not tensors of places, which a device map would move away from the last layer's output.
        places = [slice(n, min(n + size, 0) or None) for n in range(-wanted, 0, size)]
        with _as_part(model, chunk, inputs):
            logits = (forward(logits_to_keep=places[0]) if is_sliced else forward()).logits
        if is_sliced:
            yield logits
            yield from (forward(logits_to_keep=x).logits for x in places[1:])
        elif wanted:
            yield from logits[:, -wanted:].split(size, 1)


def in_chunks(model: Any, forward: Callable[..., Any], inputs: Inputs) -> Any:
    """Return `forward(**inputs)`, which calls `model`, having run it a chunk at a time."""
    logits = []
    for chunk, wanted in _chunks(model, inputs):
        with _as_part(model, chunk, inputs):
            output = forward(**chunk)
        logits += [output.logits] if wanted else []
    output.logits = torch.cat(logits, 1) if logits[1:] else logits[0]
    return output


@contextmanager
def sliced_mlps(model: Any) -> Iterator[None]:
    """For a call that cannot be split, run at least its MLPs, the widest part, in chunks."""

    def sliced(forward: Any, x: Tensor) -> Tensor:
        parts = x.split(max(1, CHUNK_TOKENS // len(x)), 1)
        return torch.cat([forward(part) for part in parts], 1) if parts[1:] else forward(x)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            is_dense = name.endswith(".mlp") and hasattr(module, "gate_proj")
            if is_dense and len(inspect.signature(module.forward).parameters) == 1:
                patched = functools.partial(sliced, module.forward)
                stack.enter_context(replaced(module, "forward", patched))
        yield


def plain_inputs(model: Any, ids: Tensor, mask: Tensor | None, last: int) -> Inputs:
    """The inputs of one uncached call that wants the logits of the `last` tokens."""
    mask = torch.ones_like(ids) if mask is None else mask
    wished = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": last}
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    return inputs | {name: x for name, x in wished.items() if _takes(unwrapped(model), name)}


def _chunks(model: Any, inputs: Inputs) -> Iterator[tuple[Inputs, int]]:
    """Split a call. Each part comes with the number of its last tokens whose logits are wanted."""
    given = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
    batch, tokens = given.shape[:2]
    size, wanted = max(1, CHUNK_TOKENS // batch), inputs.get("logits_to_keep") or tokens
    if tokens <= size or not (_is_plain(model, inputs) and _goes_on_from_cache(model)):
        yield inputs, wanted
        return
    shared: Inputs = {"use_cache": True}
    if cache_in(inputs) is None:
        name = "cache" if _takes(model, "cache") else "past_key_values"
        shared[name] = DynamicCache(config=model.config)
    for start in range(0, tokens, size):
        end = min(start + size, tokens)
        chunk = {x: inputs[x][:, start:end] for x in _PER_TOKEN if inputs.get(x) is not None}
        if (mask := inputs.get("attention_mask")) is not None:
            chunk["attention_mask"] = mask[:, : mask.shape[1] - tokens + end]
        if (columns := inputs.get("cache_position")) is not None:  # in transformers 4
            chunk["cache_position"] = columns[start:end]
        kept = max(0, end - max(start, tokens - wanted))
        yield inputs | shared | chunk | {"logits_to_keep": max(1, kept)}, kept


def _is_plain(model: Any, inputs: Inputs) -> bool:
    """Whether a call has only text and its positions, and wants only logits and a dynamic cache."""
    known = (*_PER_TOKEN, "attention_mask", "cache_position")
    by_token = (inputs.get(name) for name in ("attention_mask", "position_ids"))
    return not (
        any(isinstance(x, Tensor | dict) for name, x in inputs.items() if name not in known)
        or any(x for name, x in inputs.items() if name.startswith("output_"))
        or any(getattr(x, "ndim", 0) != 2 for x in by_token if x is not None)
        or (inputs.get("position_ids") is None and _takes(model, "position_ids"))
        or getattr(cache_in(inputs), "is_compileable", False)
    )


def _goes_on_from_cache(model: Any) -> bool:
    """Whether the model is known to take many tokens at once after those in its cache."""
    if encodings(model):
        return True
    if not (
        type(model).__module__.startswith("transformers.")
        and _takes(model, "logits_to_keep")
        and (_takes(model, "cache") or _takes(model, "past_key_values"))
        and model._supports_default_dynamic_cache()
        and all(getattr(x, "is_causal", True) for x in _layers(model).modules())
    ):
        return False
    # No recurrent state; and no window from a stray key, which the cache obeys and the model not.
    known = inspect.signature(type(model.config.get_text_config())).parameters
    has_windows = known.keys() & {"sliding_window", "attention_chunk_size"}
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if has_windows else (DynamicLayer,)
    return all(type(x) in kinds for x in DynamicCache(config=model.config).layers)


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


@contextmanager
def _as_part(model: Any, chunk: Inputs, whole: Inputs) -> Iterator[None]:
    with ExitStack() as stack:
        if chunk is not whole:
            stack.enter_context(without_causal_masks())
            if whole.get("position_ids") is not None:
                stack.enter_context(rotating_up_to(model, whole["position_ids"].max()))
        yield


def _layers_once(model: Any, inputs: Inputs) -> Callable[..., Any]:
    """`model(**inputs)`, whose layers run only the first time that it is called.

    The model's own forward pass must make the logits, since some scale or cap them.
    """
    decoder, kept = _layers(model), list[Any]()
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
