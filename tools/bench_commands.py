"""Time whole commands on the CPU, from start to exit, beside stock transformers doing the same.

    python tools/bench_commands.py [--lengths 1024,8192] [--commands train,generate] [KEY=VALUE ...]

The model has SmolLM2-135M's shape and its first weights: ours with `alibi+qdecay`, and the peer a
Llama. `train` takes one step and saves, `generate` writes 32 tokens, and `eval` scores one passage.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from train_workloads import one_long_document, padded_byte_tokenizer

from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics

VOCABULARY, NEW_TOKENS = 49_152, 32
SHAPE = (
    *("model.layers=30", "model.width=576", "model.heads=9", "model.kv_heads=3"),
    *("model.mlp_width=1536", "model.tie_embeddings=true", "model.slope_order=balanced"),
)
STEP = ("train.steps=1", "train.global_batch=1", "train.lr=1e-4", "validation.sequences=0")
OURS = (sys.executable, "-m", "pretrain")
STOCK = (sys.executable, str(Path(__file__).with_name("stock_commands.py")))


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the largest process's peak
    output: str


def cost(*words: object) -> Cost | None:
    """Run a command. Return None if it needs more memory than the machine has."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, words)), stdout=out, stderr=errors)
        if words[:2] == STOCK:  # it holds all the logits, and should fail before the machine does
            resource.prlimit(child.pid, resource.RLIMIT_DATA, (memory, memory))
        peak = 0  # watched, since `eval` resets the kernel's own record of it
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
        _, status, usage = ended
        seconds, _, _ = time.perf_counter() - start, out.seek(0), errors.seek(0)
        if not status:
            return Cost(seconds, max(peak, usage.ru_maxrss) * 1024 / 1e9, out.read())
        if "allocate memory" not in (message := errors.read()):
            sys.exit(f"{child.args} failed:\n{message}")
    return None


def train(folder: Path, keys: list[str], n: int) -> tuple[Cost | None, Cost | None]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    ours = cost(*OURS, "train", "tiny", *keys, f"train.seq_len={n}")
    return ours, cost(*STOCK, "train", folder / "stock", folder / "text.txt", n)


def generate(folder: Path, n: int) -> tuple[Cost | None, Cost | None]:
    flags = ("--prompt-file", folder / "text.txt", "--max-new-tokens", NEW_TOKENS)
    ours = cost(*OURS, "generate", folder / "export", *flags)
    return ours, cost(*STOCK, "generate", folder / "stock", folder / "text.txt", n)


def evaluate(folder: Path, n: int) -> tuple[Cost | None, Cost | None]:
    flags = ("--task=perplexity", "--samples=1", f"--lengths={n}", f"--out={folder}/eval-{n}")
    ours = cost(*OURS, "eval", folder / "export", "--corpus", folder / "text.txt", *flags)
    return ours, cost(*STOCK, "eval", folder / "stock", folder / "text.txt", n)


def prepare_models(folder: Path, keys: list[str]) -> None:
    """Write our export and the peer's folder, each after a step on a few tokens."""
    model, tokens = load_config("tiny", keys).model, 64
    cost(*OURS, "train", "tiny", *keys, f"train.seq_len={tokens}", "model.trained_length=1024")
    cost(*OURS, "export", folder / "run", "--out", folder / "export")
    (folder / "stock").mkdir()
    for file in (folder / "export").glob("tokenizer*.json"):
        shutil.copy(file, folder / "stock")
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": model.width}
    config |= {"num_hidden_layers": model.layers, "intermediate_size": model.mlp_width}
    config |= {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    config |= {"tie_word_embeddings": model.tie_embeddings, "eos_token_id": None}
    (folder / "stock/config.json").write_text(json.dumps(config))
    (folder / "text.txt").write_text("x" * tokens)
    cost(*STOCK, "train", folder / "stock", folder / "text.txt", tokens)


def show(name: str, n: int, ours: Cost | None, stock: Cost | None) -> None:
    def cell(x: Cost | None) -> str:
        return f"{x.seconds:.1f} s, {x.gigabytes:.1f} GB" if x else "out of memory"

    ratio = f"{stock.seconds / ours.seconds:.2f}×" if ours and stock else ""
    print(f"| {name} | {n:,} | {cell(ours)} | {cell(stock)} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", default="1024,8192,32768")
    parser.add_argument("--commands", default="generate,eval,train")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="of the model")
    options = parser.parse_args()
    # Our commands ask for huge pages, so the peer gets them too.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "THP_MEM_ALLOC_ENABLE": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = one_long_document(folder, padded_byte_tokenizer(folder / "bytes.json", VOCABULARY))
        keys = [*SHAPE, *STEP, f"data.path={data}", f"run_dir={folder}/run", *options.overrides]
        prepare_models(folder, keys)
        print("| command | tokens | ours | stock | faster by |\n|---|---|---|---|---|")
        for n in map(int, options.lengths.split(",")):
            (folder / "text.txt").write_bytes((folder / "long.txt").read_bytes()[:n])
            for name, command in {"generate": generate, "eval": evaluate}.items():
                if name in options.commands:
                    show(name, n, *command(folder, n))
            if "train" in options.commands:
                ours, stock = train(folder, keys, n)
                show("train", n, ours, stock)
                if ours and stock:
                    step = n / read_metrics(folder / "run")[0]["tokens_per_second"]
                    theirs = float(stock.output.split()[0])
                    steps = ours._replace(seconds=step), stock._replace(seconds=theirs)
                    show("its step alone", n, *steps)


if __name__ == "__main__":
    main()
