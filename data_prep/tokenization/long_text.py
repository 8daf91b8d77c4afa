"""Tokenize a long text a piece at a time, since `tokenizers` takes over 100 bytes a character.

A piece begins at one of the last tokens of the piece before. Tokens near a cut may be wrong, so
the two are joined in the middle of their overlap, and only if they give the same tokens there.
Otherwise the earlier piece is made longer.
"""

from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

LONG_TEXT = 1 << 20  # characters; a shorter text is taken whole, which is faster
PIECE, LONGEST_PIECE = 1 << 18, 1 << 22
MARGIN = 1 << 9  # so many characters beside a cut are not trusted


class UnsplittableError(Exception):
    """No cut in `LONGEST_PIECE` characters leaves the tokens as they are."""

    def __init__(self, start: int) -> None:
        self.start = start


class _Piece(NamedTuple):
    start: int
    stop: int
    tokens: np.ndarray  # a row each: the id, and the characters at which it begins and ends

    def between(self, start: int, stop: int) -> np.ndarray:
        reached = np.maximum.accumulate(self.tokens[:, 1])  # a trimmed offset may be out of order
        return self.tokens[slice(*reached.searchsorted([start, stop]))]


def encode_with_offsets(backend: Tokenizer, text: str, start: int = 0) -> np.ndarray:
    """[tokens, 3]: each id and its range of characters, counted from `start`."""
    # Unlike `encode`, this releases the GIL.
    (found,) = backend.encode_batch([text], add_special_tokens=False)
    offsets = start + np.array(found.offsets, np.int64).reshape(-1, 2)
    return np.column_stack([np.array(found.ids, np.int64), offsets])


def encode_in_pieces(backend: Tokenizer, text: str, columns: int | slice = 0) -> np.ndarray:
    """Tokenize a long text. The result has these `columns` of `encode_with_offsets`."""

    def encode(start: int, size: int) -> _Piece:
        tokens = encode_with_offsets(backend, text[start : start + size], start)
        return _Piece(start, start + size, tokens)

    parts, done, piece = [], 0, encode(0, PIECE)
    while piece.stop < len(text):
        latest = piece.stop - 3 * MARGIN
        if len(starts := piece.between(latest - MARGIN, latest)):
            later = encode(int(starts[-1, 1]), PIECE)
            middle = (latest + MARGIN, latest + 2 * MARGIN)
            ours = piece.between(*middle)
            if len(ours) and np.array_equal(ours, later.between(*middle)):
                parts.append(piece.between(done, middle[0])[:, columns].astype(np.uint32))
                done, piece = middle[0], later
                continue
        if (size := piece.stop - piece.start + PIECE) > LONGEST_PIECE:
            raise UnsplittableError(piece.start)
        piece = encode(piece.start, size)
    parts.append(piece.between(done, len(text) + 1)[:, columns].astype(np.uint32))
    return np.concatenate(parts)
