"""Prompts as tokens, with the places of their context and their question."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from data_prep.readers.records import SURROGATE
from pretrain.errors import UserError

LONGEST_QUESTION = 128  # tokens


class Prompt(NamedTuple):
    """The context is tokens[start:question], and the question is tokens[question:end].

    Special tokens and the chat template lie outside both.
    """

    tokens: list[int]
    start: int
    question: int | None  # None leaves it to `question_start`
    end: int


AnyPrompt = str | Sequence[int] | Prompt


def encode(tokenizer: Any, prompt: AnyPrompt, chat: bool = False) -> Prompt:
    """Tokenize a prompt. Nothing is cut, whatever length the tokenizer says that the model has.

    Token ids are taken as they are: they get no special tokens and no template.
    """
    if isinstance(prompt, Prompt):
        return prompt
    if isinstance(prompt, str):
        tokens = _tokens(tokenizer, prompt, chat)
        other = _tokens(tokenizer, "§", chat)  # what any two prompts share is not the user's text
        start = shared_length(tokens, other)
        end = len(tokens) - shared_length(tokens[start:][::-1], other[::-1])
    else:
        tokens = list(map(int, prompt))
        start = len(list(takewhile(set(tokenizer.all_special_ids).__contains__, tokens)))
        end = len(tokens)
    if not tokens:
        raise UserError("the prompt is empty; give --prompt some text")
    return Prompt(tokens, start, None, end)


def question_start(tokenizer: Any, prompt: Prompt) -> int:
    """`prompt.question` if set; else the last question near the end; else the last sentence."""
    if prompt.question is not None:
        return prompt.question
    tail = max(prompt.start, prompt.end - LONGEST_QUESTION)
    texts = pieces(tokenizer, prompt.tokens[tail : prompt.end])
    asks = [i for i, text in enumerate(texts) if "?" in text or "？" in text]
    last = max(asks or (i for i, text in enumerate(texts) if text.strip()), default=0)
    return tail + max((i for i in sentence_starts(texts) if i <= last), default=0)


def pieces(tokenizer: Any, tokens: list[int]) -> list[str]:
    """Each token's text. It is decoded twice over, as some tokenizers drop a leading space."""
    texts = {}
    for token in set(tokens):
        texts[token] = tokenizer.decode([token, token])[len(tokenizer.decode([token])) :]
    return [texts[token] for token in tokens]


def sentence_starts(texts: list[str]) -> list[int]:
    """The tokens, after the first, that begin a line or a sentence."""
    return [
        i
        for i in range(1, len(texts))
        if "\n" not in texts[i]
        and (
            re.search(r"[\n。？！]\s*$", texts[i - 1])
            or (re.search(r"[.?!]$", texts[i - 1]) and texts[i][:1].isspace())
        )
    ]


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def _tokens(tokenizer: Any, text: str, chat: bool) -> list[int]:
    if SURROGATE.search(text):
        raise UserError("the prompt is not valid UTF-8; convert it, or check your locale")
    if chat:
        if not tokenizer.chat_template:
            raise UserError("this model's tokenizer has no chat template; leave out --chat")
        try:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise UserError(
                f"the chat template failed ({error}); write the turns out, and leave out --chat"
            ) from None
    # A template writes its own special tokens.
    return tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
