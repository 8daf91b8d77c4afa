"""The log-probabilities of given tokens, with one chunk of logits in memory at a time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain.decoding import prefill
from pretrain.decoding.batch import Rows, check_vocabulary, left_padded


def is_one_chunk(model: Any, tokens: int) -> bool:
    """Whether so many tokens, and all their logits, may be in memory at once."""
    logits = tokens * len(model.get_input_embeddings().weight)
    return tokens <= prefill.CHUNK_TOKENS and logits <= prefill.CHUNK_LOGITS


def score_targets(model: Any, rows: Rows, targets: Rows) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and whether it is the likeliest token, shaped as `targets`.

    The targets are what the last tokens of their row predict. A single row may have several lists.
    """
    check_vocabulary(model, targets)
    left, chosen, is_best = torch.tensor(targets), [], []
    for logits in prefill.chunked_logits(model, *left_padded(model, rows), last=left.shape[1]):
        own, left = left[:, : logits.shape[1]].to(logits.device), left[:, logits.shape[1] :]
        is_best.append((logits.argmax(-1) == own).cpu())
        logits = logits.float().log_softmax(-1).expand(len(own), -1, -1)
        chosen.append(logits.gather(-1, own[..., None])[..., 0].cpu())
        del logits  # before the next chunk's are made
    return torch.cat(chosen, 1), torch.cat(is_best, 1)


def score_continuations(
    model: Any, requests: Sequence[tuple[list[int], int]]
) -> list[tuple[float, bool]]:
    """Score the last so many tokens of each text: their log-probability, and if all are likeliest.

    Texts that differ only in their last token, as a question's choices may, share one pass.
    """
    by_input = defaultdict[tuple[int, ...], list[int]](list)
    for number, (tokens, _) in enumerate(requests):
        by_input[tuple(tokens[:-1])].append(number)
    found = {}
    for fed, numbers in by_input.items():
        last = max(requests[n][1] for n in numbers)
        scores = score_targets(model, [list(fed)], [requests[n][0][-last:] for n in numbers])
        for n, logs, is_best in zip(numbers, *scores, strict=True):
            own = slice(-requests[n][1], None)
            found[n] = float(logs[own].sum()), bool(is_best[own].all())
    return [found[n] for n in range(len(requests))]
