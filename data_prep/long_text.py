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
    tokens: np.ndarray  # a row each: the id, and the character at which it begins

    def between(self, start: int, stop: int) -> np.ndarray:
        reached = np.maximum.accumulate(self.tokens[:, 1])  # a trimmed offset may be out of order
        return self.tokens[slice(*reached.searchsorted([start, stop]))]


def encode_in_pieces(backend: Tokenizer, text: str) -> np.ndarray:
    def encode(start: int, size: int) -> _Piece:
        # Unlike `encode`, this releases the GIL.
        (found,) = backend.encode_batch([text[start : start + size]], add_special_tokens=False)
        columns = (found.ids, [start + offset for offset, _ in found.offsets])
        return _Piece(start, start + size, np.array(columns, np.int64).T)

    parts, done, piece = [], 0, encode(0, PIECE)
    while piece.stop < len(text):
        latest = piece.stop - 3 * MARGIN
        if len(starts := piece.between(latest - MARGIN, latest)):
            later = encode(int(starts[-1, 1]), PIECE)
            middle = (latest + MARGIN, latest + 2 * MARGIN)
            ours = piece.between(*middle)
            if len(ours) and np.array_equal(ours, later.between(*middle)):
                parts.append(piece.between(done, middle[0])[:, 0].astype(np.uint32))
                done, piece = middle[0], later
                continue
        if (size := piece.stop - piece.start + PIECE) > LONGEST_PIECE:
            raise UnsplittableError(piece.start)
        piece = encode(piece.start, size)
    return np.concatenate([*parts, piece.between(done, len(text) + 1)[:, 0].astype(np.uint32)])
