"""The logits of given continuations, for likelihoods and salience."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pretrain.errors import UserError

from .batch import Rows, check_vocabulary, left_padded
from .decoder import Decoder, Logits, Rewriter
from .prefill import plain_inputs
from .prompts import AnyPrompt, encode


def continuation_logits(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[AnyPrompt],
    continuations: Sequence[Sequence[int]],
    *,
    decoder: Decoder | None = None,
    chat: bool = False,
    batch_size: int = 8,
) -> Iterator[Logits]:
    """For each prompt in turn, [continuation's tokens, vocabulary]: row i predicts token i.

    These come before `generate`'s own steps, such as a repetition penalty.
    """
    if len(prompts) != len(continuations) or not all(map(len, continuations)):
        raise UserError("give each prompt one continuation, of at least one token")
    if batch_size < 1:
        raise UserError("--batch-size must be at least 1")
    decoder = decoder or Decoder()
    encoded = [encode(tokenizer, prompt, chat) for prompt in prompts]
    for first in range(0, len(encoded), batch_size):
        batch = encoded[first : first + batch_size]
        rows = [prompt.tokens for prompt in batch]
        tails = [list(map(int, tail)) for tail in continuations[first : first + batch_size]]
        if isinstance(decoder, Rewriter):
            standard, _ = _forced(model, Decoder(), rows, tails)
            rows = [decoder.rewrite(model, tokenizer, prompt).tokens for prompt in batch]
            contrasted, _ = _forced(model, Decoder(), rows, tails)
        else:
            standard, contrasted = _forced(model, decoder, rows, tails)
        for row, tail in enumerate(tails):
            yield Logits(standard[row, : len(tail)], contrasted[row, : len(tail)])


@torch.no_grad()
def _forced(model: Any, decoder: Decoder, rows: Rows, tails: Rows) -> Logits:
    """The logits of each prompt's given continuation.

    Prompts are padded on the left and continuations on the right, so all meet in one column.
    """
    longest = max(map(len, tails))
    check_vocabulary(model, tails)
    ids, mask = left_padded(model, rows, longest - 1)
    fed = ids.new_tensor([(tail + tail[:1] * longest)[: longest - 1] for tail in tails])
    # Padding on the right needs no mask, since nothing that counts comes after it.
    ids, mask = torch.cat([ids, fed], 1), torch.cat([mask, torch.ones_like(fed)], 1)
    both = decoder.logits(model, **plain_inputs(model, ids, mask, longest))
    return Logits(*(logits[:, -longest:] for logits in both))
