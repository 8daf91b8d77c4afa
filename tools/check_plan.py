"""Hold `pretrain plan`'s memory model to real CPU runs. Exits 1 if one is off by more than 20%.

    python tools/check_plan.py ["KEY=VALUE ..." ...]

A run takes three steps and saves after each. Its figure is the fullest rank's peak resident memory.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

from data_prep import builtin
from data_prep.prepare import prepare
from pretrain.planning.plan import make_plan
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.training.train import train

MANY_WEIGHTS = "model.layers=8 model.width=1024 model.heads=8 model.kv_heads=8 train.seq_len=64"
MANY_TOKENS = "model.layers=8 model.width=192 train.seq_len=512 train.global_batch=24"
RUNS = [
    f"{MANY_WEIGHTS} train.global_batch=2",
    f"{MANY_WEIGHTS} train.global_batch=2 parallel.data=2 parallel.zero=1 train.dtype=bfloat16",
    f"{MANY_WEIGHTS} train.global_batch=2 parallel.data=2 parallel.zero=3",
    f"{MANY_WEIGHTS} train.global_batch=2 parallel.pipeline=2",
    f"{MANY_TOKENS} train.micro_batch=24",
    f"{MANY_TOKENS} train.micro_batch=24 train.recompute=true",
    f"{MANY_TOKENS} train.micro_batch=24 train.recompute=keep_attention",
    f"{MANY_TOKENS} train.micro_batch=24 parallel.tensor=2 model.encoding=rope+gape",
    f"{MANY_TOKENS} train.micro_batch=24 parallel.context=2",
    f"{MANY_TOKENS} train.micro_batch=24 parallel.context=2 parallel.context_method=all_gather",
    f"{MANY_TOKENS} train.micro_batch=24 parallel.context=2 parallel.context_method=all_to_all",
]
SHARED = "train.steps=3 checkpoint.every=1 validation.sequences=0 tracking.uri=off"


def main() -> int:
    worst = 0.0
    print("| `tiny`, with | Planned GB | Measured GB | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        prepare([builtin.PYTHON], Path(folder, "data"))
        for keys in sys.argv[1:] or RUNS:
            with tempfile.TemporaryDirectory() as run:
                places = [f"data.path={folder}/data", f"run_dir={run}"]
                config = load_config("tiny", [*SHARED.split(), *places, *keys.split()])
                planned = make_plan(config).on_cpu.total / 1e9
                train(config)
                measured = read_metrics(config.run_dir)[-1]["memory_gb"]
            error = planned / measured - 1
            worst = max(worst, abs(error))
            print(f"| `{keys}` | {planned:.2f} | {measured:.2f} | {error:+.0%} |", flush=True)
    return int(worst > 0.2)


if __name__ == "__main__":
    sys.exit(main())
