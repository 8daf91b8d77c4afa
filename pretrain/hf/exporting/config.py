"""Describe an architecture in an export's config.json."""

from typing import Any

from pretrain.config.model import SCALING_KEYS
from pretrain.config.model_options import has_stock_options
from pretrain.hf.modeling.configuration_decay import (
    ANY_LENGTH,
    FORMAT_VERSION,
    SIZE_KEYS,
    DecayConfig,
    config_keys,
)
from pretrain.hf.origin import Origin
from pretrain.model.architecture import Architecture
from pretrain.model.rope_scaling import RopeScaling

from .bundle import ENTRY

ROPE_KEYS = {"original_length": "original_max_position_embeddings", "pair_factors": "long_factor"}


def stock_config(sizes: Architecture, seq_len: int, origin: Origin) -> dict[str, Any] | None:
    """The config.json of a stock architecture that can hold the model, or None if none can."""
    extras = sizes.length_scale != "none" or not has_stock_options(sizes)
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
        "format_version": FORMAT_VERSION,
        **{theirs: getattr(sizes, ours) for ours, theirs in SIZE_KEYS.items()},
        "trained_length": sizes.trained_length,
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
        "format_version": FORMAT_VERSION,
        **config_keys(sizes),
        "max_position_embeddings": ANY_LENGTH,
        "attention_tolerance": tolerance,
    }


def _family(sizes: Architecture, origin: Origin) -> str | None:
    llama_fits = sizes.width % sizes.heads == 0  # transformers 5 insists, whatever the head size
    if sizes.layer_windows:
        mistral_fits = len(sizes.layer_windows) == 1 and not (sizes.qk_norm or sizes.qkv_bias)
        return "Mistral" if mistral_fits else None
    if sizes.qk_norm:
        return "Qwen3"
    if not sizes.qkv_bias:
        is_mistral = origin.model_type in ("mistral", "ministral")
        return "Llama" if llama_fits and not is_mistral else "Mistral"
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
