"""Time PCD beside greedy decoding, and a gated model beside a stock Llama of its size.

    python tools/bench_decode.py [--only pcd|gated] [--dtype float32] [--prompt-tokens 2048]

Every side is a whole `model.generate` call. The sides take turns in one process, on all its cores
or one GPU, and a ratio is the median of the rounds'.
The gated model has the weights of --model, and gates at
their first values. Exits 1 if a target is missed.
"""

import argparse
import inspect
import itertools
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pretrain.decoding import PCD
from pretrain.decoding.decoder import Decoder
from pretrain.hf.modeling.configuration_decay import DecayConfig
from pretrain.hf.modeling.modeling_decay import DecayForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings"),
)


class Seconds(NamedTuple):
    prefill: float  # up to the first new token
    token: float  # each later one


class Stopwatch(list[float]):
    """A streamer. `generate` hands it the prompt and then each token, copied to the host."""

    def put(self, _: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed(model: Any, decoder: Decoder, ids: torch.Tensor, tokens: int) -> Seconds:
    watch, start = Stopwatch(), time.perf_counter()
    decoder.generate(
        model, ids, attention_mask=torch.ones_like(ids), streamer=watch, do_sample=False,
        max_new_tokens=tokens, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    steps = [after - before for before, after in itertools.pairwise(watch[1:])]
    return Seconds(watch[1] - start, statistics.median(steps))


def gated_copy(llama: Any, encoding: str, span: int) -> Any:
    stock = llama.config.to_dict()
    rope = {"base": (stock.get("rope_parameters") or stock)["rope_theta"]}
    options = {"rope": rope, "qdecay": {}, "gape": {"span": span, "strength": 1}}
    sizes = {name: stock[name] for name in SIZES}
    model = DecayForCausalLM(
        DecayConfig(**sizes, qk_norm=False, encoding=encoding, encoding_options=options)
    )
    model.load_state_dict(llama.state_dict(), strict=False)
    return model.to(DEVICE, llama.dtype).eval()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama")
    parser.add_argument("--only", choices=["pcd", "gated"])
    parser.add_argument("--encodings", default="rope+gape,fox+qdecay", help="of the gated rows")
    parser.add_argument("--dtype", default="bfloat16" if DEVICE == "cuda" else "float32")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    llama = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = tokenizer(inspect.getsource(argparse), verbose=False)["input_ids"]
    tokens = itertools.islice(itertools.cycle(text), options.prompt_tokens)
    ids = torch.tensor([list(tokens)], device=DEVICE)

    sides, rows = {"greedy": (llama, Decoder())}, []
    if options.only != "gated":
        sides["PCD"] = (llama, PCD())
        rows += [("PCD", "token", 1.5), ("PCD", "prefill", 2.1)]
    if options.only != "pcd":
        for encoding in options.encodings.split(","):
            sides[encoding] = (gated_copy(llama, encoding, options.prompt_tokens), Decoder())
            rows += [(encoding, "token", 1.3), (encoding, "prefill", 1.3)]

    for side in sides.values():  # a GPU compiles its kernels here
        timed(*side, ids if DEVICE == "cuda" else ids[:, :64], 3)
    rounds = [
        {name: timed(*side, ids, options.new_tokens) for name, side in sides.items()}
        for _ in range(options.repeats)
    ]

    print(f"{options.model}, {options.dtype}, {DEVICE}, a prompt of {ids.shape[1]:,} tokens\n")
    print("| | Part | Time | Greedy Llama | Ratio | Target |\n|---|---|---|---|---|---|")
    missed = False
    for name, part, target in rows:
        ours, theirs = (
            statistics.median(getattr(times[side], part) for times in rounds)
            for side in (name, "greedy")
        )
        ratios = sorted(getattr(x[name], part) / getattr(x["greedy"], part) for x in rounds)
        ratio = statistics.median(ratios)
        missed |= ratio > target
        print(
            f"| {name} | {part} | {ours * 1e3:,.1f} ms | {theirs * 1e3:,.1f} ms "
            f"| {ratio:.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
            f"| {target}×{' MISSED' * (ratio > target)} |"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
