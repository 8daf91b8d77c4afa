"""The whole pipeline, small: train QDecay and RoPE on short text, and test both on long text."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from transformers.utils.logging import disable_progress_bar

from data_prep import builtin
from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.evaluation.evaluate import evaluate
from pretrain.hf.export import export
from pretrain.report.report import write_report
from pretrain.runs.folder import SETTINGS
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import Row
from pretrain.tracking.address import choose_address, default_address
from pretrain.training.train import train

_FAR, _FARTHEST = 16_384, 65_536  # attention without a decay is too slow for the second
# These keys bring their own text or model, and neither suits the recall examples.
_OWN_INPUT = ("data.path", "data.inputs", "data.text_key", "data.min_length", "init_from")
_NOT_FOR_BASELINE = (
    *("run_dir", "parallel.", "train.only_gates", "train.gate_lr_multiplier", "model.encoding"),
    *("model.layer_encodings", "model.qdecay.", "model.gape.", "model.decay.", "model.slope_order"),
)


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
    data, configs = out / "data", demo_configs(out, overrides)
    numbers, first = itertools.count(1), configs[0]
    stated = any(x.startswith(("evaluation.tasks", "evaluation.lengths")) for x in overrides)
    goes_far = "facts" in first.data.sources and not stated

    def announce(text: str) -> None:
        print(f"\n[{next(numbers)}/{2 * len(configs) + 2}] {text}", file=sys.stderr, flush=True)

    announce("Preparing the text")
    options = first.data.model_dump(
        include={"tokenizer", "skip_bad", "deduplicate", "validation_share"}
    )
    for source in first.data.named_sources().values():
        if source.inputs and not source.is_prepared:
            prepare(source.inputs, source.path, text_key=source.text_key, **options)
    if not data.exists():
        prepare([builtin.PYTHON], data, validation_share=0.05)

    runs = []
    for config, prefix in zip(configs, ("", "baseline-"), strict=False):
        announce(f"Training {name_of(config)} on sequences of {config.train.seq_len:,} tokens")
        train(config)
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


def demo_configs(out: Path, overrides: Sequence[str]) -> list[Config]:
    """A run, and RoPE to compare it with. On text alone there is no recall to compare."""
    run = f"run_dir={out / 'run'}"
    folder = [x for x in (run, *overrides) if x.startswith("run_dir=")][-1].partition("=")[2]
    stored = Path(folder, SETTINGS).expanduser()
    began_on_text = stored.exists() and yaml.safe_load(stored.read_bytes())["data"]["path"]
    if began_on_text or any(x.startswith(_OWN_INPUT) for x in overrides):
        return [load_config("demo", [run, f"data.path={out / 'data'}", *overrides])]
    folders = {"text": "data", "facts": "facts", "short": "short"}
    paths = [f"data.sources.{name}.path={out / x}" for name, x in folders.items()]
    config = load_config("demo-recall", [run, *paths, *overrides])
    if name_of(config) == "rope":
        return [config]
    shared = [x for x in overrides if not x.startswith(_NOT_FOR_BASELINE)]
    own = [f"run_dir={out / 'baseline'}", "model.encoding=rope", "parallel.context=1"]
    store = default_address(config.run_dir)
    if choose_address(config.run_dir, config.tracking.uri) == store:
        own.append(f"tracking.uri={store.uri}")  # so that one `mlflow ui` shows both
    return [config, load_config("demo-recall", [*paths, *shared, *own])]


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
