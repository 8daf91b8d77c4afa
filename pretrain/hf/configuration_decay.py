"""The config of an exported model. This file is copied into exports, and must import no other."""

from typing import Any, ClassVar

from transformers import PretrainedConfig

FORMAT_VERSION = 2  # version 1 has none of the keys from `builtin_options` to `slope_order`
# The model takes any length. Told of none, lm-eval would cut prompts to 2,048 tokens.
ANY_LENGTH = 1 << 20
# The keys that have the same name and value as a field of `Architecture`.
SHARED_KEYS = (
    *("vocab_size", "qk_norm", "qkv_bias", "encoding", "encoding_options", "builtin_options"),
    *("layer_encodings", "layer_windows", "sinks", "output_gate", "length_scale", "trained_length"),
    "slope_order",
)


class DecayConfig(PretrainedConfig):
    model_type = "decay_pretrain"
    keys_to_ignore_at_inference: ClassVar = ["past_key_values", "cache"]

    def __init__(
        self,
        vocab_size: int = 257,
        hidden_size: int = 128,
        intermediate_size: int = 384,
        num_hidden_layers: int = 2,
        num_attention_heads: int = 4,
        num_key_value_heads: int = 4,
        head_dim: int = 32,
        rms_norm_eps: float = 1e-5,
        max_position_embeddings: int = ANY_LENGTH,
        qk_norm: bool = True,
        qkv_bias: bool = False,
        encoding: str = "nope",
        encoding_options: dict[str, Any] | None = None,
        encoding_seed: int = 0,
        attention_tolerance: float = 1e-5,
        format_version: int = FORMAT_VERSION,
        tie_word_embeddings: bool = False,
        use_cache: bool = True,
        builtin_options: dict[str, Any] | None = None,
        layer_encodings: list[str] | None = None,
        layer_windows: list[int] | None = None,
        sinks: bool = False,
        output_gate: bool = False,
        length_scale: str = "none",
        trained_length: int | None = None,
        slope_order: str = "standard",
        **others: Any,
    ) -> None:
        if format_version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"the model has format version {format_version} and this code reads "
                f"{FORMAT_VERSION}; upgrade decay-pretrain"
            )
        others.setdefault("pad_token_id", None)  # transformers 5 would leave it unset
        super().__init__(tie_word_embeddings=tie_word_embeddings, **others)
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.num_key_value_heads = num_key_value_heads
        self.head_dim = head_dim
        self.rms_norm_eps = rms_norm_eps
        self.max_position_embeddings = max_position_embeddings
        self.qk_norm = qk_norm
        self.qkv_bias = qkv_bias
        self.encoding = encoding
        self.encoding_options = encoding_options or {}
        self.encoding_seed = encoding_seed
        self.attention_tolerance = attention_tolerance
        self.format_version = format_version
        self.use_cache = use_cache
        self.builtin_options = builtin_options or {}
        self.layer_encodings = layer_encodings or []
        self.layer_windows = layer_windows or []
        self.sinks = sinks
        self.output_gate = output_gate
        self.length_scale = length_scale
        self.trained_length = trained_length
        self.slope_order = slope_order

    # transformers reads these two to make a cache whose layers keep only their windows.
    @property
    def layer_types(self) -> list[str]:
        pattern = getattr(self, "layer_windows", None) or [0]  # the base class asks early
        windows = (pattern[i % len(pattern)] for i in range(getattr(self, "num_hidden_layers", 0)))
        return ["sliding_attention" if window else "full_attention" for window in windows]

    @property
    def sliding_window(self) -> int | None:
        return max(getattr(self, "layer_windows", None) or [0]) or None
