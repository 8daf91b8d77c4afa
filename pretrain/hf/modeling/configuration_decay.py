"""The config of an exported model: an `Architecture`, under transformers' names.

This file is copied into exports.
"""

import dataclasses
from typing import Any, ClassVar

from transformers import PretrainedConfig

from pretrain.model.architecture import Architecture

FORMAT_VERSION = 3  # an older one lacks some of `Architecture`'s keys, and means their defaults
# The model takes any length. Told of none, lm-eval would cut prompts to 2,048 tokens.
ANY_LENGTH = 1 << 20
SIZE_KEYS = {  # ours: transformers'
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
OWN_KEYS = {x.name: x.name for x in dataclasses.fields(Architecture)} | SIZE_KEYS
OWN_KEYS["seed"] = "encoding_seed"
_DEFAULT = Architecture(
    vocab_size=257, layers=2, width=128, heads=4, kv_heads=4, head_size=32, mlp_width=384,
    norm_eps=1e-5, encoding="nope", encoding_options={}, seed=0,
)  # fmt: skip


def config_keys(architecture: Architecture) -> dict[str, Any]:
    return {OWN_KEYS[name]: value for name, value in dataclasses.asdict(architecture).items()}


class DecayConfig(PretrainedConfig):
    model_type = "decay_pretrain"
    keys_to_ignore_at_inference: ClassVar = ["past_key_values", "cache"]

    def __init__(
        self,
        max_position_embeddings: int = ANY_LENGTH,
        attention_tolerance: float = 1e-5,
        format_version: int = FORMAT_VERSION,
        use_cache: bool = True,
        **others: Any,
    ) -> None:
        if format_version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"the model has format version {format_version} and this code reads "
                f"{FORMAT_VERSION}; upgrade decay-pretrain"
            )
        own = config_keys(_DEFAULT)
        own |= {key: value for key in own if (value := others.pop(key, None)) is not None}
        others.setdefault("pad_token_id", None)  # transformers 5 would leave it unset
        super().__init__(tie_word_embeddings=own["tie_word_embeddings"], **others)
        self.update(own)
        self.max_position_embeddings = max_position_embeddings
        self.attention_tolerance = attention_tolerance
        self.format_version = format_version
        self.use_cache = use_cache

    def as_architecture(self) -> Architecture:
        return Architecture(**{name: getattr(self, key) for name, key in OWN_KEYS.items()})

    # transformers reads these two to make a cache whose layers keep only their windows.
    @property
    def layer_types(self) -> list[str]:
        pattern = getattr(self, "layer_windows", None) or [0]  # the base class asks early
        windows = (pattern[i % len(pattern)] for i in range(getattr(self, "num_hidden_layers", 0)))
        return ["sliding_attention" if window else "full_attention" for window in windows]

    @property
    def sliding_window(self) -> int | None:
        return max(getattr(self, "layer_windows", None) or [0]) or None
