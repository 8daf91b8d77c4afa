"""Tokenizing a stream of records, in order and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from data_prep.builtin.lookup import Symbols
from data_prep.errors import DataError
from data_prep.readers import Bad, Chat, Pieces
from data_prep.tokenization.long_text import LONGEST_PIECE, UnsplittableError
from data_prep.tokenization.tokenizer import ByteTokenizer, DocumentTokenizer

BATCH_CHARACTERS = 1 << 18
BATCH_DOCUMENTS = 1024


class Document(NamedTuple):
    file: str
    content: str | Pieces | np.ndarray  # an array holds the ids of an input that is tokenized
    chat: Chat | None = None  # the one that the pieces were written from

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(text for text, _ in self.content)
        return self.content if isinstance(self.content, str) else ""


class Tokens(NamedTuple):
    ids: np.ndarray  # without the BOS and EOS that assembly adds
    is_target: np.ndarray | None = None  # for each id and then EOS; None if all are


Batch = list[tuple[Document, Tokens | Bad]]


def tokenize(
    documents: Iterable[Document], tokenizer: DocumentTokenizer, threads: int
) -> Generator[Batch, None, None]:
    """Yield batches of tokenized documents in order, from several threads if asked."""
    if threads == 1:
        yield from (_encode(tokenizer, batch) for batch in _batches(documents))
        return
    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for batch in _batches(documents):
                pending.append(pool.submit(_encode, tokenizer, batch))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text or document.content)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(tokenizer: DocumentTokenizer, batch: list[Document]) -> Batch:
    texts = [document.content for document in batch if isinstance(document.content, str)]
    try:
        plain = map(Tokens, tokenizer.encode(texts))
        answered = iter([_encode_answers(tokenizer, x) for _, x, _ in batch if isinstance(x, list)])
    except Exception as error:  # tokenizers raises nothing narrower
        if len(batch) > 1:  # to find the document at fault
            return [pair for document in batch for pair in _encode(tokenizer, [document])]
        begins = batch[0].text[:40]
        if isinstance(error, UnsplittableError):
            problem = (
                f"the document that begins {begins!r} has, after character {error.start:,}, "
                f"a run of some {LONGEST_PIECE:,} that this tokenizer can take only as a whole. "
                "Split or remove it."
            )
            return [(batch[0], Bad("over_limit", problem))]
        raise DataError(
            f"{batch[0].file}: the tokenizer fails on the document that begins {begins!r} "
            f"({error}). Use a tokenizer that covers this text."
        ) from None
    return [
        (
            x,
            Tokens(_strip_special_tokens(tokenizer, x.content, x.file))
            if isinstance(x.content, np.ndarray)
            else next(plain if isinstance(x.content, str) else answered),
        )
        for x in batch
    ]


def _encode_answers(tokenizer: DocumentTokenizer, pieces: Pieces) -> Tokens:
    """Tokenize a document with answers. Its EOS is a target if the last piece is an answer."""
    if isinstance(pieces, Symbols) and not isinstance(tokenizer, ByteTokenizer):
        ids, flags = _encode_apart(tokenizer, pieces)
    else:
        ids, flags = tokenizer.encode_answers(pieces)
    if not len(ids) or ids[-1] != tokenizer.eos_id:
        ids, flags = np.append(ids, tokenizer.eos_id), np.append(flags, pieces[-1][1])
    ids = _without_prefix(tokenizer, ids[:-1])
    return Tokens(ids, flags[-len(ids) - 1 :])


def _encode_apart(tokenizer: DocumentTokenizer, pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    """Tokenize each piece alone. A lone symbol is one token, with no mark of a word's start."""
    texts, flags = zip(*pieces, strict=True)
    encoded = zip(texts, tokenizer.encode(list(texts)), strict=True)
    ids = [x[-1:] if len(text) == 1 else x for text, x in encoded]
    return np.concatenate(ids), np.repeat(flags, list(map(len, ids)))


def _strip_special_tokens(tokenizer: DocumentTokenizer, ids: np.ndarray, file: str) -> np.ndarray:
    """Check pre-tokenized ids, and drop their BOS and EOS, which assembly adds again."""
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise DataError(
            f"{file} holds the token id {ids.min() if ids.min() < 0 else ids.max()}, outside a "
            f"vocabulary of {tokenizer.vocab_size:,}. Give the --tokenizer that made it."
        )
    if len(ids) and ids[-1] == tokenizer.eos_id:
        ids = ids[:-1]
    return _without_prefix(tokenizer, ids)


def _without_prefix(tokenizer: DocumentTokenizer, ids: np.ndarray) -> np.ndarray:
    prefix = len(tokenizer.prefix_ids)
    return ids[prefix:] if ids[:prefix].tolist() == tokenizer.prefix_ids else ids
