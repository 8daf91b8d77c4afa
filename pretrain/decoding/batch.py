"""Run a model on rows of tokens that differ in length. No row is ever cut."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain.errors import UserError

from .decoder import Decoder
from .model_parts import describe, has_position_table, input_device
from .plain import special_tokens_only

Rows = Sequence[list[int]]


def new_tokens(
    model: Any, decoder: Decoder, rows: Rows, max_new_tokens: int, **settings: Any
) -> list[list[int]]:
    """What follows each row, up to and including an end of text."""
    ids, mask = left_padded(model, rows, max_new_tokens - 1)
    ends = settings.get("eos_token_id", model.generation_config.eos_token_id)
    ends = [ends] if isinstance(ends, int) else ends or []
    settings = {"pad_token_id": next(iter(ends), None)} | settings
    with special_tokens_only(model):
        output = decoder.generate(
            model, input_ids=ids, attention_mask=mask, max_new_tokens=max_new_tokens, **settings
        )
    return [
        new[: next((i + 1 for i, token in enumerate(new) if token in ends), None)]
        for new in output[:, ids.shape[1] :].tolist()
    ]


def left_padded(model: Any, rows: Rows, more: int = 0) -> tuple[Tensor, Tensor]:
    """Tokens and their mask, for a model that must have room for `more` after them."""
    width = max(map(len, rows))
    limit = getattr(model.config, "max_position_embeddings", None) or width + more
    if 0 < limit < width + more and has_position_table(model):
        raise UserError(
            f"{describe(model)} has {limit:,} positions and this needs {width + more:,}; "
            "shorten the prompt, or ask for fewer new tokens"
        )
    check_vocabulary(model, rows)
    # A row is padded with a token that it has anyway, since repetition penalties see padding.
    ids = [row[:1] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    device = input_device(model)
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def check_vocabulary(model: Any, rows: Rows) -> None:
    size = len(model.get_input_embeddings().weight)
    for token in (end(row) for row in rows for end in (min, max)):
        if not 0 <= token < size:
            raise UserError(
                f"token {token} is not among the model's {size:,}; use the model's own tokenizer"
            )
