"""Count the query-key pairs that a trained model computes on real text, and time its attention.

python tools/trained_pairs.py RUN_OR_EXPORT TEXT_FILE [--lengths 4096,65536] [--time] [--rates FILE]
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import torch
from bench_attention import best_times, dense_sides
from torch import Tensor

from decay_attention import attention
from pretrain.evaluation.tasks.pairs import Call, watching_calls
from pretrain.hf.loading import load_model


def calls_of(model: Any, tokens: Tensor) -> list[Call]:
    """Each layer's call of `attention`, on all the tokens at once."""
    calls: list[Call] = []
    with torch.no_grad(), watching_calls(model, calls.append):
        model(tokens.to(model.device), use_cache=False, logits_to_keep=1)
    return calls


def speed_up(layers: list[dict[str, Any]]) -> str:
    """All layers' time, forward and backward, beside that of the best dense peer."""
    q = layers[0]["q"]
    heads = q.shape[1]
    # A dense peer takes the same time for any head, so one for each thread is enough.
    sides = dense_sides(q, min(heads, torch.get_num_threads()) if q.is_cpu else heads)
    for index, arguments in enumerate(layers):
        tensors = {
            name: x.clone().requires_grad_(x.is_floating_point())
            for name, x in arguments.items()
            if isinstance(x, Tensor)
        }
        others = {name: x for name, x in arguments.items() if name not in tensors}
        sides[f"layer {index}", "ours"] = functools.partial(attention, **others), tensors
    best = best_times(sides, heads, rounds=2)
    ours = sum(taken for (_, who), taken in best.items() if who == "ours")
    theirs = len(layers) * min(taken for (_, who), taken in best.items() if who != "ours")
    return f"{ours:.3g} s against {theirs:.3g} s: {theirs / ours:.1f}×"


def describe_rates(rates: Tensor) -> dict[str, Any]:
    """One head's share of rates of 0, and the others at the middle of each 5% of them."""
    quantiles = rates[rates > 0].float().cpu().quantile((torch.arange(20) + 0.5) / 20).tolist()
    off = (rates == 0).double().mean().item()
    return {"off": round(off, 4), "quantiles": [float(f"{x:.3g}") for x in quantiles]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with a built-in decay encoding")
    parser.add_argument("text", type=Path)
    parser.add_argument("--lengths", default="4096,16384,65536")
    parser.add_argument("--time", action="store_true", help="beside dense attention with no bias")
    parser.add_argument("--rates", type=Path, help="write each head's, at the last length, as JSON")
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)
    tokens = tokenizer(options.text.read_text(encoding="utf-8"), return_tensors="pt")["input_ids"]
    header = ["tokens", "pairs computed", "by layer", "queries with rate 0, by layer"]
    header += ["time"] * options.time
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for length in map(int, options.lengths.split(",")):
        if length > tokens.shape[1]:
            parser.error(f"{options.text} has only {tokens.shape[1]:,} tokens")
        calls = calls_of(model, tokens[:, :length])
        layers = [call.arguments for call in calls]
        shares = torch.stack([call.computed.double().mean() / call.causal[0] for call in calls])
        off = ((x["rate"] == 0).double().mean() for x in layers)
        row = [f"{length:,}", f"{shares.mean():.1%}"]
        row += [", ".join(f"{x:.1%}" for x in column) for column in (shares, off)]
        row += [speed_up(layers)] if options.time else []
        print("|", " | ".join(row), "|", flush=True)
    if options.rates:
        heads = (json.dumps(describe_rates(head)) for x in layers for head in x["rate"][0])
        options.rates.write_text("[\n" + ",\n".join(heads) + "\n]\n")


if __name__ == "__main__":
    main()
