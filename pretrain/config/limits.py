"""The greatest sizes that a config may ask for. They catch slips, and lie far above real use.

Stored configs are not held to them: an import records whatever length its source claims.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .run import Config

MOST_RANKS = 1 << 20
_MOST_SEQUENCES = 1 << 21
_MANY_SEQUENCES = 1 << 16  # a batch with more is likely a count of tokens
_MATRICES = "set by model.layers, model.width, model.mlp_width and model.head_size"


def size_violation(config: "Config") -> tuple[str, str] | None:
    """The first size over its limit: its key, which is empty for a product, and a message."""
    for name, size, limit in _sizes(config):
        if size > limit:
            advice = _batch_advice(config) if "train.global_batch" in name else "lower it"
            key = "" if " " in name else name
            return key, f"{name} is {size:,}, and the limit is {limit:,}; {advice}"
    return None


def layer_matrices(model: Any) -> int:
    """The parameters in the layers' matrices. `model` is a `ModelConfig` or an `Architecture`."""
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    return model.layers * model.width * (attention + 3 * model.mlp_width)


def _sizes(config: "Config") -> Iterator[tuple[str, int, int]]:
    """Each size's name, value and limit. Single keys come before what is derived from them."""
    model, train, parallel = config.model, config.train, config.parallel
    yield "model.layers", model.layers, 1 << 14
    yield "model.width", model.width, 1 << 18
    yield "model.heads", model.heads, 1 << 14
    yield "model.head_size", model.head_size or 0, 1 << 16
    yield "model.mlp_width", model.mlp_width or 0, 1 << 22
    yield "train.seq_len", train.seq_len, 1 << 27
    yield "train.global_batch", train.global_batch, _MOST_SEQUENCES
    yield "train.global_batch / parallel.data", train.global_batch // parallel.data, 100_000
    for name in ("data", "context", "tensor", "pipeline"):
        yield f"parallel.{name}", getattr(parallel, name), MOST_RANKS
    yield "parallel.data × context × tensor × pipeline", parallel.ranks, MOST_RANKS
    yield "model.heads × model.head_size", model.heads * (model.head_size or 0), 1 << 20
    yield f"the number of parameters in the layers, {_MATRICES},", layer_matrices(model), 10**13
    # About the gates' parameters, which even `plan` builds.
    gates = model.layers * model.width * model.heads
    yield "model.layers × model.width × model.heads", gates, 1 << 32
    most_tokens = 1 << (28 if train.global_batch > _MANY_SEQUENCES else 36)
    yield "train.global_batch × train.seq_len", train.global_batch * train.seq_len, most_tokens


def _batch_advice(config: "Config") -> str:
    batch, length = config.train.global_batch, config.train.seq_len
    if batch <= max(length, _MANY_SEQUENCES):
        return "lower either. The batch counts sequences, not tokens"
    return (
        f"the batch counts sequences, not tokens. For about {batch:,} tokens a step, set "
        f"train.global_batch={round(batch / length)}"
    )
