"""Read a Hugging Face config.json as our `model` section, or refuse it by name."""

import dataclasses
import re
from typing import Any

import transformers
from pydantic import ValidationError

from pretrain.config.model import ENCODING_SECTIONS, SCALING_KEYS, ModelConfig, shortest_pattern
from pretrain.config.section import Invalid
from pretrain.hf.exporting.config import ROPE_KEYS
from pretrain.hf.modeling.configuration_decay import OWN_KEYS, SIZE_KEYS, DecayConfig
from pretrain.hf.modeling.modeling_decay import DecayForCausalLM
from pretrain.hf.origin import TOKEN_IDS
from pretrain.model.architecture import Architecture
from pretrain.model.rope_scaling import RopeScaling

_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3")
_IS_VERSION_4 = transformers.__version__.startswith("4.")
_ORIGINAL_LENGTH = ROPE_KEYS["original_length"]
# An export writes these keys anew, from the model that it holds.
_REWRITTEN = re.compile(
    r"^_|rope|rotary|window|layer_types|bias|position_embeddings|dtype|_version|_implementation"
    r"|_(path|class)$|^(architectures|auto_map|model_type|hidden_act|attention_tolerance)$"
)


class UnsupportedError(Exception):
    """A part of the source that we cannot reproduce. The message says which."""


def read_config(stored: dict[str, Any]) -> tuple[Any, Any]:
    """The installed class that runs the source, and its config. The source's code is never run."""
    stored = with_readable_rope(stored)
    if has_mistral_layer_types(stored):  # as AutoConfig does
        stored = stored | {"model_type": "ministral"}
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


def has_mistral_layer_types(stored: dict[str, Any]) -> bool:
    """Whether it is a Mistral that transformers runs as Ministral, with a window by layer."""
    return stored.get("model_type") == "mistral" and "layer_types" in stored


def with_readable_rope(stored: dict[str, Any]) -> dict[str, Any]:
    """A config.json whose RoPE the installed transformers reads as its writer meant it.

    Version 5 writes `rope_parameters`, which version 4 would ignore. If there is nothing to
    translate, the result is `stored` itself.
    """
    parts = [x for x in (stored, *stored.values()) if isinstance(x, dict)]
    has_own_code = "AutoConfig" in (stored.get("auto_map") or ())
    if not _IS_VERSION_4 or has_own_code or not any(x.get("rope_parameters") for x in parts):
        return stored
    rope = stored.get("rope_scaling") or stored.get("rope_parameters")
    is_flat = isinstance(rope, dict) and not any(isinstance(x, dict) for x in rope.values())
    older = _older_rope_keys(dict(rope or {}), stored) if is_flat else {}
    if older and all(stored.get(key) == value for key, value in older.items()):
        return stored
    if not older or stored.get("model_type") not in _FAMILIES:
        raise UnsupportedError(
            f"its config.json has rope_parameters, which transformers {transformers.__version__} "
            "ignores; install transformers 5"
        )
    return {key: value for key, value in stored.items() if key != "rope_parameters"} | older


def _older_rope_keys(rope: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Spell version 5's `rope_parameters` as the top-level keys that version 4 reads."""
    outer = ["rope_theta", "partial_rotary_factor"]
    keys: dict[str, Any] = {x: rope.pop(x) for x in outer if x in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("yarn", "llama3", "longrope") and stored.get(_ORIGINAL_LENGTH):
        rope[_ORIGINAL_LENGTH] = stored[_ORIGINAL_LENGTH]
    if kind == "longrope" and (length := rope.get(_ORIGINAL_LENGTH)):
        keys[_ORIGINAL_LENGTH] = length
        if factor := rope.get("factor"):  # beside that key, version 4 derives its own
            amplitude = RopeScaling("longrope", factor, original_length=length).amplitude()
            rope["attention_factor"] = rope.get("attention_factor") or amplitude
    return keys | {"rope_scaling": None if kind == "default" else rope}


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
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]


def other_settings(stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a config.json says besides the architecture: of the model, and of how to generate."""
    own = {*OWN_KEYS.values()}
    rest = {k: v for k, v in stored.items() if not (v is None or k in own or _REWRITTEN.search(k))}
    names = transformers.GenerationConfig().to_dict()
    generation = {key: value for key, value in rest.items() if key in names}
    return {k: v for k, v in rest.items() if k not in names or k in TOKEN_IDS}, generation


def model_section(config: Any) -> ModelConfig:
    """Translate transformers' config, with its defaults filled in, into our `model` section."""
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
            "slope_order": "standard",  # a decay added later keeps like slopes on shared keys
            "layer_encodings": _layer_encodings(config),
            "layer_windows": _layer_windows(config),
            "trained_length": getattr(config, "trained_length", None),  # our exports have it
            "rope": _rope(config),
            "qk_norm": config.model_type == "qwen3",
            "qkv_bias": config.model_type == "qwen2"
            or (config.model_type not in ("mistral", "ministral") and config.attention_bias),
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
    keys["decay"] = keys.get("decay", {}) | {"protected": sizes.protected}
    return keys | {"encoding_options": {}}  # in a config, those are of a user's class


def _layer_encodings(config: Any) -> list[str]:
    # Despite its name, SmolLM3's `no_rope_layers` has a 1 for each layer that rotates.
    rotates = config.no_rope_layers if config.model_type == "smollm3" else []
    names = ["rope" if x else "nope" for x in rotates[: config.num_hidden_layers]]
    return shortest_pattern(names) if "nope" in names else []


def _layer_windows(config: Any) -> list[int]:
    """The pattern of the layers' sliding windows, or [] if they have none.

    A window that covers the stated context counts too, since models are run past that.
    """
    window = None if config.model_type == "llama" else config.sliding_window
    if window is None:
        return []
    if config.model_type == "mistral":
        return [window]
    windows = [window * (kind == "sliding_attention") for kind in config.layer_types]
    return shortest_pattern(windows) if any(windows) else []


def _rope(config: Any) -> dict[str, Any]:
    if _IS_VERSION_4:
        given = {
            "rope_theta": config.rope_theta,
            "partial_rotary_factor": getattr(config, "partial_rotary_factor", None),
            **(getattr(config, "rope_scaling", None) or {}),  # Mistral's has none
        }
    else:
        given = config.rope_parameters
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
    # A top-level length comes first. Version 4 reads it only for LongRoPE, and derives the factor.
    if (outer := getattr(config, _ORIGINAL_LENGTH, None)) and not _IS_VERSION_4:
        given[_ORIGINAL_LENGTH] = outer
    elif outer and kind == "longrope":
        given |= {_ORIGINAL_LENGTH: outer, "factor": config.max_position_embeddings / outer}
    length = given.setdefault(_ORIGINAL_LENGTH, config.max_position_embeddings)
    factor = given.setdefault("factor", config.max_position_embeddings / length)
    if kind == "yarn" and given.get("mscale") and given.get("mscale_all_dim"):
        growth = RopeScaling("yarn", factor).amplitude() - 1
        ratio = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
        given.setdefault("attention_factor", ratio)
    names = {ours: ROPE_KEYS.get(ours, ours) for ours in SCALING_KEYS[kind]}
    keys = {ours: given[theirs] for ours, theirs in names.items() if theirs in given}
    return {"base": given["rope_theta"], "scaling": kind, **keys}
