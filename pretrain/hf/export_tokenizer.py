"""An export's tokenizer and generation config."""

import json
from typing import Any

from data_prep.tokenizer import id_rules
from pretrain.checkpoint.format import TOKENIZER, Checkpoint

from .origin import GENERATION_CONFIG, TOKEN_IDS

# These choose how the source's own code ran, and some need a GPU or another library.
_RUNTIME_KEYS = ("cache_implementation", "cache_config", "max_cache_len", "compile_config")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_PRE_TOKENIZERS = [
    {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
]


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.path / TOKENIZER / GENERATION_CONFIG
    imported = json.loads(path.read_bytes()) if path.exists() else {}
    bos, eos = checkpoint.bos_id, checkpoint.eos_id
    generation: dict[str, Any] = dict(zip(TOKEN_IDS, (bos, eos, eos), strict=True))
    generation |= {key: value for key, value in imported.items() if key not in _RUNTIME_KEYS}
    stops = generation["eos_token_id"]
    stops = stops if isinstance(stops, list) else [stops]
    if checkpoint.step and eos not in stops:  # training has ended every document with it
        generation["eos_token_id"] = [*stops, eos]
    return generation


def tokenizer_config(checkpoint: Checkpoint, context: int | None, grown: int) -> dict[str, Any]:
    """`context` is `--context`, and `grown` a length that the model has gained since its import."""
    settings = json.loads((checkpoint.path / TOKENIZER / "tokenizer_config.json").read_bytes())
    if "model_max_length" in settings:
        settings["model_max_length"] = context or max(settings["model_max_length"], grown)
    return {"pad_token": settings["eos_token"]} | settings  # batches need one


def has_qwen_tokenizer(checkpoint: Checkpoint) -> bool:
    """Whether its ids stay as they are when transformers 5 rebuilds it as a Qwen2Tokenizer."""
    rules = id_rules((checkpoint.path / TOKENIZER / "tokenizer.json").read_bytes())
    return (
        rules["normalizer"] == {"type": "NFC"}
        and rules["pre_tokenizer"] == {"type": "Sequence", "pretokenizers": _QWEN_PRE_TOKENIZERS}
        and rules["model"]["type"] == "BPE"
        and not rules["model"].get("ignore_merges")
    )
