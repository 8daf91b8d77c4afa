"""Watch a model of ours attend, and count the query-key pairs that it computes."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from decay_attention import Stats
from pretrain.decoding.model_parts import encodings
from pretrain.patching import replaced


class Call(NamedTuple):
    """One layer's attention, for a chunk of a prompt or for a new token."""

    encoding: Any
    arguments: dict[str, Any]  # of `attention` or `decoding_step`
    computed: Tensor  # [batch, heads]: pairs, with those that only fill a tile
    causal: Tensor  # [batch]: each head's pairs under dense attention, without padding
    stats: Stats | None  # if it pruned for several queries at once


@contextmanager
def watching_calls(model: Any, see: Callable[[Call], None]) -> Iterator[None]:
    """Within the block, give `see` each call of attention. No output changes."""
    layer: dict[str, Any] = {}  # of the layer that is running

    def enter(encoding: Any, inputs: tuple[Tensor, ...]) -> None:
        layer.update(encoding=encoding, positions=inputs[-1])

    def watched(attend: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if k is v:  # the length scale is counting keys
            return attend(q, k, v, **options)
        keys, stats = layer["positions"][:, -q.shape[2] :] + 1, None
        wants_stats = options.pop("return_stats", False)  # a watcher within this block does
        # Neither of these prunes, and each would take another kernel if asked for its statistics.
        is_dense = options.get("rate") is None or (q.shape[2] == 1 and q.is_cpu)
        if "bounds" in options:
            result = attend(q, k, v, **options)
            computed = result.keys_read.repeat_interleave(q.shape[1] // k.shape[1], 1)
        elif is_dense:
            result, window = attend(q, k, v, **options), options.get("window")
            seen = keys.clamp(max=window) if window else keys
            computed = seen.sum(1, keepdim=True).expand(q.shape[:2])
        else:
            result, stats = attend(q, k, v, **options, return_stats=True)
            computed = stats.pairs
        arguments = {"q": q, "k": k, "v": v, **options}
        see(Call(layer["encoding"], arguments, computed, keys.sum(1).expand(len(q)), stats))
        return (result, stats) if wants_stats else result

    # An export that runs its own code has its own copy of the model's file.
    layers = (x for name, x in model.named_modules() if name.endswith(".self_attn"))
    files = {sys.modules[type(x).__module__] for x in layers if hasattr(x, "encoding")}
    with ExitStack() as stack:
        for encoding in encodings(model):
            stack.enter_context(encoding.register_forward_pre_hook(enter))
        for file in files:
            for name in vars(file).keys() & {"attention", "decoding_step"}:
                through = functools.partial(watched, getattr(file, name))
                stack.enter_context(replaced(file, name, through))
        yield
