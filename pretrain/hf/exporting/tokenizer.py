"""An export's tokenizer and generation config."""

import json
from typing import Any

from data_prep.readers import Bad, Chat
from data_prep.shards.manifest import SOURCE_SETTINGS
from data_prep.tokenization.chat_template import ChatTemplate
from data_prep.tokenization.loading import tokenizer_of
from data_prep.tokenization.model_files import ModelFiles
from data_prep.tokenization.tokenizer import (
    CHAT_TEMPLATE,
    SPLIT_IN_PLAIN_TEXT,
    ByteTokenizer,
    id_rules,
    tokenizes_alike,
)
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.manifest import TOKENIZER
from pretrain.hf.origin import GENERATION_CONFIG, TOKEN_IDS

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
    imported = _files(checkpoint).settings(GENERATION_CONFIG) or {}
    bos, eos = checkpoint.bos_id, checkpoint.eos_id
    generation: dict[str, Any] = dict(zip(TOKEN_IDS, (bos, eos, _pad_id(checkpoint)), strict=True))
    generation |= {key: value for key, value in imported.items() if key not in _RUNTIME_KEYS}
    stops = _stops(generation)
    # Training has ended every document, and every answer in a chat, with these.
    learned = (eos, end_of_turn_id(checkpoint)) if checkpoint.step else ()
    if new := [x for x in learned if x not in (None, *stops)]:
        generation["eos_token_id"] = [*stops, *new]
    return generation


def token_ids(generation: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    """The special ids for config.json. A stop token never pads there: Llama would not train it."""
    pad = generation["pad_token_id"]
    is_padding = pad in range(vocab_size) and pad not in _stops(generation)
    return {key: generation[key] for key in TOKEN_IDS if key != "pad_token_id" or is_padding}


def end_of_turn_id(checkpoint: Checkpoint) -> int | None:
    """The token that ends an answer in the chats that it trained on, unless that is EOS."""
    files = _files(checkpoint)
    if not files.file(CHAT_TEMPLATE):  # only a template that wrote chats is kept as this file
        return None
    tokenizer = tokenizer_of(files)
    added = tokenizer.backend.get_added_tokens_decoder()
    for roles in (("user", "assistant"), ("system", "user", "assistant")):
        chat = Chat([{"role": x, "content": "a"} for x in roles], [len(roles) - 1], None, 0, "")
        if not isinstance(pieces := ChatTemplate(tokenizer).pieces(chat, files.name), Bad):
            ids, is_answer = tokenizer.encode_answers(pieces)
            answer = [int(x) for x in ids[is_answer] if x != tokenizer.eos_id]
            return answer[-1] if answer and answer[-1] in added else None
    return None


def tokenizer_config(checkpoint: Checkpoint, context: int | None, grown: int) -> dict[str, Any]:
    """The export's tokenizer_config.json.

    `context` is `--context`, and `grown` a length that the model has gained since its import.
    """
    settings, files = _tokenizer_settings(checkpoint), _files(checkpoint)
    if "model_max_length" in settings:
        settings["model_max_length"] = context or max(settings["model_max_length"], grown)
    if files.file(CHAT_TEMPLATE):
        settings.pop("chat_template", None)
    elif settings.get("split_special_tokens") and (
        settings.get(SPLIT_IN_PLAIN_TEXT)
        or tokenizes_alike(_tokenizer_json(checkpoint), ByteTokenizer().backend.to_str())
    ):  # whoever fine-tunes it writes `eos_token` after a text, and means the token
        settings |= {"split_special_tokens": False, SPLIT_IN_PLAIN_TEXT: True}
    return settings


def _tokenizer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    files = _files(checkpoint)
    own = files.settings("tokenizer_config.json") or {}
    padding = {"pad_token": own["eos_token"]}  # batches need one
    return padding | (files.settings(SOURCE_SETTINGS) or {}) | own


def _pad_id(checkpoint: Checkpoint) -> int:
    added = {x["content"]: x["id"] for x in json.loads(_tokenizer_json(checkpoint))["added_tokens"]}
    return added.get(_tokenizer_settings(checkpoint)["pad_token"], checkpoint.eos_id)


def _stops(generation: dict[str, Any]) -> list[int]:
    stops = generation["eos_token_id"]
    return stops if isinstance(stops, list) else [stops]


def _files(checkpoint: Checkpoint) -> ModelFiles:
    return ModelFiles(str(checkpoint.path / TOKENIZER))


def _tokenizer_json(checkpoint: Checkpoint) -> bytes:
    return (checkpoint.path / TOKENIZER / "tokenizer.json").read_bytes()


def has_qwen_tokenizer(checkpoint: Checkpoint) -> bool:
    """Whether its ids stay as they are when transformers 5 rebuilds it as a Qwen2Tokenizer."""
    rules = id_rules(_tokenizer_json(checkpoint))
    return (
        rules["normalizer"] == {"type": "NFC"}
        and rules["pre_tokenizer"] == {"type": "Sequence", "pretokenizers": _QWEN_PRE_TOKENIZERS}
        and rules["model"]["type"] == "BPE"
        and not rules["model"].get("ignore_merges")
    )
