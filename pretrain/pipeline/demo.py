"""The whole pipeline, small: train QDecay and RoPE on short text, and test both on long text."""

import itertools
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from transformers.utils.logging import disable_progress_bar

from data_prep import builtin
from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.checkpoint.paths import checkpoint_paths
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.errors import StoppedError, UserError
from pretrain.evaluation.evaluate import evaluate
from pretrain.hf.exporting.export import export
from pretrain.report.report import write_report
from pretrain.runs.folder import SETTINGS
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import Row
from pretrain.signals import catching_stops, stop_requested
from pretrain.tracking.address import choose_address, default_address
from pretrain.training.train import train

_FAR, _FARTHEST = 16_384, 65_536  # attention without a decay is too slow for the second
# These keys bring their own text or model, and neither suits the recall examples.
_OWN_INPUT = ("data.path", "data.inputs", "data.text_key", "data.min_length", "init_from")
_NOT_FOR_BASELINE = (
    *("run_dir", "parallel.", "train.only_gates", "train.gate_lr_multiplier", "model.encoding"),
    *("model.layer_encodings", "model.qdecay.", "model.gape.", "model.decay.", "model.slope_order"),
    "evaluation.gate_floor",
)


class Recipe(NamedTuple):
    preset: str
    keys: list[str]

    def config(self, *more: str) -> Config:
        return load_config(self.preset, [*self.keys, *more])


class DemoRun(NamedTuple):
    config: Config
    model: Path
    results: list[Row]


class DemoResult(NamedTuple):
    runs: list[DemoRun]  # the baseline is last
    data: Path
    report: Path


def run_demo(out: Path, overrides: Sequence[str] = ()) -> DemoResult:
    """Run again in the same folder, it goes on from what is done."""
    disable_progress_bar()
    recipes = demo_recipes(out, overrides)
    data, configs = out / "data", [x.config() for x in recipes]
    first, numbers = configs[0], itertools.count(1)

    def announce(text: str) -> None:
        print(f"\n[{next(numbers)}/{len(configs) + 3}] {text}", file=sys.stderr, flush=True)

    announce("Preparing the text")
    _prepare(first, data)
    names = " and ".join(map(name_of, configs))
    announce(f"Training {names} on sequences of {first.train.seq_len:,} tokens")
    if len(recipes) > 1 and not _has(overrides, "parallel.", "train.stop_after"):
        _train_side_by_side(*recipes)
    else:
        for config in configs:
            train(config)

    runs = []
    is_stated = _has(overrides, "evaluation.tasks", "evaluation.lengths", "evaluation.rope_")
    goes_far = "facts" in first.data.sources and not is_stated
    for config, prefix in zip(configs, ("", "baseline-"), strict=False):
        announce(f"Exporting {name_of(config)} to Hugging Face's format, and testing it")
        step = read_metrics(config.run_dir)[-1]["step"]
        if not (model := out / f"{prefix}model-{step}").exists():
            export(config.run_dir, model)
        tests = [config.evaluation, *(_more_tests(config) if goes_far else [])]
        runs.append(DemoRun(config, model, _results(config, step, tests)))

    announce("Writing the report")
    write_report([x.run_dir for x in configs], report := out / "report.html")
    return DemoResult(runs, data, report)


def name_of(config: Config) -> str:
    return ",".join(config.model.pattern)


def demo_recipes(out: Path, overrides: Sequence[str]) -> list[Recipe]:
    """A run, and RoPE to compare it with. On text alone there is no recall to compare."""
    run = f"run_dir={out / 'run'}"
    folder = [x for x in (run, *overrides) if x.startswith("run_dir=")][-1].partition("=")[2]
    stored = Path(folder, SETTINGS).expanduser()
    began_on_text = stored.exists() and yaml.safe_load(stored.read_bytes())["data"]["path"]
    on_text = Recipe("demo", [run, f"data.path={out / 'data'}", *overrides])
    if began_on_text or _has(overrides, *_OWN_INPUT):
        return [on_text]
    folders = {"text": "data", "facts": "facts", "short": "short"}
    paths = [f"data.sources.{name}.path={out / x}" for name, x in folders.items()]
    ours = Recipe("demo-recall", [run, *paths, *overrides])
    try:
        config = ours.config()
    except UserError as error:  # a key may suit only the other preset's sizes or schedule
        on_text.config()
        print(f"{error}\nSo the demo trains one run of `demo`, on text alone.", file=sys.stderr)
        return [on_text]
    if name_of(config) == "rope":
        return [ours]
    if not (config.model.encoding_file or "rope" in config.model.sections):
        ours = ours._replace(keys=[x for x in ours.keys if not x.startswith("evaluation.rope_")])
    shared = [x for x in overrides if not x.startswith(_NOT_FOR_BASELINE)]
    own = [f"run_dir={out / 'baseline'}", "model.encoding=rope", "parallel.context=1"]
    store = default_address(config.run_dir)
    if choose_address(config.run_dir, config.tracking.uri) == store:
        own.append(f"tracking.uri={store.uri}")  # so that one `mlflow ui` shows both
    return [ours, Recipe("demo-recall", [*paths, *shared, *own])]


