"""Loading the tokenizer that a user names: `bytes`, a file, a folder or a Hugging Face model.

The files are read here, since transformers 5 rebuilds a tokenizer from the class that a config
names, and so replaces the pre-tokenizer that its tokenizer.json has.
"""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from data_prep.errors import DataError
from data_prep.shards.manifest import SOURCE_SETTINGS
from data_prep.tokenization.model_files import HubFiles, ModelFiles
from data_prep.tokenization.sentencepiece_model import read_sentencepiece, to_tokenizer
from data_prep.tokenization.tokenizer import (
    CHAT_TEMPLATE,
    SPLIT_IN_PLAIN_TEXT,
    ByteTokenizer,
    DocumentTokenizer,
    prepending,
)

ADVICE = (
    "Give `bytes`, a tokenizer.json, a SentencePiece model, a folder with a tokenizer, or a "
    "Hugging Face model name."
)
_JSON, _CONFIG, _SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
# Only a tokenizer's class says what these mean, so transformers reads them.
_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "spiece.model", "sentencepiece.bpe.model")
_ROLES = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
NO_LIMIT = 10**18  # transformers gives a tokenizer with no model_max_length one above this
# Settings that are not carried on. The stored tokenizer.json has applied them, `files` writes
# them anew, or they tell how and from where the source was loaded.
_NOT_CARRIED = re.compile(
    r"^(_|add_|added_|split_special|sp_model)|_(class|files?|path|dir)$|special_tokens"
    r"|^(auto_map|backend|clean_up_tokenization_spaces|fix_mistral_regex|from_slow|init_inputs"
    r"|is_local|legacy|local_files_only|max_length|merges|model_input_names|post_processor|token"
    r"|tokenizer_padding|tokenizer_truncation|trim_offsets|trust_remote_code|vocab)$"
)


def load_tokenizer(name: str) -> DocumentTokenizer:
    if name == "bytes":
        return ByteTokenizer()
    source = _locate(name)
    if isinstance(source, ModelFiles):
        return tokenizer_of(source)
    return _load(source, {}) or _load_json(source, {})


def tokenizer_of(files: ModelFiles) -> DocumentTokenizer:
    path, settings = files.file(_JSON) or files.file(_SENTENCEPIECE), _settings(files)
    if path and (tokenizer := _load(path, settings or {})):
        return _with_origin(tokenizer, files, settings or {})
    if settings is None:
        raise _unloadable(files.name, f"it has no {_JSON}, and no SentencePiece {_SENTENCEPIECE}")
    for name in _VOCABULARIES:  # transformers would take a failed download for no file
        files.file(name)
    return _with_origin(_from_transformers(files), files, settings)


def _with_origin(
    tokenizer: DocumentTokenizer, files: ModelFiles, settings: dict[str, Any]
) -> DocumentTokenizer:
    """Record on a tokenizer its source's files, and those settings that change no id."""
    tokenizer.origin, carried = files, tokenizer.source_settings
    if not isinstance(files, HubFiles):  # it may be a data set's copy
        carried |= files.settings(SOURCE_SETTINGS) or {}
    # transformers would give a new id to any other token that a config names.
    added = [x.content for x in tokenizer.backend.get_added_tokens_decoder().values()]
    for key, value in (tokenizer.roles | settings).items():
        if value is None or key in tokenizer.special or _NOT_CARRIED.search(key):
            continue
        if key.endswith("_token"):
            token = value.get("content") if isinstance(value, dict) else value
            carried |= {key: token} if token in added else {}
        elif key == "model_max_length":
            is_limit = isinstance(value, int | float) and value < NO_LIMIT
            carried |= {key: int(value)} if is_limit else {}
        elif key in ("padding_side", "truncation_side") and value not in ("left", "right"):
            # transformers would refuse it too, but only in the export, after all the training.
            raise DataError(f"{files.name}/{_CONFIG}: {key} is {value!r}; write left or right.")
        else:
            carried[key] = value
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(tokens := settings.get(key), dict):
            carried["extra_special_tokens"] = {k: x for k, x in tokens.items() if x in added}
        elif isinstance(tokens, list):  # under the name that both 4.57 and 5 read
            carried["additional_special_tokens"] = [x for x in map(_content, tokens) if x in added]
    if path := files.file(CHAT_TEMPLATE):
        with contextlib.suppress(OSError, UnicodeError):  # plain text must not depend on it
            carried["chat_template"] = path.read_text(encoding="utf-8-sig")
    tokenizer.serves_chats = tokenizer.splits_in_plain_text and bool(carried.get("chat_template"))
    return tokenizer


def is_hub_name(name: str) -> bool:
    """Whether `name` is a Hub model's `NAME` or `NAME@REVISION`, and not a path or `bytes`."""
    repository = name.partition("@")[0]
    like_a_path = (
        name.startswith(("/", ".", "~")) or name.endswith(".json") or repository.count("/") > 1
    )
    return name != "bytes" and not like_a_path and not os.path.lexists(name)


