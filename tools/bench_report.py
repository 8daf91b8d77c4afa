"""Time `pretrain report` on a long run of a large model, beside only parsing its metrics.

    python tools/bench_report.py [--steps 100000] [--layers 32] [--heads 32] [--runs 1]

The metrics are random numbers under the names that `alibi+qdecay` logs. Each side is a process of
its own, measured by its CPU time and its peak memory. Exits 1 if one run misses a target.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from pretrain.runs.folder import open_run_folder
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import METRICS, append_metrics

MOST_SECONDS, MOST_GB = 20, 1
EVERY_STEP = (
    *("grad_norm", "lr", "tokens", "tokens_per_second", "mfu", "memory_gb", "context", "padding"),
    *("imbalance/tensor", "imbalance/context"),
)
PARSE = """
import json, sys
for path in sys.argv[1:]:
    for line in open(path, "rb"):
        json.loads(line)
"""


def write_run(folder: Path, steps: int, layers: int, heads: int, number: int) -> None:
    keys = [f"run_dir={folder}", "model.encoding=alibi+qdecay", f"train.steps={steps}"]
    keys += [f"model.layers={layers}", f"model.heads={heads}", f"model.width={128 * heads}"]
    config = load_config("tiny", [*keys, f"train.lr={number + 1}e-4"])
    open_run_folder(config, 0)
    random = np.random.default_rng(number)
    usual = [*EVERY_STEP, *(f"pairs/layer_{layer}" for layer in range(layers))]
    gates = [
        f"gates/layer_{layer}/head_{head}/{statistic}"
        for layer in range(layers)
        for statistic in ("mean", "off", "rate")
        for head in range(heads)
    ]
    for step in range(1, steps + 1):
        has_gates = step % config.tracking.gates_every == 0 or step in (1, steps)
        names = usual + gates * has_gates
        loss = 2 + 9 * step**-0.3 + random.normal(0, 0.03) + 3 * (random.random() < 5 / steps)
        row = {"step": step, "loss": loss}
        row |= dict(zip(names, random.random(len(names)).tolist(), strict=True))
        row |= {"validation_loss": 2 + 9 * step**-0.3} if step % 100 == 0 else {}
        append_metrics(folder, row)


def measure(*arguments: object) -> tuple[float, float]:
    """CPU seconds, and the peak in GB."""
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"steps": 100_000, "layers": 32, "heads": 32, "runs": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a folder for the runs; they are made only once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        sizes = options.steps, options.layers, options.heads
        runs = [folder / "-".join(map(str, (*sizes, n))) for n in range(options.runs)]
        for number, run in enumerate(runs):
            if not run.exists():
                write_run(run, *sizes, number)
        metrics = [run / METRICS for run in runs]
        parsing, _ = measure("-c", PARSE, *metrics)
        seconds, peak = measure("-m", "pretrain", "report", *runs, f"--out={folder}/report.html")
        read, written = (
            sum(path.stat().st_size for path in paths) / 1e6
            for paths in (metrics, [folder / "report.html", *folder.glob("report-files/*")])
        )
    print(f"{read:,.0f} MB of metrics; json.loads takes {parsing:.1f} s")
    print(
        f"report: {seconds:.1f} s ({seconds / parsing:.1f}×), {peak:.2f} GB, {written:.0f} MB out"
    )
    return int(options.runs == 1 and (seconds > MOST_SECONDS or peak > MOST_GB))


if __name__ == "__main__":
    sys.exit(main())
