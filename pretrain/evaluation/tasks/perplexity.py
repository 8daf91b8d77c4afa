"""The loss on the same last tokens of long documents, given more and more of what comes before."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain.evaluation.problems import plain_tokens

from .corpus import Source, documents
from .likelihoods import score_targets

_MOST_TARGETS = 2048


def target_count(lengths: Sequence[int]) -> int:
    return min(min(lengths) // 2, _MOST_TARGETS)


class Passages:
    """Up to `count` stretches of `length` tokens, each inside one document.

    Every long document gives its first stretch before any gives a second.
    """

    def __init__(self, sources: Sequence[Source], tokenizer: Any, length: int, count: int) -> None:
        self.tokenizer, self.longest = tokenizer, 0
        bare, wrapped = plain_tokens(tokenizer, "a"), tokenizer("a")["input_ids"]
        self._start = wrapped[: wrapped.index(bare[0])] if bare[0] in wrapped else []
        size = length - len(self._start)
        by_document: list[Tensor] = []
        for text in documents(sources):
            if len(text.encode()) + 1 < min(size, self.longest):  # no tokenizer makes it longer
                continue
            ids = plain_tokens(tokenizer, text)
            self.longest = max(self.longest, len(ids) + len(self._start))
            if whole := min(len(ids) // size, count - len(by_document)):
                by_document.append(
                    torch.tensor(ids[: whole * size], dtype=torch.int32).view(whole, -1)
                )
            if len(by_document) == count:
                break
        turns = itertools.zip_longest(*by_document)
        found = [(n, x) for turn in turns for n, x in enumerate(turn) if x is not None][:count]
        self.documents = [n for n, _ in found]  # of each stretch, numbered among the long ones
        self._stretches = [x for _, x in found]

    def __len__(self) -> int:
        return len(self._stretches)

    def tokens(self, index: int, length: int) -> list[int]:
        """The end of a stretch, behind whatever the tokenizer puts before a text."""
        return self._start + self._stretches[index][len(self._start) - length :].tolist()


def run_passages(
    model: Any, passages: Passages, rows: list[list[int]], targets: int
) -> list[dict[str, Any]]:
    """Score each row's last `targets` tokens, and its positions between the powers of two."""
    edges = sorted({1, len(rows[0]), *(1 << n for n in range(4, len(rows[0]).bit_length()))})
    return [
        {
            "prompt": passages.tokenizer.decode(row[:-targets]),
            "prompt_tokens": len(row),
            "answers": [passages.tokenizer.decode(row[-targets:])],
            "output": None,
            "score": losses[-targets:].mean().item(),
            "by_position": {
                str(b): losses[a - 1 : b - 1].mean().item() for a, b in itertools.pairwise(edges)
            },
        }
        for row, losses in zip(rows, token_losses(model, rows), strict=True)
    ]


def token_losses(model: Any, rows: list[list[int]]) -> Tensor:
    """Each token's loss, as [rows, tokens − 1]."""
    # The last token is fed too, with any target, since dynamic RoPE scales by the whole length.
    return -score_targets(model, rows, [x[1:] + x[:1] for x in rows])[0][:, :-1].double()
