"""The tasks `lookup` and `lookup_dense`: many key-value questions, in one forward pass a sample."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from data_prep.builtin import lookup
from pretrain.decoding import continuation_logits
from pretrain.decoding.decoder import Decoder
from pretrain.decoding.prompts import encode
from pretrain.evaluation.problems import ImpossibleError, plain_tokens
from pretrain.runs.rows import Row

from .inside import look_inside

_DENSE_SHARE, _DENSE_KEY_SIZE, _LEAST_PAIRS, _MOST_QUESTIONS = 0.8, 3, 16, 32
_FILLER_CHUNK = 1 << 16  # characters tokenized at a time


class Shape(NamedTuple):
    """A sample's sizes. At most half of the pairs are asked for, so elimination gives no answer."""

    pairs: int
    key_size: int
    questions: int

    @property
    def tokens(self) -> int:
        return (self.pairs + self.questions) * (self.key_size + 1)


class Sample(NamedTuple):
    context: list[int]  # with the special tokens or the chat template around it
    questions: list[int]  # each key, and then its value
    asked: list[lookup.Pair]
    depths: list[float]  # of the pairs asked for, from 0 to 1
    chance: float


def shape_of(name: str, room: int) -> Shape:
    """Size a sample for `room` tokens. Dense keys grow only where there would be too few."""
    symbols = len(lookup.KEY_SYMBOLS)
    if name == "lookup":
        return Shape(symbols, 1, symbols // 2)
    key_size, filled = _DENSE_KEY_SIZE, int(_DENSE_SHARE * room)
    while filled // (key_size + 1) > symbols**key_size:
        key_size += 1
    pairs = max(_LEAST_PAIRS, filled // (key_size + 1))
    return Shape(pairs, key_size, min(pairs // 4, _MOST_QUESTIONS))


class Lookups:
    """Makes and scores one task's samples, of exactly `length` tokens with the answers.

    Each symbol of a pair is a token of its own. Tokenized as text, it could merge with the filler,
    and a key would then be other tokens in its question.
    """

    def __init__(self, name: str, length: int, tokenizer: Any, chat: bool, seed: int) -> None:
        self._tokenizer, self._key = tokenizer, f"{seed}:{name}"
        self._plain = functools.partial(plain_tokens, tokenizer)
        self._ids = {x: self._symbol_id(name, x) for x in lookup.KEY_SYMBOLS + lookup.VALUES}
        frame = encode(tokenizer, "a", chat)
        self._before = frame.tokens[: frame.start]
        self._after = frame.tokens[frame.end :] if chat else []
        room = length - len(self._before) - len(self._after)
        self._shape = shape_of(name, room)
        self._filler_size = room - self._shape.tokens
        if self._filler_size < 0:
            raise ImpossibleError(
                f"{name} needs at least {length - self._filler_size:,} tokens with its answers, "
                f"and the length is {length:,}; give a longer one"
            )

    def build(self, index: int) -> Sample:
        rng, shape = random.Random(f"{self._key}:{index}"), self._shape
        pairs = lookup.draw_pairs(rng, shape.pairs, shape.key_size, self._filler_size)
        chosen = rng.sample(range(shape.pairs), shape.questions)
        texts = lookup.filler(rng, "evaluation", min(self._filler_size, _FILLER_CHUNK))
        filler = itertools.chain.from_iterable(map(self._plain, texts))
        body: list[int] = []
        starts, used = [], 0
        for pair in pairs:
            body += itertools.islice(filler, pair.place - used)
            starts.append(len(body))
            body += self._tokens(pair)
            used = pair.place
        body += itertools.islice(filler, self._filler_size - used)
        asked = [pairs[n] for n in chosen]
        return Sample(
            self._before + body + self._after,
            [token for pair in asked for token in self._tokens(pair)],
            asked,
            [round(starts[n] / len(body), 4) for n in chosen],
            lookup.chance(pairs, asked),
        )

    def run(self, model: Any, decoder: Decoder, indexes: Sequence[int]) -> Iterator[Row]:
        """Score these samples. Each question follows the right answers to those before it."""
        batch, size = list(map(self.build, indexes)), self._shape.key_size
        prompts, tails = [x.context for x in batch], [x.questions for x in batch]
        found = continuation_logits(model, self._tokenizer, prompts, tails, decoder=decoder)
        for sample, logits in zip(batch, found, strict=True):
            best = logits.contrasted[size :: size + 1].max(-1)
            given = best.indices.tolist()
            right = [x == self._ids[y.value] for x, y in zip(given, sample.asked, strict=True)]
            answers = zip(sample.asked, given, strict=True)
            yield self._describe(sample) | {
                "output": ", ".join(x.key + self._tokenizer.decode([y]) for x, y in answers),
                "score": 100 * sum(right) / len(right) if best.values.isfinite().all() else None,
                "right": right,
                "depths": sample.depths,
                "chance": 100 * sample.chance,
            }

    def inside(self, model: Any, indexes: Sequence[int]) -> Iterator[Row]:
        """Measure attention and the gates, up to each sample's first question."""
        for index in indexes:
            sample = self.build(index)
            tokens = sample.context + sample.questions[: self._shape.key_size]
            needle = sample.asked[0].key + sample.asked[0].value
            found = look_inside(model, self._tokenizer, tokens, needle, pictures=index == 0)
            yield self._describe(sample) | {"output": None, "prompt_tokens": len(tokens)} | found

    def _describe(self, sample: Sample) -> Row:
        return {
            "prompt": self._tokenizer.decode(sample.context),
            "prompt_tokens": len(sample.context) + len(sample.questions),
            "answers": [pair.key + pair.value for pair in sample.asked],
        }

    def _symbol_id(self, name: str, symbol: str) -> int:
        tokens = self._plain(symbol)[-1:]  # a mark of a word's start may come first
        if self._tokenizer.decode(tokens).strip() != symbol:
            raise ImpossibleError(
                f"{name} needs a token for each of its symbols, and this tokenizer has none for "
                f"{symbol!r}; use the task kv"
            )
        return tokens[0]

    def _tokens(self, pair: lookup.Pair) -> list[int]:
        return [self._ids[symbol] for symbol in pair.key + pair.value]
