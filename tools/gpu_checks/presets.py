"""The presets as the check trains them: a few steps at a small batch, on Python's own sources."""

import os
import statistics
from pathlib import Path
from typing import Any

from train_workloads import one_long_document, padded_byte_tokenizer

from data_prep.builtin import PYTHON
from data_prep.prepare import prepare
from pretrain.config import Config
from pretrain.runs.loading import load_config

from .runner import Run

GPT2_VOCABULARY = 50_257
# A step has several micro-batches, as a real one does, or the optimizer's share would be too large.
_FULL = {
    # Llama must fit the same micro-batch with float32 weights and whole logits.
    "1.3b": ("train.steps=8", "train.global_batch=16", "train.micro_batch=2"),
    "125m": ("train.steps=20", "train.global_batch=32"),
}
_SMALL = (
    *("model.layers=1", "model.width=32", "model.heads=2", "model.mlp_width=64"),
    *("train.steps=4", "train.seq_len=64", "train.lr=1e-2", "attention.backend=triton"),
    *("train.global_batch=2", "train.micro_batch=1"),
    *("train.compile=layers", "train.dtype=bfloat16"),  # as on a GPU
)


def config_of(run: Run, preset: str, data: Path, *overrides: str) -> Config:
    keys = [f"data.path={data}", f"run_dir={run.scratch / f'run-{os.getpid()}'}"]
    keys += ["tracking.uri=off", *_FULL[preset], *(_SMALL if run.small else ())]
    return load_config(preset, [*keys, *overrides])


def briefly(run: Run) -> tuple[str, str]:
    """Overrides that compile all that a run does. Its layers share their graphs."""
    return f"model.layers={1 if run.small else 2}", "train.steps=2"


def data_of(run: Run, packed: bool) -> Path:
    """Many documents; or one, which is the only fair input for a peer that knows no boundaries."""
    folder = run.scratch / ("packed" if packed else "long")
    if not (folder / "data").exists():
        folder.mkdir(exist_ok=True)
        size = 512 if run.small else GPT2_VOCABULARY
        tokenizer = padded_byte_tokenizer(folder / "bytes.json", size)
        if packed:
            prepare([PYTHON], folder / "data", tokenizer=tokenizer, validation_share=0.05)
        else:
            one_long_document(folder, tokenizer, size=1 << 20)
    return folder / "data"


def rendezvous(config: Config) -> str:
    return f"file://{config.run_dir}.rendezvous"


def pace(config: Config, seconds: list[float]) -> dict[str, Any]:
    """The median step, leaving out the first quarter, which compiles."""
    train, median = config.train, statistics.median(seconds[max(1, len(seconds) // 4) :])
    return {
        "steps": len(seconds),
        "batch": train.global_batch,
        "micro_batches": config.micro_batches,
        "length": train.seq_len,
        "first_step_seconds": seconds[0],
        "step_seconds": median,
        "tokens_per_second": train.global_batch * train.seq_len / median,
    }
