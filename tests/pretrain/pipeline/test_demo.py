"""Which runs the demo makes. test_wheel.py runs it."""

import pytest

from pretrain.config.run import experiment_settings
from pretrain.errors import UserError
from pretrain.pipeline.demo import demo_configs

pytestmark = pytest.mark.quick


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


@pytest.mark.parametrize("key", ["data.path=mine", "data.min_length=100", "init_from=runs/a"])
def test_other_data_or_models_are_for_a_sweep(tmp_path, key):
    with pytest.raises(UserError, match="pretrain sweep tiny"):
        demo_configs(tmp_path, [key])


def test_an_evaluation_key_goes_only_to_the_run_that_can_take_it(tmp_path):
    keys = ["evaluation.gate_floor=1", "evaluation.rope_scaling=yarn", "evaluation.rope_factor=4"]
    found = [x.evaluation for x in demo_configs(tmp_path, keys)]
    assert [(x.gate_floor, x.rope_scaling) for x in found] == [(1, None), (None, "yarn")]
