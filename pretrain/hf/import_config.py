"""Read a Hugging Face config.json as our `model` section, or refuse it by name."""

import dataclasses
from typing import Any

import transformers
from pydantic import ValidationError

from pretrain.config.model import ENCODING_SECTIONS, SCALING_KEYS, ModelConfig, shortest_pattern
from pretrain.config.section import Invalid
from pretrain.model.architecture import Architecture
from pretrain.model.rope_scaling import RopeScaling

from .configuration_decay import SIZE_KEYS, DecayConfig
from .export_config import ROPE_KEYS
from .modeling_decay import DecayForCausalLM

_FAMILIES = {name.lower(): name for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}


class UnsupportedError(Exception):
    """Says which part of the source we cannot reproduce."""


def read_config(stored: dict[str, Any]) -> tuple[Any, Any]:
    """The installed class that runs the source, and its config. The source's code is never run."""
    model_class = _model_class(stored)
    # These choose kernels, which transformers may go and fetch.
    keys = {key: value for key, value in stored.items() if "_implementation" not in key}
    try:
        config = model_class.config_class.from_dict(keys)
    except Exception as error:  # transformers raises whatever the odd value leads to
        cause = " ".join(str(error).split())
        raise UnsupportedError(f"its config.json is not valid ({cause})") from None
    if isinstance(config, DecayConfig):
        for key, name in config.as_architecture().user_classes.items():
            raise UnsupportedError(
                f"its {key}, {name!r}, is code of its own; give init_from the run that it was "
                "exported from"
            )
    return model_class, config


def _model_class(stored: dict[str, Any]) -> Any:
    kind = stored.get("model_type")
    if stored.get("quantization_config"):
        raise UnsupportedError("it has a quantization_config; import the unquantized model")
    if kind == DecayConfig.model_type:
        return DecayForCausalLM
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise UnsupportedError(
            f"its model_type is {kind!r}; only {', '.join(_FAMILIES)} and our exports can be read"
        )
    if "AutoModelForCausalLM" in (stored.get("auto_map") or ()):
        raise UnsupportedError(
            f"its auto_map names code of its own; remove that key if it is a plain {kind} model"
        )
    return getattr(transformers, f"{_FAMILIES[kind]}ForCausalLM")


def model_section(config: Any) -> ModelConfig:
    """`config` is transformers' reading of the file, with its defaults filled in."""
    keys = {ours: getattr(config, theirs, None) for ours, theirs in SIZE_KEYS.items()}
    if isinstance(config, DecayConfig):
        keys = _own_keys(config.as_architecture())
    else:
        if config.hidden_act not in ("silu", "swish"):
            raise UnsupportedError(
                f"its hidden_act is {config.hidden_act!r}; our MLP has only silu"
            )
        keys |= {
            "head_size": keys["head_size"] or config.hidden_size // config.num_attention_heads,
            "encoding": "rope",
            "layer_encodings": _layer_encodings(config),
            "layer_windows": _layer_windows(config),
            "trained_length": getattr(config, "trained_length", None),  # our exports have it
            "rope": _rope(config),
            "qk_norm": config.model_type == "qwen3",
            "qkv_bias": config.model_type == "qwen2"
            or (config.model_type != "mistral" and config.attention_bias),
        }
    try:
        known = {key: value for key, value in keys.items() if key in ModelConfig.model_fields}
        return ModelConfig.model_validate(known)
    except ValidationError as error:
        raise UnsupportedError(f"config.json gives an invalid model: {Invalid.of(error)}") from None


def _own_keys(sizes: Architecture) -> dict[str, Any]:
    keys, sections = dataclasses.asdict(sizes), sizes.encoding_options
    keys |= {name: sections[name] for name in ENCODING_SECTIONS if name in sections}
    if sizes.cutoff:
        keys["qdecay"] = keys.get("qdecay", {}) | {"cutoff": sizes.cutoff}
    return keys | {"encoding_options": {}}  # in a config, those are of a user's class


def _layer_encodings(config: Any) -> list[str]:
    # Despite its name, SmolLM3's `no_rope_layers` has a 1 for each layer that rotates.
    rotates = config.no_rope_layers if config.model_type == "smollm3" else []
    names = ["rope" if x else "nope" for x in rotates[: config.num_hidden_layers]]
    return shortest_pattern(names) if "nope" in names else []


def _layer_windows(config: Any) -> list[int]:
    """One that covers the stated context counts too, since models are run past that."""
    window = None if config.model_type == "llama" else config.sliding_window
    if window is None:
        return []
    if config.model_type == "mistral":
        return [window]
    windows = [window * (kind == "sliding_attention") for kind in config.layer_types]
    return shortest_pattern(windows) if any(windows) else []


def _rope(config: Any) -> dict[str, Any]:
    given = getattr(config, "rope_parameters", None) or {  # the first is transformers 5's
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": getattr(config, "partial_rotary_factor", None),
        **(getattr(config, "rope_scaling", None) or {}),  # Mistral's has none
    }
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if given.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("it has a partial_rotary_factor, and our `rope` turns every pair")
    if kind == "default":
        return {"base": given["rope_theta"]}
    if kind == "dynamic":
        raise UnsupportedError(
            "its RoPE scaling is 'dynamic', which changes with the input's length; remove the "
            "scaling in a copy, which is exact up to max_position_embeddings, and train longer "
            "with model.rope.scaling=ntk"
        )
    if kind not in ("linear", "yarn", "llama3", "longrope"):
        raise UnsupportedError(
            f"its RoPE scaling is {kind!r}; only linear, yarn, llama3 and longrope can be read"
        )
    if kind == "longrope" and given["short_factor"] != given["long_factor"]:
        raise UnsupportedError(
            "its 'longrope' scaling changes from short_factor to long_factor with the input's "
            "length; in a copy, set both to the one that you want"
        )
    length = given.setdefault(ROPE_KEYS["original_length"], config.max_position_embeddings)
    factor = given.setdefault("factor", config.max_position_embeddings / length)
    if kind == "yarn" and given.get("mscale") and given.get("mscale_all_dim"):
        growth = RopeScaling("yarn", factor).amplitude() - 1
        ratio = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
        given.setdefault("attention_factor", ratio)
    names = {ours: ROPE_KEYS.get(ours, ours) for ours in SCALING_KEYS[kind]}
    keys = {ours: given[theirs] for ours, theirs in names.items() if theirs in given}
    return {"base": given["rope_theta"], "scaling": kind, **keys}
