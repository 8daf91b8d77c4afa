"""Which runs the demo makes, and how it ends. test_wheel.py runs it whole."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pretrain.config.run import experiment_settings
from pretrain.errors import UserError
from pretrain.pipeline.demo import demo_configs


@pytest.mark.quick
def test_the_baseline_differs_only_in_its_encoding(tmp_path):
    overrides = ["model.qdecay.gate=sigmoid", "train.lr=1e-3", "seed=3", f"run_dir={tmp_path}/x"]
    ours, baseline = demo_configs(tmp_path, overrides)
    first, second = (experiment_settings(x.record()) for x in (ours, baseline))
    assert {key for key in first if first[key] != second[key]} == {
        *("model.encoding", "model.qdecay.gate", "model.qdecay.cutoff", "train.reach_penalty")
    }
    assert (baseline.model.encoding, baseline.train.lr, baseline.seed) == ("rope", 1e-3, 3)
    assert baseline.model.length_scale == "reach"
    assert (ours.run_dir, baseline.run_dir) == (tmp_path / "x", tmp_path / "baseline")


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["nope", "alibi", "fox", "p-rope+gape", "fox+qdecay"])
def test_the_penalty_and_the_cutoff_go_with_qdecay(tmp_path, encoding):
    ours, _ = demo_configs(tmp_path, [f"model.encoding={encoding}"])
    assert bool(ours.train.reach_penalty) == encoding.endswith("qdecay")


@pytest.mark.quick
def test_rope_needs_no_baseline(tmp_path):
    assert len(demo_configs(tmp_path, ["model.encoding=rope"])) == 1


@pytest.mark.quick
@pytest.mark.parametrize("key", ["data.path=mine", "data.min_length=100", "init_from=runs/a"])
def test_other_data_or_models_are_for_a_sweep(tmp_path, key):
    with pytest.raises(UserError, match="pretrain sweep tiny"):
        demo_configs(tmp_path, [key])


@pytest.mark.quick
def test_an_evaluation_key_goes_only_to_the_run_that_can_take_it(tmp_path):
    keys = ["evaluation.gate_floor=1", "evaluation.rope_scaling=yarn", "evaluation.rope_factor=4"]
    found = [x.evaluation for x in demo_configs(tmp_path, keys)]
    assert [(x.gate_floor, x.rope_scaling) for x in found] == [(1, None), (None, "yarn")]


def test_a_killed_demo_leaves_nothing_running(tmp_path):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    command = [sys.executable, "-m", "pretrain", "demo", "--out", tmp_path, "train.steps=100000"]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(command) as demo:
        while not (metrics.exists() and metrics.stat().st_size):
            assert demo.poll() is None
            time.sleep(0.2)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 120
    try:
        assert children
        while any(map(is_running, children)):
            assert time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        for child in filter(is_running, children):
            child.kill()
