"""Describe an architecture in an export's config.json."""

from typing import Any

from pretrain.config.model import SCALING_KEYS
from pretrain.model.architecture import Architecture
from pretrain.model.rope_scaling import RopeScaling

from .bundle import ENTRY
from .configuration_decay import ANY_LENGTH, FORMAT_VERSION, SHARED_KEYS, DecayConfig
from .origin import Origin

SIZE_KEYS = {  # ours: transformers'
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
ROPE_KEYS = {"original_length": "original_max_position_embeddings", "pair_factors": "long_factor"}


def stock_config(sizes: Architecture, seq_len: int, origin: Origin) -> dict[str, Any] | None:
    """Plain RoPE needs no code of ours. None if no stock architecture can hold it."""
    extras = sizes.sinks or sizes.output_gate or sizes.length_scale != "none"
    family = _family(sizes, origin) if sizes.encoding_label == "rope" and not extras else None
    if family is None:
        return None
    options = dict(sizes.encoding_options["rope"])
    base, rope = options.pop("base"), RopeScaling(**options)
    context = origin.context
    if rope.original_length and context <= rope.original_length:
        context = round(rope.factor * rope.original_length)
    switch = (
        {"sliding_window": sizes.window(0)}  # None too, since Mistral has one by default
        if family in ("Mistral", "Qwen2")
        else {"attention_bias": sizes.qkv_bias}
    )
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        **_sizes(sizes),
        **switch,
        "hidden_act": "silu",
        "max_position_embeddings": max(seq_len, context),
        # The older keys, which transformers 4.57 and 5 both read.
        "rope_theta": rope.scaled_base(base, sizes.head_size),
        "rope_scaling": _rope_scaling(rope),
    }


def own_config(sizes: Architecture, tolerance: float) -> dict[str, Any]:
    return {
        "model_type": DecayConfig.model_type,
        "architectures": ["DecayForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_decay.DecayConfig",
            "AutoModel": f"{ENTRY}.DecayModel",
            "AutoModelForCausalLM": f"{ENTRY}.DecayForCausalLM",
            "AutoModelForSequenceClassification": f"{ENTRY}.DecayForSequenceClassification",
            "AutoModelForTokenClassification": f"{ENTRY}.DecayForTokenClassification",
        },
        **_sizes(sizes),
        "max_position_embeddings": ANY_LENGTH,
        **{key: getattr(sizes, key) for key in SHARED_KEYS},
        "encoding_seed": sizes.seed,
        "attention_tolerance": tolerance,
    }


def _sizes(sizes: Architecture) -> dict[str, Any]:
    named = {theirs: getattr(sizes, ours) for ours, theirs in SIZE_KEYS.items()}
    named |= {"vocab_size": sizes.vocab_size, "trained_length": sizes.trained_length}
    return {"format_version": FORMAT_VERSION, **named}


def _family(sizes: Architecture, origin: Origin) -> str | None:
    llama_fits = sizes.width % sizes.heads == 0  # transformers 5 insists, whatever the head size
    if sizes.layer_windows:
        mistral_fits = len(sizes.layer_windows) == 1 and not (sizes.qk_norm or sizes.qkv_bias)
        return "Mistral" if mistral_fits else None
    if sizes.qk_norm:
        return "Qwen3"
    if not sizes.qkv_bias:
        return "Llama" if llama_fits and origin.model_type != "mistral" else "Mistral"
    if origin.model_type == "qwen2":
        return "Qwen2"
    return "Llama" if llama_fits else None


def _rope_scaling(rope: RopeScaling) -> dict[str, Any] | None:
    if rope.scaling in ("none", "ntk"):
        return None
    keys = {ROPE_KEYS.get(key, key): getattr(rope, key) for key in SCALING_KEYS[rope.scaling]}
    if "attention_factor" in keys:  # 4.57 and 5 derive it from different lengths
        keys["attention_factor"] = rope.amplitude()
    if "long_factor" in keys:  # with the two alike, nothing changes at `original_length`
        keys["short_factor"] = keys["long_factor"]
    return {"rope_type": rope.scaling, **keys}
