"""Tokenizing a stream of records, in order and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from data_prep.errors import DataError
from data_prep.long_text import LONGEST_PIECE, UnsplittableError
from data_prep.readers import Bad
from data_prep.tokenizer import DocumentTokenizer

BATCH_CHARACTERS = 1 << 18
BATCH_DOCUMENTS = 1024


class Document(NamedTuple):
    file: str
    content: str | np.ndarray  # text, or token ids if the input is already tokenized


Batch = list[tuple[Document, np.ndarray | Bad]]


def tokenize(
    documents: Iterable[Document], tokenizer: DocumentTokenizer, threads: int
) -> Generator[Batch, None, None]:
    """Threads speed up a large file that cannot be split, since `tokenizers` releases the GIL."""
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
        size += len(document.content)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(tokenizer: DocumentTokenizer, batch: list[Document]) -> Batch:
    texts = [document.content for document in batch if isinstance(document.content, str)]
    try:
        encoded = iter(tokenizer.encode(texts))
    except Exception as error:  # tokenizers raises nothing narrower
        if len(batch) > 1:  # to find the document at fault
            return [pair for document in batch for pair in _encode(tokenizer, [document])]
        if isinstance(error, UnsplittableError):
            problem = (
                f"the document that begins {texts[0][:40]!r} has, after character {error.start:,}, "
                f"a run of some {LONGEST_PIECE:,} that this tokenizer can take only as a whole. "
                "Split or remove it."
            )
            return [(batch[0], Bad("over_limit", problem))]
        raise DataError(
            f"{batch[0].file}: the tokenizer fails on the document that begins {texts[0][:40]!r} "
            f"({error}). Use a tokenizer that covers this text."
        ) from None
    return [
        (
            x,
            next(encoded)
            if isinstance(x.content, str)
            else _strip_special_tokens(tokenizer, x.content, x.file),
        )
        for x in batch
    ]


def _strip_special_tokens(tokenizer: DocumentTokenizer, ids: np.ndarray, file: str) -> np.ndarray:
    """Check pre-tokenized ids, and drop their BOS and EOS, which assembly adds again."""
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise DataError(
            f"{file} holds the token id {ids.min() if ids.min() < 0 else ids.max()}, outside a "
            f"vocabulary of {tokenizer.vocab_size:,}. Give the --tokenizer that made it."
        )
    if len(ids) and ids[-1] == tokenizer.eos_id:
        ids = ids[:-1]
    prefix = len(tokenizer.prefix_ids)
    return ids[prefix:] if ids[:prefix].tolist() == tokenizer.prefix_ids else ids
