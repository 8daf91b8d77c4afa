"""Continue text with any Hugging Face model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.errors import UserError

from .batch import new_tokens
from .decoder import Decoder, Rewriter
from .plain import with_sampling
from .prompts import AnyPrompt, encode


class Continuation(NamedTuple):
    text: str
    token_ids: list[int]  # the new tokens only


def generate(model: Any, tokenizer: Any, prompt: AnyPrompt, **options: Any) -> Continuation:
    """Continue one prompt, with the options of `generate_all`."""
    (continuation,) = generate_all(model, tokenizer, [prompt], **options)
    return continuation


def generate_all(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[AnyPrompt],
    *,
    max_new_tokens: int = 100,
    temperature: float = 0.0,
    seed: int = 0,
    decoder: Decoder | None = None,
    chat: bool = False,
    batch_size: int = 8,
    stream: Callable[[str], object] | None = None,
    **settings: Any,
) -> Iterator[Continuation]:
    """Yield each prompt's continuation, in order: greedy at temperature 0, sampled above it.

    `stream` is given each result's text before that is yielded: bit by bit if the prompt is alone
    in its batch and has one beam, and otherwise whole. `settings` go to `model.generate`, which
    takes only the special tokens from the model's generation_config.json.
    """
    check_options(max_new_tokens, temperature, seed, batch_size)
    decoder = decoder or Decoder()
    encoded = [encode(tokenizer, prompt, chat) for prompt in prompts]
    settings = with_sampling(settings | {"temperature": temperature})
    if settings.get("stop_strings"):
        settings["tokenizer"] = tokenizer
    one_beam = (decoder.settings() | settings).get("num_beams", 1) == 1
    for first in range(0, len(encoded), batch_size):
        batch, text = encoded[first : first + batch_size], _Text(tokenizer, stream)
        live = {"streamer": text} if stream and len(batch) == 1 and one_beam else {}
        if isinstance(decoder, Rewriter):
            batch = [decoder.rewrite(model, tokenizer, prompt) for prompt in batch]
        chooser = Decoder() if isinstance(decoder, Rewriter) else decoder
        with torch.random.fork_rng():
            torch.manual_seed(seed + first)
            rows = [prompt.tokens for prompt in batch]
            rows = new_tokens(model, chooser, rows, max_new_tokens, **settings, **live)
        for row in rows:
            yield Continuation(text.finish(row), row)


def check_options(max_new_tokens: int, temperature: float, seed: int, batch_size: int) -> None:
    if max_new_tokens < 1 or batch_size < 1:
        raise UserError("--max-new-tokens and --batch-size must be at least 1")
    if not 0 <= temperature <= 1e6:
        raise UserError("--temperature must be from 0 to 1e6")
    if not 0 <= seed < 2**63:
        raise UserError("--seed must be from 0 to 2^63 - 1")


class _Text:
    """Turns tokens into text, and streams it. `put` and `end` are for `model.generate`."""

    def __init__(self, tokenizer: Any, stream: Callable[[str], object] | None) -> None:
        self.tokenizer, self.stream = tokenizer, stream
        self.tokens: list[int] | None = None
        self.sent = 0
        # Some tokenizers drop the first token's space, so another token is put in front.
        self.lead = tokenizer("a", add_special_tokens=False)["input_ids"]

    def put(self, tokens: Tensor) -> None:
        if self.tokens is None:  # the prompt comes first
            self.tokens = []
        else:
            self.tokens += tokens.flatten().tolist()
            self._send(self._decode(self.tokens).rstrip("\ufffd"))  # a character may be half done

    def end(self) -> None:
        pass

    def finish(self, tokens: list[int]) -> str:
        text = self._decode(tokens)
        self._send(text)
        self.sent = 0
        return text

    def _decode(self, tokens: list[int]) -> str:
        lead, whole = (
            self.tokenizer.decode(x, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for x in (self.lead, self.lead + tokens)
        )
        return whole[len(lead) :]

    def _send(self, text: str) -> None:
        if self.stream and len(text) > self.sent:
            self.stream(text[self.sent :])
            self.sent = len(text)
