"""An import's tokenizer: the form that `pretrain prepare` gives it, and what chat needs."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from data_prep.shards.manifest import TOKENIZER_FOLDER
from data_prep.tokenization.loading import NO_LIMIT, tokenizer_of
from pretrain.hf.origin import GENERATION_CONFIG, TOKEN_IDS

from .config import UnsupportedError
from .source_model import SourceModel


class ImportedTokenizer(NamedTuple):
    folder: Path
    vocab_size: int
    bos_id: int | None
    eos_id: int


def import_tokenizer(
    source: SourceModel, config: Any, generation: dict[str, Any], parent: Path
) -> ImportedTokenizer:
    """Copy the source's tokenizer and generation settings, and return them with the special ids.

    `generation` has config.json's settings, for a source with no generation config.
    """
    files = source.files
    files.fetch_settings()
    tokenizer = tokenizer_of(files)
    info, folder = tokenizer.save(parent), parent / TOKENIZER_FOLDER
    if info.vocab_size > config.vocab_size:
        raise UnsupportedError(
            f"its tokenizer has {info.vocab_size:,} ids and its vocab_size is {config.vocab_size:,}"
            "; call resize_token_embeddings, and save it again"
        )

    try:  # only its settings are used, never its ids
        theirs = AutoTokenizer.from_pretrained(
            files.name, revision=files.revision, config=config, trust_remote_code=False
        )
    except Exception as error:  # from any of several parsers
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"transformers cannot load its tokenizer ({cause})") from None
    path = folder / "tokenizer_config.json"
    # A chat template may name any special token, also one that no document gets.
    # Those that only the tokenizer's class names are left out, since they would get new ids.
    added = [x.content for x in tokenizer.backend.get_added_tokens_decoder().values()]
    named = {role: x for role, x in theirs.special_tokens_map.items() if x in added}
    # The class may also choose the sides, and an export has another class.
    sides = {key: getattr(theirs, key) for key in ("padding_side", "truncation_side")}
    settings = named | sides | json.loads(path.read_bytes())
    if theirs.model_max_length < NO_LIMIT:
        settings["model_max_length"] = int(theirs.model_max_length)
    if isinstance(template := theirs.chat_template, dict):
        settings["chat_template"] = [{"name": k, "template": v} for k, v in template.items()]
    elif template:
        settings["chat_template"] = template
    path.write_text(json.dumps(settings, indent=2) + "\n")

    generation = {x: getattr(config, x) for x in TOKEN_IDS} | generation
    generation = files.settings(GENERATION_CONFIG) or generation
    # With this key, transformers would build the generation config again from config.json.
    generation.pop("_from_model_config", None)
    stated = {key: value for key, value in generation.items() if value is not None}
    (folder / GENERATION_CONFIG).write_text(json.dumps(stated, indent=2) + "\n")
    return ImportedTokenizer(
        folder, info.vocab_size, next(iter(info.prefix_ids), None), info.eos_id
    )
