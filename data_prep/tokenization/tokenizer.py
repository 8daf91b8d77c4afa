"""A tokenizer in the one form that preparation, training and exported models share."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from data_prep.atomic import atomic_file
from data_prep.shards.manifest import (
    SOURCE_SETTINGS,
    TOKENIZER_FOLDER,
    StoredFile,
    TokenizerInfo,
    token_dtype,
)
from data_prep.tokenization.long_text import LONG_TEXT, encode_in_pieces, encode_with_offsets
from data_prep.tokenization.model_files import ModelFiles

CHAT_TEMPLATE = "chat_template.jinja"
SPLIT_IN_PLAIN_TEXT = "split_special_tokens_in_plain_text"  # our key in tokenizer_config.json
END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[eos]", "<eod>", "[sep]")
_DECIDE_THE_IDS = ("model", "added_tokens", "normalizer", "pre_tokenizer")


class DocumentTokenizer:
    """Encodes documents, and knows the BOS and EOS that go around each.

    It modifies `backend` in place. `special` maps roles such as `eos_token` to their tokens.
    """

    def __init__(self, backend: Tokenizer, special: dict[str, str]) -> None:
        self.backend = backend
        # A chat template is among these files, and may name any of these tokens.
        self.origin: ModelFiles | None = None
        # SentencePiece takes `</s>` for ordinary text, but a chat template means the token by it.
        self.splits_in_plain_text = self.serves_chats = False
        self.roles = {role: token for role, token in special.items() if isinstance(token, str)}
        # What its source says that changes no id, such as the padding side. Exports restore it.
        self.source_settings: dict[str, Any] = {}
        for name in ("padding", "truncation"):
            if stated := getattr(backend, name):
                self.source_settings[f"{name}_side"] = stated["direction"]
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):  # it would make every run's ids differ
            backend.model.dropout = None

        self.prefix_ids, suffix_ids = _added_ids(backend)
        prefix = [str(backend.id_to_token(id_)) for id_ in self.prefix_ids]
        eos = special.get("eos_token") or _find_end_token(backend, suffix_ids)
        self.special: dict[str, str] = {
            role: special[role] for role in ("unk_token", "pad_token") if role in special
        }
        self.special["eos_token"] = eos
        if prefix:
            self.special["bos_token"] = prefix[0]
        # transformers adds these on loading, so they have to be there when we tokenize, too.
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([t for t in self.special.values() if t not in added])
        if suffix_ids:  # a prompt that ended in EOS would tell the model to start a new document
            backend.post_processor = prepending(prefix, self.prefix_ids)

        vocabulary = backend.get_vocab()
        self.eos_id: int = vocabulary[eos]
        self.vocab_size: int = max(*vocabulary.values(), *self.prefix_ids, 0) + 1
        self.dtype = token_dtype("uint16" if self.vocab_size <= 1 << 16 else "uint32")

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, with no special tokens added."""
        short = [text for text in texts if len(text) <= LONG_TEXT]
        encodings = iter(self.backend.encode_batch_fast(short, add_special_tokens=False))
        return [
            np.array(next(encodings).ids, np.uint32)
            if len(text) <= LONG_TEXT
            else encode_in_pieces(self.backend, text)
            for text in texts
        ]

    def encode_answers(self, pieces: Sequence[tuple[str, bool]]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the joined texts, and whether each token holds any part of an answer."""
        text = "".join(text for text, _ in pieces)
        if len(text) <= LONG_TEXT:
            ids, starts, stops = encode_with_offsets(self._untrimmed, text).T
        else:
            ids, starts, stops = encode_in_pieces(self._untrimmed, text, slice(None)).T
        # Such a token swallows the spaces after it, and they do not make it part of an answer.
        stops = np.where(np.isin(ids, self._stripping_ids), starts + 1, stops)
        is_answer = np.repeat([x for _, x in pieces], [len(text) for text, _ in pieces])
        before = np.append(np.int32(0), is_answer.cumsum(dtype=np.int32))
        return ids, before[stops] > before[starts]

    @cached_property
    def _untrimmed(self) -> Tokenizer:
        """`backend` without its post-processor, which may leave spaces out of a token's offsets."""
        backend = Tokenizer.from_str(self.backend.to_str())
        backend.post_processor = prepending([], [])
        backend.encode_special_tokens = self._splits_everywhere
        return backend

    @property
    def _splits_everywhere(self) -> bool:
        return self.backend.encode_special_tokens and not self.serves_chats

    @cached_property
    def _stripping_ids(self) -> list[int]:
        return [id_ for id_, x in self.backend.get_added_tokens_decoder().items() if x.rstrip]

    def files(self) -> dict[str, str]:
        """The files that `AutoTokenizer` loads, by name."""
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the name that both 4.57 and 5 know
            **self.special,
            "split_special_tokens": self._splits_everywhere,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if self.splits_in_plain_text:
            config[SPLIT_IN_PLAIN_TEXT] = True
        # transformers overwrites the pre-tokenizer's setting with this one, False by default.
        if getattr(self.backend.pre_tokenizer, "add_prefix_space", False):
            config["add_prefix_space"] = True
        settings = json.dumps(config, indent=2) + "\n"
        return {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": settings}

    def gives_the_ids_of(self, other: "DocumentTokenizer") -> bool:
        """Whether both store any document alike, however their files are spelled."""
        ours, theirs = (
            (x.prefix_ids, x.eos_id, x.backend.encode_special_tokens, x._splits_everywhere)
            for x in (self, other)
        )
        return ours == theirs and tokenizes_alike(self.backend.to_str(), other.backend.to_str())

    def save(self, dataset: Path, chat_template: str = "") -> TokenizerInfo:
        (dataset / TOKENIZER_FOLDER).mkdir(exist_ok=True)
        files = self.files() | ({CHAT_TEMPLATE: chat_template} if chat_template else {})
        if self.source_settings:
            files[SOURCE_SETTINGS] = json.dumps(self.source_settings, indent=2, sort_keys=True)
        files = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in files.items()}
        for name, content in files.items():
            with atomic_file(dataset / name, dataset.parent) as file:
                file.write(content.encode())
        stored = [StoredFile.describe(dataset, name) for name in files]
        return TokenizerInfo(self.vocab_size, self.prefix_ids, self.eos_id, stored)


class ByteTokenizer(DocumentTokenizer):
    """A token per UTF-8 byte, its id the byte's value, and 256 for EOS."""

    def __init__(self) -> None:
        # ByteLevel spells a printable byte as itself, and the others in order from U+0100.
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (symbol for symbol in alphabet if ord(symbol) >= 256)
        symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
        backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in enumerate(symbols)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.encode_special_tokens = True  # the EOS string inside a text stays bytes
        super().__init__(backend, {"eos_token": END_OF_TEXT})

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_answers(self, pieces: Sequence[tuple[str, bool]]) -> tuple[np.ndarray, np.ndarray]:
        texts = [text.encode() for text, _ in pieces]
        flags = np.repeat([x for _, x in pieces], [len(text) for text in texts])
        return np.frombuffer(b"".join(texts), np.uint8), flags


def id_rules(content: bytes | str) -> dict[str, Any]:
    """The parts of a tokenizer.json that decide a text's ids, less what only spells them anew."""

    def plain(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("type"), str):  # so it is no vocabulary
            return {k: v for k, v in part.items() if v not in ("", None) and k != "trim_offsets"}
        return part

    # `tokenizers` may change the last digit of a unigram score when it reads one.
    parts = json.loads(content, object_hook=plain, parse_float=np.float32)
    return {name: parts.get(name) for name in _DECIDE_THE_IDS}


def tokenizes_alike(first: bytes | str, second: bytes | str) -> bool:
    """Whether two tokenizer.json files, given by content, give every text the same ids."""
    return first == second or id_rules(first) == id_rules(second)


def _added_ids(backend: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    # A dummy id stands in for the text, because any real text might give no tokens.
    marker = 2**32 - 1
    probe = backend.encode("", add_special_tokens=False)
    probe.pad(len(probe) + 1, pad_id=marker)
    ids = backend.post_process(probe).ids
    return ids[: ids.index(marker)], ids[ids.index(marker) + 1 :]


def _find_end_token(backend: Tokenizer, suffix_ids: list[int]) -> str:
    if suffix_ids:
        return str(backend.id_to_token(suffix_ids[-1]))
    added = {t.content.lower(): t.content for t in backend.get_added_tokens_decoder().values()}
    return next((added[name] for name in USUAL_END_TOKENS if name in added), END_OF_TEXT)


def prepending(tokens: list[str], ids: list[int]) -> processors.TemplateProcessing:
    if not ids:
        return processors.TemplateProcessing(single="$A", pair="$A $B")
    return processors.TemplateProcessing(
        single="prefix $A",
        pair="prefix $A $B",
        special_tokens=[{"id": "prefix", "ids": ids, "tokens": tokens}],
    )
