"""The whole pipeline, small: train QDecay and RoPE on short text, and test both on long text."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from data_prep.dataset import Dataset
from pretrain.checkpoint.paths import checkpoint_paths
from pretrain.config import Config
from pretrain.errors import RankError, UserError
from pretrain.evaluation.request import Evaluation
from pretrain.evaluation.store import RESULTS
from pretrain.jobs import ExportStep
from pretrain.report.report import write_report
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import last_rows
from pretrain.runs.rows import Row, read_rows
from pretrain.tracking.address import choose_address, default_address

from .local import run_here
from .sweep import by_run

_FAR, _FARTHEST = 16_384, 65_536  # attention without a decay is too slow for the second
# These keys bring their own text or model, and neither suits the recall examples.
_OWN_INPUT = (
    *("data.path", "data.inputs", "data.text_key", "data.min_length", "data.max_length"),
    "init_from",
)
_NOT_FOR_BASELINE = (
    *("run_dir", "parallel.", "train.only_gates", "train.gate_lr_multiplier", "model.encoding"),
    *("model.layer_encodings", "model.qdecay.", "model.gape.", "model.decay.", "model.slope_order"),
    "evaluation.gate_floor",
)


class DemoRun(NamedTuple):
    config: Config
    model: Path
    results: list[Row]


def run_demo(out: Path, overrides: Sequence[str] = ()) -> list[DemoRun]:
    """Train, test and report in `out`, going on from what is done there. The baseline is last."""
    configs = demo_configs(out, overrides)
    first = configs[0]
    if len(configs) > 1 and not _has(overrides, "parallel.", "train.stop_after"):
        # A ring only slows so short a sequence, so the run soon leaves it. It needs two devices.
        if not checkpoint_paths(first.run_dir) and torch.cuda.device_count() != 1:
            steps = math.ceil(first.train.steps / 8)
            print(f"The first {steps:,} steps split each sequence over two ranks.", file=sys.stderr)
            _run([_changed(first, "train", stop_after=steps)], only_train=True)
        configs[0] = _changed(first, "parallel", context=1)
    is_stated = _has(overrides, "evaluation.tasks", "evaluation.lengths", "evaluation.rope_")
    cells = [[config, *([] if is_stated else _far_tests(config))] for config in configs]
    _run([cell for run in cells for cell in run])
    write_report([x.run_dir for x in configs], out / "report.html")
    return list(map(_finished, cells))


def name_of(config: Config) -> str:
    return ",".join(config.model.pattern)


def demo_configs(out: Path, overrides: Sequence[str]) -> list[Config]:
    """The run that `overrides` describe, and RoPE to compare it with."""
    if _has(overrides, *_OWN_INPUT):
        raise UserError(
            "the demo makes its own data and model; for yours, give the same keys to "
            "`pretrain sweep tiny`"
        )
    folders = {"text": "data", "facts": "facts", "short": "short"}
    paths = [f"data.sources.{name}.path={out / x}" for name, x in folders.items()]
    ours = load_config("demo", [f"run_dir={out / 'run'}", *paths, *overrides])
    if name_of(ours) == "rope":
        return [ours]
    if not (ours.model.encoding_file or "rope" in ours.model.sections):
        ours = _changed(ours, "evaluation", rope_scaling=None, rope_factor=None)
    shared = [x for x in overrides if not x.startswith(_NOT_FOR_BASELINE)]
    own = [f"run_dir={out / 'baseline'}", "model.encoding=rope", "parallel.context=1"]
    store = default_address(ours.run_dir)
    if choose_address(ours.run_dir, ours.tracking.uri) == store:
        own.append(f"tracking.uri={store.uri}")  # so that one `mlflow ui` shows both
    return [ours, load_config("demo", [*paths, *shared, *own])]


def text_losses(config: Config) -> tuple[float, float] | None:
    """The last validation loss on the text, and the best of a model that ignores the context."""
    if (loss := last_rows(config.run_dir, 1)[0].get("validation_loss/text")) is None:
        return None
    dataset = Dataset(config.data.sources["text"].path)
    tokens = dataset.read("validation", 0, min(dataset.tokens("validation"), 1 << 24))[0]
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return loss, float(-(shares * np.log(shares)).sum())


def _run(cells: list[Config], only_train: bool = False) -> None:
    room = torch.cuda.device_count() or len(os.sched_getaffinity(0))
    at_once = min(len(by_run(cells)), max(1, room // max(x.parallel.ranks for x in cells)))
    if failed := run_here(cells, at_once, only_train):
        raise RankError(f"{failed[0]} failed, as said above")


def _far_tests(config: Config) -> Iterator[Config]:
    """Cells that test recall far past the training length. Each sample takes seconds."""

    def test(task: str, samples: int, *lengths: int) -> Config:
        samples = min(samples, config.evaluation.samples or samples)
        return _changed(config, "evaluation", tasks=[task], lengths=list(lengths), samples=samples)

    yield (far := test("facts", 11, _FAR))
    if any(x.decays for x in config.model.parts):
        yield from (test("facts", 6, _FARTHEST), test("facts:inside", 1, _FAR, _FARTHEST))
    elif name_of(config) == "rope" and config.model.rope.scaling == "none":
        for plain in (config, far):  # YaRN is how RoPE is usually taken further
            if (factor := max(plain.evaluation.lengths) / config.train.seq_len) > 1:
                yield _changed(plain, "evaluation", rope_scaling="yarn", rope_factor=factor)


def _finished(cells: list[Config]) -> DemoRun:
    run = cells[0].run_dir
    step = last_rows(run, 1)[0]["step"]
    results = [row for x in cells for row in read_rows(Evaluation.of_run(x, step).out / RESULTS)]
    return DemoRun(cells[0], ExportStep(run_dir=run, step=step).out, results)


def _changed(config: Config, section: str, **values: object) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _has(overrides: Sequence[str], *keys: str) -> bool:
    return any(x.startswith(keys) for x in overrides)