def _locate(name: str) -> ModelFiles | Path:
    path = Path(os.path.expanduser(name))
    is_main = path.name in (_JSON, _CONFIG) or (
        path.name == _SENTENCEPIECE and not path.with_name(_JSON).exists()
    )
    if path.is_file():  # the config beside it says which token is EOS
        return ModelFiles(str(path.parent)) if is_main else path
    if path.is_dir():
        return ModelFiles(str(path))
    if not is_hub_name(name):
        raise DataError(f"the tokenizer {name} does not exist. {ADVICE}")
    name, _, revision = name.partition("@")
    return HubFiles(name, revision or None)


def _settings(files: ModelFiles) -> dict[str, Any] | None:
    """tokenizer_config.json, with what older tokenizers keep beside it. None without a config."""
    settings = files.settings(_CONFIG)
    if settings is None and not files.file("config.json"):
        return None
    if settings and "added_tokens_decoder" in settings:
        return settings
    added = files.settings("added_tokens.json") or {}
    return {
        **(settings or {}),
        **(files.settings("special_tokens_map.json") or {}),
        "added_tokens_decoder": {str(id_): {"content": token} for token, id_ in added.items()},
    }


def _load(path: Path, settings: dict[str, Any]) -> DocumentTokenizer | None:
    """Load a tokenizer.json or a SentencePiece model. None for any other text file."""
    try:
        return (_load_json if path.suffix == ".json" else _load_sentencepiece)(path, settings)
    except (OSError, ValueError) as error:
        raise _unloadable(str(path), str(error)) from None
    except (TypeError, AttributeError, LookupError) as error:
        raise _unloadable(str(path), f"its config is not valid ({error!r})") from None


def _load_json(path: Path, settings: dict[str, Any]) -> DocumentTokenizer:
    try:
        backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise _unloadable(str(path), str(error)) from None
    tokenizer = DocumentTokenizer(backend, _configure(backend, settings))
    if settings.get(SPLIT_IN_PLAIN_TEXT):
        tokenizer.splits_in_plain_text = backend.encode_special_tokens = True
    if settings.get("add_bos_token") not in (None, bool(tokenizer.prefix_ids)):
        print(
            f"warning: {path} puts {'a' if tokenizer.prefix_ids else 'no'} BOS before a text, and "
            "is followed, though its config's add_bos_token says otherwise.",
            file=sys.stderr,
        )
    return tokenizer


def _load_sentencepiece(path: Path, settings: dict[str, Any]) -> DocumentTokenizer | None:
    if (model := read_sentencepiece(path)) is None:
        return None
    backend, own = to_tokenizer(model, {id_: x["content"] for id_, x in _added(settings)})
    special = own | _configure(backend, settings)
    if (bos := special.get("bos_token")) and settings.get("add_bos_token", True):
        backend.post_processor = prepending([bos], [backend.get_vocab()[bos]])
    tokenizer = DocumentTokenizer(backend, special)
    tokenizer.splits_in_plain_text = backend.encode_special_tokens = True
    return tokenizer


def _configure(backend: Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """Add the tokens that only the config has, in transformers' order. Return those of roles."""
    special = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
    others = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    others = others.values() if isinstance(others, dict) else others
    named = [*special.values(), *map(_content, others)]
    tokens = [x for _, x in _added(settings)] + [{"content": x} for x in named]
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    new = []
    for token in tokens:
        if (content := token["content"]) not in present:
            flags = {"special": content in named} | {x: token[x] for x in _FLAGS if x in token}
            new.append(AddedToken(content, **flags))
            present.add(content)
    backend.add_tokens(new)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return special


def _added(settings: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    added = {int(id_): x for id_, x in (settings.get("added_tokens_decoder") or {}).items()}
    return sorted(added.items())


def _content(token: Any) -> str:
    return token if isinstance(token, str) else token["content"]


def _from_transformers(files: ModelFiles) -> DocumentTokenizer:
    from transformers import AutoTokenizer

    name = files.name
    try:
        loaded = AutoTokenizer.from_pretrained(
            name, revision=files.revision, trust_remote_code=False
        )
    except Exception as error:  # from the Hub, the file system, or any of several parsers
        raise _unloadable(name, str(error)) from None
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise _unloadable(name, "it has no tokenizer.json form")
    # Given a model's config without its vocabulary, transformers 5 builds an empty tokenizer.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise _unloadable(name, "it has no vocabulary")
    backend.encode_special_tokens = loaded.split_special_tokens
    return DocumentTokenizer(backend, loaded.special_tokens_map)


def _unloadable(name: str, reason: str) -> DataError:
    reason = reason.strip().partition("\n")[0].rstrip(". ")
    return DataError(f"cannot load the tokenizer {name}: {reason}. {ADVICE}")
