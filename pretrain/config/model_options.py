"""The options that a config, a checkpoint and an export all hold. Exports copy this file.

A field here becomes a key of `model`, a field of `Architecture`, and a key of an export's
config.json. A stored model that lacks it takes the default, so that must leave a model as it was.
"""

import copy
from dataclasses import dataclass, field, fields
from typing import Any, Literal

BUILTIN_MIXINGS = ("none", "kv_shift", "conv")
# The keys that may name a class of the user's, as FILE.py:CLASS.
USER_KEYS = ("encoding", "local_mixing")
_STOCK_OPTIONS = ("qk_norm", "qkv_bias", "tie_embeddings", "slope_order")  # RoPE ignores the last


def _option(default: Any, description: str) -> Any:
    return field(default_factory=lambda: copy.copy(default), metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    local_mixing: str = _option(
        "none", "Let q, k and v see the tokens just before: `kv_shift`, `conv`, or `FILE.py:CLASS`."
    )
    local_mixing_options: dict[str, Any] = _option({}, "Keyword arguments for that class.")  # noqa: RUF009
    slope_order: Literal["standard", "balanced"] = _option("standard", "See `ModelConfig`.")
    sinks: bool = _option(False, "A learned logit for each head joins the softmax, with no value.")
    output_gate: bool = _option(
        False, "Multiply each head's output by a sigmoid of the layer's input."
    )
    qk_norm: bool = _option(
        True, "RMSNorm on each head of q and k. It keeps the pruning bound tight."
    )
    qkv_bias: bool = _option(False, "Biases on the q, k and v projections, as in Qwen2.")
    tie_embeddings: bool = _option(False, "Use the embedding as the output layer.")


def has_stock_options(model: ModelOptions) -> bool:
    """Whether transformers' own models have all the options that are set."""
    others = (x.name for x in fields(ModelOptions) if x.name not in _STOCK_OPTIONS)
    return all(getattr(model, name) == getattr(ModelOptions(), name) for name in others)
