"""Small real runs for the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from tests.ranks import on_ranks

USER_ENCODING = f"{Path(__file__).with_name('wobble.py')}:Wobble"
USER_MIXING = f"{Path(__file__).with_name('echo.py')}:Echo"
PENALTY = ("train.reach_penalty=0.3", "train.reach_penalty_start=0")
# One of each kind. The other built-in names are more pairs of the same parts.
ENCODINGS = (
    *("nope", "rope", "p-rope", "alibi", "fox", "alibi+qdecay", "fox+qdecay"),
    *("rope+gape", "p-rope+gape", "nope+gape", "rope+qdecay", "rope+fox"),
)
# Its first layer has no gates, so one pipeline stage has none.
HYBRID = (
    *("model.layer_encodings=[rope,p-rope+fox+qdecay]", "model.layer_windows=[24,0]"),
    *("model.sinks=true", "model.output_gate=true"),
)
SMALL = (
    *("model.width=48", "model.mlp_width=96", "train.seq_len=160", "train.global_batch=4"),
    *("train.steps=3", "train.lr=1e-2", "validation.sequences=3"),
)


def small_config(data, run_dir, *overrides, sized=True):
    """`data` is None if the overrides name sources. A new MLflow store takes seconds."""
    keys = [x for x in SMALL if sized or not x.startswith("model.")]
    keys += [f"data.path={data or 'null'}", f"run_dir={run_dir}", "tracking.uri=off"]
    return load_config("tiny", [*keys, *overrides])


def command(*arguments, **options):
    line = [sys.executable, "-m", "pretrain", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


def in_layout(function, configs, *arguments):
    """Call `function(config, *arguments)` on real ranks for each config. They share one layout."""
    by_rank = on_ranks(configs[0].parallel.ranks, _each, function, configs, arguments)
    return by_rank[0]


def _each(function, configs, arguments):
    disturb_first_weights()
    return [function(config, *arguments) for config in configs]


def disturb_first_weights():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import pretrain.training.trainer as trainer

    initialise = trainer.initialise
    trainer.initialise = lambda model: (initialise(model), _disturb(model))


@torch.no_grad()
def _disturb(model):
    """Move gates, norms and biases far from their first values, alike in every layout."""
    from pretrain.model.weights import shards

    def noise(part):
        generator = torch.Generator().manual_seed(model.architecture.seed_for(part.name))
        values = 0.3 * torch.randn(part.shape, generator=generator)
        shift = 20 * part.name.endswith("strength") + part.name.endswith("landmark.bias")
        return part.of(values + shift)

    for parameter, parts in shards(model):
        if parts[0].dim is None or parameter.ndim == 1:
            parameter += torch.cat([noise(part) for part in parts])


def new_trainer(config):
    from pretrain.parallel.groups import form_groups
    from pretrain.training.preflight import preflight
    from pretrain.training.trainer import Trainer

    form_groups(config.parallel, torch.device("cpu"))
    return Trainer(preflight(config), torch.device("cpu"))


def run_to_end(config):
    from pretrain.training.rank import run_rank

    return run_rank(config)


def metrics_of(config):
    run_to_end(config)
    return read_metrics(config.run_dir)


def assert_same_curve(found, expected, limit=1e-4):
    assert [row["step"] for row in found] == [row["step"] for row in expected]
    for row, reference in zip(found, expected, strict=True):
        exact = ("loss", "z_loss", "grad_norm", "lr", "context", "validation_loss", "gates/")
        exact += ("padding", "reach_penalty", "encoding_loss")
        for name in ["tokens", *(name for name in reference if name.startswith(exact))]:
            # These count tokens past a threshold, and rounding may carry one of the 640 across.
            allowed = limit and (2e-3 if name.endswith(("/off", "/landmarks")) else limit)
            value = reference[name]  # None in a step that was passed over
            near = None if value is None else pytest.approx(value, abs=allowed, rel=0)
            assert row[name] == near, (name, row)


def assert_same_state(first_run, second_run):
    first, second = latest_checkpoint(first_run), latest_checkpoint(second_run)
    assert (first.step, first.optimizer_steps) == (second.step, second.optimizer_steps)
    for state in ("weight", "exp_avg", "exp_avg_sq"):
        assert sorted(first.names(state)) == sorted(second.names(state)) != []
        for name in first.names(state):
            assert torch.equal(first.read(name, state), second.read(name, state)), (name, state)
