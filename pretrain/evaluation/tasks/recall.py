"""Run a batch of recall problems: by generating, by the answer's likelihood, or by its rank."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pretrain.decoding import continuation_logits, generate_all
from pretrain.decoding.decoder import Decoder, Logits
from pretrain.evaluation.problems import Example, PromptBuilder


def run_problems(
    model: Any,
    builder: PromptBuilder,
    batch: Sequence[Example],
    mode: str,
    decoder: Decoder,
    **sampling: Any,
) -> Iterator[dict[str, Any]]:
    tokenizer, task = builder.tokenizer, builder.task
    options: dict[str, Any] = {"decoder": decoder, "batch_size": len(batch)}
    if not mode:
        prompts = [example.prompt for example in batch]
        options |= sampling | {"max_new_tokens": task.new_tokens}
        outputs = generate_all(model, tokenizer, prompts, **options)
        for example, (text, _) in zip(batch, outputs, strict=True):
            score = task.score(text, example.problem.answers)
            yield describe(builder, example) | {"output": text, "score": score}
        return
    forced = [builder.forced(example) for example in batch]
    targets = [target[:1] if mode == "salience" else target for _, target in forced]
    found = continuation_logits(model, tokenizer, [x for x, _ in forced], targets, **options)
    for example, target, logits in zip(batch, targets, found, strict=True):
        output = tokenizer.decode(logits.contrasted.argmax(-1).tolist())
        scores = salience(logits, target[0]) if mode == "salience" else likelihood(logits, target)
        yield describe(builder, example) | {"output": output} | scores


def describe(builder: PromptBuilder, example: Example) -> dict[str, Any]:
    problem, tokens = example.problem, example.prompt.tokens
    prompt = builder.tokenizer.decode(tokens) if builder.chat else problem.text
    row = {"prompt": prompt, "prompt_tokens": len(tokens), "answers": problem.answers}
    return row if problem.depth is None else row | {"depth": problem.depth}


def likelihood(logits: Logits, target: list[int]) -> dict[str, Any]:
    """The chance, in per cent, that sampling gives the whole answer."""
    chosen = logits.contrasted.log_softmax(-1)[torch.arange(len(target)), target]
    total = chosen.double().sum().item()
    return {"score": 100 * math.exp(total), "log_probability": total}


def salience(logits: Logits, gold: int) -> dict[str, Any]:
    """Score 1 / the gold token's rank. Tokens that a decoder rules out rank last, in order."""
    standard, contrasted = logits.standard[0], logits.contrasted[0]
    ahead = contrasted > contrasted[gold]
    if contrasted[gold] == -math.inf:
        ahead |= standard > standard[gold]
    rank = 1 + int(ahead.sum())
    return {"score": 1 / rank if not contrasted.isnan().any() else math.nan, "rank": rank}