def _has(overrides: Sequence[str], *keys: str) -> bool:
    return any(x.startswith(keys) for x in overrides)


def _prepare(config: Config, text: Path) -> None:
    keys = {"tokenizer", "skip_bad", "deduplicate", "validation_share"}
    options = config.data.model_dump(include=keys)
    for source in config.data.named_sources().values():
        if source.inputs and not source.is_prepared:
            prepare(source.inputs, source.path, text_key=source.text_key, **options)
    if not text.exists():
        prepare([builtin.PYTHON], text, validation_share=0.05)


def _train_side_by_side(ours: Recipe, baseline: Recipe) -> None:
    """A ring of two only slows so short a sequence, so the first run soon leaves it."""
    config, other = ours.config("parallel.context=1"), baseline.config()
    if not checkpoint_paths(config.run_dir):
        steps = math.ceil(config.train.steps / 8)
        print(f"The first {steps:,} steps split each sequence over two ranks.", file=sys.stderr)
        train(ours.config(f"train.stop_after={steps}"))
    print(
        "\nIt goes on from its checkpoint on one rank, and rope trains beside it.", file=sys.stderr
    )
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // 2)))
    line = [sys.executable, "-P", "-m", "pretrain", "train", baseline.preset, *baseline.keys]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            train(config)
            print("Waiting for rope to finish.", file=sys.stderr)
            with catching_stops():
                while process.poll() is None:
                    if stop_requested():
                        raise StoppedError
                    time.sleep(0.1)
        finally:
            process.terminate()  # if it still runs, it saves and stops
    if process.returncode:
        train(other)  # here, where its error shows


def _more_tests(config: Config) -> Iterator[EvaluationConfig]:
    """Recall far past the training length, on few samples, since each takes seconds."""

    def test(task: str, length: int, samples: int) -> EvaluationConfig:
        samples = min(samples, config.evaluation.samples or samples)
        changes = {"tasks": [task], "lengths": [length], "samples": samples}
        return config.evaluation.model_copy(update=changes)

    yield (far := test("facts", _FAR, 11))
    if any(x.decays for x in config.model.parts):
        yield test("facts", _FARTHEST, 6)
        yield from (test("facts:inside", length, 1) for length in (_FAR, _FARTHEST))
    elif name_of(config) == "rope" and config.model.rope.scaling == "none":
        for plain in (config.evaluation, far):  # YaRN is how RoPE is usually taken further
            if (factor := max(plain.lengths) / config.train.seq_len) > 1:
                yield plain.model_copy(update={"rope_scaling": "yarn", "rope_factor": factor})


def _results(config: Config, step: int, tests: Sequence[EvaluationConfig]) -> list[Row]:
    by_folder = {}
    for test in tests:
        scaling = f"-{test.rope_scaling}-{test.rope_factor:g}" if test.rope_scaling else ""
        folder = config.run_dir / f"evaluation-{step}{scaling}"
        by_folder[folder] = evaluate(
            str(config.run_dir), folder, test, skip_impossible=True,
            trust_remote_code=True,  # any code is that of the user's own encoding
        )  # fmt: skip
    return [row for rows in by_folder.values() for row in rows]


def text_losses(config: Config) -> tuple[float, float] | None:
    """The last validation loss on the text, and the best of a model that ignores the context."""
    name, sources = "data" if config.data.path else "text", config.data.named_sources()
    key = "validation_loss" if config.data.path else "validation_loss/text"
    if (loss := read_metrics(config.run_dir)[-1].get(key)) is None:
        return None
    dataset = Dataset(sources[name].path)
    tokens = dataset.read("validation", 0, min(dataset.tokens("validation"), 1 << 24))[0]
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return loss, float(-(shares * np.log(shares)).sum())
