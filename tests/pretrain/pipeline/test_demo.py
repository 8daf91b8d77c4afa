"""Which runs the demo makes. test_wheel.py runs it."""

import pytest
import yaml

from pretrain.config.run import experiment_settings
from pretrain.errors import UserError
from pretrain.pipeline.demo import demo_recipes
from pretrain.runs.folder import SETTINGS
from pretrain.runs.loading import load_config


def demo_configs(out, overrides):
    return [recipe.config() for recipe in demo_recipes(out, overrides)]


def test_the_baseline_differs_only_in_its_encoding(tmp_path):
    overrides = ["model.qdecay.gate=sigmoid", "train.lr=1e-3", "seed=3", f"run_dir={tmp_path}/x"]
    ours, baseline = demo_configs(tmp_path, overrides)
    first, second = (experiment_settings(x.record()) for x in (ours, baseline))
    assert {key for key in first if first[key] != second[key]} == {
        "model.encoding",
        "model.qdecay.gate",
    }
    assert (baseline.model.encoding, baseline.train.lr, baseline.seed) == ("rope", 1e-3, 3)
    assert baseline.model.length_scale == "reach"
    assert (ours.run_dir, baseline.run_dir) == (tmp_path / "x", tmp_path / "baseline")


def test_rope_needs_no_baseline(tmp_path):
    assert len(demo_configs(tmp_path, ["model.encoding=rope"])) == 1


@pytest.mark.parametrize("key", ["data.path=mine", "data.min_length=100"])
def test_the_keys_of_a_single_source_make_one_run_on_it(tmp_path, key):
    places = [f"run_dir={tmp_path}/run", f"data.path={tmp_path}/data"]
    assert demo_configs(tmp_path, [key]) == [load_config("demo", [*places, key])]


def test_a_demo_that_began_on_text_alone_goes_on_so(tmp_path):
    began = load_config("demo", [f"run_dir={tmp_path}/run", f"data.path={tmp_path}/data"])
    began.run_dir.mkdir()
    (began.run_dir / SETTINGS).write_text(yaml.safe_dump(began.record()))
    assert demo_configs(tmp_path, []) == [began]


def test_an_evaluation_key_goes_only_to_the_run_that_can_take_it(tmp_path):
    keys = ["evaluation.gate_floor=1", "evaluation.rope_scaling=yarn", "evaluation.rope_factor=4"]
    found = [x.evaluation for x in demo_configs(tmp_path, keys)]
    assert [(x.gate_floor, x.rope_scaling) for x in found] == [(1, None), (None, "yarn")]


def test_a_key_that_suits_only_the_text_preset_gets_it(tmp_path, capsys):
    (config,) = demo_configs(tmp_path, ["train.warmup=0.8"])
    assert (config.train.warmup, config.data.path) == (0.8, tmp_path / "data")
    assert "on text alone" in capsys.readouterr().err
    with pytest.raises(UserError, match="warmupp"):
        demo_configs(tmp_path, ["train.warmupp=0.8"])
