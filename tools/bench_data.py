"""Time `pretrain prepare` beside bare `encode_batch_fast` and datatrove, on the same cores.

    python tools/bench_data.py [--megabytes 150] [--scaling | --checksums]

The text is the Python source installed here, a file to a document, in one JSON Lines file for each
core. `prepare` and datatrove (`pip install datatrove`) are timed as whole processes, from those
files to their output, with GPT-2's tokenizer.json. The bare call is timed on text in memory.
--scaling compares a tenth of the text with all of it instead.

--checksums times what verifying adds to reading 4K windows, beside a step of the `tiny` preset on
one core. The documents are those files, or 200 characters each, under the `bytes` tokenizer.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from unittest import mock

from huggingface_hub import hf_hub_download

from data_prep.dataset import Dataset
from data_prep.pool import usable_cores
from data_prep.shards.stored_files import StoredFiles

BARE = """
import json, pathlib, sys, time, tokenizers
texts = [json.loads(x)["text"] for f in pathlib.Path(sys.argv[1]).iterdir() for x in f.open()]
tokenizer, start = tokenizers.Tokenizer.from_file(sys.argv[2]), time.perf_counter()
for first in range(0, len(texts), 1000):
    tokenizer.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)
print(time.perf_counter() - start)
"""
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
corpus, tokenizer, out, cores = sys.argv[1:]
step = DocumentTokenizer(
    out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=1000
)
LocalPipelineExecutor([JsonlReader(corpus), step], int(cores), logging_dir=out + "-logs").run()
"""


def write_corpus(folder: Path, megabytes: float) -> Path:
    folder.mkdir()
    files = [(folder / f"{n}.jsonl").open("w") for n in range(usable_cores())]
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"), key=lambda path: path.name)
    size = 0
    for number, path in enumerate(path for path in paths if 0 < path.stat().st_size < 200_000):
        text = path.read_text(encoding="utf-8", errors="replace")
        print(json.dumps({"text": text}), file=files[number % len(files)], flush=True)
        if (size := size + len(text)) >= megabytes * 1e6:
            return folder
    sys.exit(f"There are only {size / 1e6:.0f} MB of Python source here.")


def timed(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak megabytes of its largest process."""
    start = time.perf_counter()
    line = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, line
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def prepare(corpus: Path, tokenizer: Path) -> tuple[float, float]:
    return timed(
        "-m", "pretrain", "prepare", corpus, "--out", f"{corpus}-data", "--tokenizer", tokenizer
    )


def reader_speed(dataset: Dataset) -> float:
    from pretrain.data.batches import pack
    from pretrain.data.windows import Windows

    windows, start = Windows(dataset, "train", 65_536, seed=0), time.process_time()
    for number in range(300):
        pack([windows.read(number)], 65_536)
    return 300 * 65_536 / (time.process_time() - start)


def nanoseconds_a_token(path: Path, packing: str, is_verified: bool) -> float:
    """CPU time. Without verifying, it reads no more of a block than it needs."""
    from pretrain.data.packed_windows import PackedWindows
    from pretrain.data.windows import Windows

    with contextlib.ExitStack() as stack:
        if not is_verified:
            stack.enter_context(mock.patch.object(StoredFiles, "verify_blocks", lambda *_: None))
            stack.enter_context(mock.patch("data_prep.shards.stored_files.BLOCK", 1))
        kind = PackedWindows if packing == "best_fit" else Windows
        windows, start = kind(Dataset(path), "train", 4096, seed=0), time.process_time()
        tokens = sum(len(windows.read(number).tokens) for number in range(500))
        return 1e9 * (time.process_time() - start) / tokens


def step_nanoseconds_a_token(data: Path) -> float:
    from pretrain.runs.metrics import read_metrics

    run = data.with_name("run")
    keys = [f"data.path={data}", f"run_dir={run}", "train.steps=20", "tracking.uri=off"]
    os.environ["OMP_NUM_THREADS"] = "1"
    timed("-m", "pretrain", "train", "tiny", *keys)
    return 1e9 / max(row["tokens_per_second"] for row in read_metrics(run))


def compare_checksums(folder: Path, megabytes: float) -> None:
    files = write_corpus(folder / "files", megabytes)
    with (short := folder / "short.jsonl").open("w") as out:
        for line in (line for file in sorted(files.iterdir()) for line in file.open()):
            text = json.loads(line)["text"]
            for first in range(0, len(text), 200):
                print(json.dumps({"text": text[first : first + 200]}), file=out)
    for corpus in (files, short):
        prepare(corpus, Path("bytes"))
    step = step_nanoseconds_a_token(Path(f"{files}-data"))
    print(f"A step takes {step:,.0f} ns a token.")
    print("| Documents | Packing | Reading, ns a token | Of that, verifying | Of a step |")
    print("|---|---|---|---|---|")
    for name, corpus in (("files", files), ("200 characters", short)):
        for packing in ("concatenate", "best_fit"):
            data = Path(f"{corpus}-data")
            pairs = [
                [nanoseconds_a_token(data, packing, x) for x in (True, False)] for _ in range(7)
            ]
            whole = statistics.median(verified for verified, _ in pairs)
            added = statistics.median(verified - bare for verified, bare in pairs)
            print(f"| {name} | `{packing}` | {whole:.0f} | {added:.0f} | {added / step:.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=150)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--checksums", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), Path(name, "gpt2.json")
        if options.checksums:
            return compare_checksums(folder, options.megabytes)
        tokenizer.symlink_to(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
        corpus = write_corpus(folder / "whole", options.megabytes)
        seconds, memory = prepare(corpus, tokenizer)
        if options.scaling:
            short, less = prepare(write_corpus(folder / "tenth", options.megabytes / 10), tokenizer)
            print(f"At 10× the text: {seconds / short:.1f}× the time, {memory / less:.2f}× the RAM")
            print(f"({short:.1f} s and {less:.0f} MB, then {seconds:.1f} s and {memory:.0f} MB)")
            return

        bare = subprocess.check_output([sys.executable, "-c", BARE, corpus, tokenizer])
        times = {"`pretrain prepare`": seconds, "bare `encode_batch_fast`": float(bare)}
        if importlib.util.find_spec("datatrove"):
            arguments = (corpus, tokenizer, folder / "datatrove", usable_cores())
            times["datatrove"] = timed("-c", DATATROVE, *arguments)[0]
        dataset = Dataset(f"{corpus}-data")
        tokens = dataset.tokens("train") + dataset.tokens("validation")
        print("| | Million tokens/s | Ours against it |\n|---|---|---|")
        for peer, taken in times.items():
            print(f"| {peer} | {tokens / taken / 1e6:.2f} | {taken / seconds:.2f}× |")
        print(
            f"The training reader: {reader_speed(dataset) / 1e6:.0f} million tokens/s on one core"
        )


if __name__ == "__main__":
    main()
