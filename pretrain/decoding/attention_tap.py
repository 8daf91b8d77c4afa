"""See, or change, the queries and keys of a stock transformers model as each layer attends."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pretrain.patching import replaced

# (attention module, q, k, mask, the attention function's options) to (q, k). Both are rotated,
# [batch, heads, tokens, size], and k includes the cache.
Tap = Callable[[Any, Tensor, Tensor, Any, dict[str, Any]], tuple[Tensor, Tensor]]


@contextmanager
def tapped(model: Any, tap: Tap) -> Iterator[None]:
    """Within the block, pass the model's calls of attention through `tap`.

    A model with attention code of its own never calls `tap`, so callers must check.
    """
    own = set(model.modules())

    def through(attend: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
            if module in own:
                q, k = tap(module, q, k, args[0] if args else kwargs["attention_mask"], kwargs)
            return attend(module, q, k, v, *args, **kwargs)

        return wrapper

    name = model.config.get_text_config()._attn_implementation
    with ExitStack() as stack:
        if name in ALL_ATTENTION_FUNCTIONS:
            stack.enter_context(registered(name, through(ALL_ATTENTION_FUNCTIONS[name])))
        else:  # eager attention is a function in each model's own file
            for file in {sys.modules[type(module).__module__] for module in own}:
                if eager := vars(file).get("eager_attention_forward"):
                    stack.enter_context(replaced(file, "eager_attention_forward", through(eager)))
        yield


@contextmanager
def registered(name: str, attend: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `attend` is transformers' attention function of this name."""
    before = ALL_ATTENTION_FUNCTIONS[name]
    ALL_ATTENTION_FUNCTIONS[name] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]  # this uncovers transformers' own
        if ALL_ATTENTION_FUNCTIONS.get(name) is not before:
            ALL_ATTENTION_FUNCTIONS[name] = before
