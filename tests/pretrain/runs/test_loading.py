"""A run that began before its preset chose a key goes on as it began."""

import json

import pytest

from pretrain.errors import UserError
from pretrain.pipeline.sweep import expand
from pretrain.runs.folder import IDENTITY, open_run_folder
from pretrain.runs.loading import load_config
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import in_layout, metrics_of, small_config


def began_in_the_release(run, *keys):
    """It had no `model.slope_order`, and left `parallel.zero` to its default."""
    old = ["model.slope_order=standard", "parallel.zero=null", f"run_dir={run}"]
    open_run_folder(load_config("125m", [*keys, *old]), 0)
    record = json.loads((run / IDENTITY).read_text())
    del record["starts"][0]["changes"]["model.slope_order"]
    (run / IDENTITY).write_text(json.dumps(record))


def choices(config):
    return config.model.slope_order, config.parallel.zero_stage


def test_stored_defaults_beat_the_preset_and_not_the_user(tmp_path):
    old, new = (f"run_dir={tmp_path / name}" for name in ("old", "new"))
    began_in_the_release(tmp_path / "old")
    open_run_folder(load_config("125m", [new]), 0)
    assert choices(load_config("125m", [old])) == ("standard", 2)
    assert choices(load_config("125m", [new])) == ("balanced", 1)
    assert choices(load_config("125m", [old, "parallel.zero=1"])) == ("standard", 1)


def test_a_sweeps_new_runs_follow_its_old_ones(tmp_path):
    began_in_the_release(tmp_path / "seed=0", "seed=0")
    _, configs = expand("125m", [f"run_dir={tmp_path}", "seed=0,1"], on_one_machine=False)
    assert list(map(choices, configs)) == [("standard", 2)] * 2


def test_slopes_keep_their_order_once_they_are_trained(data, tmp_path):
    runs = [
        small_config(data, tmp_path / name, f"model.encoding={name}", "train.steps=1")
        for name in ("alibi", "rope")
    ]
    in_layout(metrics_of, runs)

    def start(run, *keys):
        keys = ["model.slope_order=balanced", *keys]
        return preflight(small_config(data, tmp_path / run, *keys)).architecture.slope_order

    assert start("new", f"init_from={tmp_path}/rope", "model.encoding=rope+qdecay") == "balanced"
    for run, key in (("alibi", "model.encoding=alibi"), ("new", f"init_from={tmp_path}/alibi")):
        with pytest.raises(UserError, match="slope_order was standard and is balanced"):
            start(run, key)
