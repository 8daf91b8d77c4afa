"""The whole pipeline, small: train QDecay and RoPE on short text, and test both on long text."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from data_prep.dataset import Dataset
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

_FAR, _FAR_SAMPLES = 65_536, 2  # without a decay, each takes many seconds
# These keys bring their own text or model, and neither suits the recall examples.
_OWN_INPUT = (
    *("data.path", "data.inputs", "data.text_key", "data.min_length", "data.max_length"),
    "init_from",
)
_NOT_FOR_BASELINE = (
    *("run_dir", "parallel.", "train.only_gates", "train.gate_lr_multiplier", "model.encoding"),
    *("model.layer_encodings", "model.qdecay.", "model.gape.", "model.decay.", "model.slope_order"),
    *("train.reach_penalty", "evaluation.gate_floor"),
)
_WITHOUT_QDECAY = ("train.reach_penalty=0", "model.qdecay.cutoff=null")


class DemoRun(NamedTuple):
    config: Config
    model: Path
    results: list[Row]


def run_demo(out: Path, overrides: Sequence[str] = ()) -> list[DemoRun]:
    """Train, test and report in `out`, going on from what is done there. The baseline is last."""
    configs = demo_configs(out, overrides)
    is_stated = _has(overrides, "evaluation.tasks", "evaluation.lengths", "evaluation.rope_")
    cells = [[config, *([] if is_stated else _more_tests(config))] for config in configs]
    room = torch.cuda.device_count() or len(os.sched_getaffinity(0))
    at_once = min(len(configs), max(1, room // max(x.parallel.ranks for x in configs)))
    if failed := run_here([cell for run in cells for cell in run], at_once):
        raise RankError(f"{failed[0]} failed, as said above")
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
    folders = {"text": "data", "lookup": "lookup", "short": "short-lookup"}
    paths = [f"data.sources.{name}.path={out / x}" for name, x in folders.items()]
    keys = [f"run_dir={out / 'run'}", *paths, *overrides]
    if "qdecay" not in (ours := load_config("demo", keys)).model.sections:
        ours = load_config("demo", [*_WITHOUT_QDECAY, *keys])
    if name_of(ours) == "rope":
        return [ours]
    if not (ours.model.encoding_file or "rope" in ours.model.sections):
        ours = _evaluated(ours, rope_scaling=None, rope_factor=None)
    shared = [x for x in overrides if not x.startswith(_NOT_FOR_BASELINE)]
    own = [f"run_dir={out / 'baseline'}", "model.encoding=rope", *_WITHOUT_QDECAY]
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


def _more_tests(config: Config) -> Iterator[Config]:
    """Cells that test lookups far past the training length, and RoPE with YaRN."""
    samples = min(_FAR_SAMPLES, config.evaluation.samples or _FAR_SAMPLES)
    yield (far := _evaluated(config, tasks=["lookup"], lengths=[_FAR], samples=samples))
    if any(x.decays for x in config.model.parts):  # `inside` counts the pairs of every layer
        lengths = sorted({max(config.evaluation.lengths), _FAR})
        yield _evaluated(config, tasks=["lookup:inside"], lengths=lengths, samples=1)
    elif name_of(config) == "rope" and config.model.rope.scaling == "none":
        for plain in (config, far):  # YaRN is how RoPE is usually taken further
            if (factor := max(plain.evaluation.lengths) / config.train.seq_len) > 1:
                yield _evaluated(plain, rope_scaling="yarn", rope_factor=factor)


def _finished(cells: list[Config]) -> DemoRun:
    run = cells[0].run_dir
    step = last_rows(run, 1)[0]["step"]
    results = [row for x in cells for row in read_rows(Evaluation.of_run(x, step).out / RESULTS)]
    return DemoRun(cells[0], ExportStep(run_dir=run, step=step).out, results)


def _evaluated(config: Config, **values: object) -> Config:
    return config.model_copy(update={"evaluation": config.evaluation.model_copy(update=values)})


def _has(overrides: Sequence[str], *keys: str) -> bool:
    return any(x.startswith(keys) for x in overrides)
