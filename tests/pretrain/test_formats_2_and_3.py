"""Checkpoints and exports of format versions 2 and 3 still open. Never make these fixtures anew.

Each has a run stopped before its last step, that step's export and evaluation, and the unbroken
metrics. Their data set is that of version 1's fixture.

2: a hybrid with windows, sinks, an output gate and a length scale, on two tensor-parallel ranks.
3: fox+qdecay with kv_shift, a reach penalty that has begun and its cutoff, on a ring of two.
"""

import tarfile
from pathlib import Path

import pytest

from pretrain.cli.main import main
from pretrain.errors import UserError
from pretrain.runs.loading import load_config
from pretrain.runs.rows import read_rows
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import assert_same_curve, in_layout, metrics_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True, params=[2, 3])
def stored(request, tmp_path, monkeypatch):
    for version, folder in ((1, tmp_path / "old"), (request.param, tmp_path)):
        with tarfile.open(FIXTURES / f"format-{version}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    monkeypatch.chdir(tmp_path)


def test_the_run_resumes_in_another_layout():
    keys = ["run_dir=run", "data.path=old/data", "train.stop_after=", "parallel.tensor=1"]
    keys += ["parallel.context=1"]
    (found,) = in_layout(metrics_of, [load_config("run/config.yaml", [*keys, "tracking.uri=off"])])
    assert_same_curve(found, list(read_rows(Path("unbroken.jsonl"))))


def test_a_run_that_names_no_packing_was_concatenated():
    keys = ["run_dir=run", "data.path=old/data", "tracking.uri=off", "data.packing=best_fit"]
    with pytest.raises(UserError, match=r"data\.packing was concatenate and is best_fit"):
        preflight(load_config("run/config.yaml", keys))


@pytest.mark.parametrize("model", ["run", "export"])
def test_the_model_scores_as_it_did(model):
    line = ["eval", model, "--task=facts:likelihood", "--lengths=64", "--samples=3", "--out=new"]
    assert main([*line, "--dtype=float32"]) == 0
    found, expected = (
        [row["log_probability"] for row in read_rows(Path(x, "samples.jsonl"))]
        for x in ("new", "evaluation")
    )
    assert found == pytest.approx(expected, abs=1e-4)
