"""What was stored in format version 1 still opens. Never make this fixture anew; add another.

It has a data set; a `fox+qdecay` run on two tensor-parallel ranks, stopped at step 3 of 6; that
step's export and evaluation; and the documents and the unbroken run's metrics, as they were then.
"""

import json
import os
import tarfile
from pathlib import Path

import pytest
import torch

from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.manifest import write_manifest
from pretrain.checkpoint.saving import prune
from pretrain.cli.main import main
from pretrain.config.run import CheckpointConfig
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.runs.pins import protected_steps
from pretrain.runs.rows import read_rows
from tests.pretrain.small_runs import assert_same_curve, in_layout, metrics_of
from tests.pretrain.steering import launch, train

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_the_data_set_is_whole(capsys):
    assert main(["inspect", "data", "--verify"]) == 0
    capsys.readouterr()
    assert main(["inspect", "data", "--documents"]) == 0
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert (len(found), found) == (40, list(read_rows(Path("documents.jsonl"))))


def test_its_corpus_prepared_again_is_the_same_data_set_to_a_run():
    again = prepare(["documents.jsonl"], "again", validation_share=0.2)
    (phase,) = latest_checkpoint(Path("run")).phases
    (source,) = phase.sources.values()
    assert again.manifest.checksums
    assert again.fingerprint == Dataset("data").fingerprint == source.fingerprint


def test_the_run_resumes_in_another_layout():
    keys = ["run_dir=run", "data.path=data", "train.stop_after=", "parallel.tensor=1"]
    (found,) = in_layout(metrics_of, [load_config("run/config.yaml", keys)])
    assert_same_curve(found, list(read_rows(Path("unbroken.jsonl"))))


def steer(folder):
    os.chdir(folder)
    keys = ["run_dir=run", "data.path=data", "train.stop_after=", "parallel.tensor=1"]
    first = load_config("run/config.yaml", [*keys, "tracking.uri=off"])
    longer = ["train.steps=600", "train.stop_after=4", "train.global_batch=1"]
    log = train(load_config("run/config.yaml", [*keys, *longer, "tracking.uri=off"]), change=True)
    train(first, rewind=3)
    return first.train, log


def test_the_run_is_inspected_extended_changed_and_rewound(tmp_path, capsys):
    line = ["inspect", "run", "--step=3", "--documents"]
    assert main(line) == 2
    assert "give its folder as --data" in capsys.readouterr().err
    assert main([*line, "--data=data"]) == 0
    documents = list(read_rows(Path("documents.jsonl")))
    for x in map(json.loads, capsys.readouterr().out.splitlines()):
        assert x["tokens"] == [*documents[x["document"]]["tokens"], 256][x["start"] : x["stop"]]

    first, log = launch(1, steer, tmp_path)
    assert "keeps its warm-up" in log
    assert "spike_window" not in log  # a key that is newer than the run has not changed
    tokens = read_metrics(Path("run/rewound-1"))[-1]["tokens"]
    assert tokens == (3 * first.global_batch + 1) * first.seq_len
    assert_same_curve(read_metrics(Path("run")), list(read_rows(Path("unbroken.jsonl"))))


@pytest.mark.parametrize("is_finished", [False, True])
def test_its_checkpoint_outlasts_newer_ones_only_if_it_ended_the_schedule(is_finished):
    old = latest_checkpoint(Path("run")).path
    manifest = json.loads((old / "manifest.json").read_text())
    del manifest["crc32"]
    if is_finished:
        manifest["settings"]["train"]["steps"] = manifest["step"]
    write_manifest(old, manifest)
    old.with_name("step-00000099").mkdir()
    prune(Path("run"), CheckpointConfig(keep=1), protected_steps(Path("run")))
    assert old.exists() == is_finished


@pytest.mark.parametrize("model", ["run", "export"])
def test_the_model_scores_as_it_did(model):
    line = ["eval", model, "--task=facts:likelihood", "--lengths=32", "--samples=3", "--out=new"]
    assert main([*line, "--dtype=float32"]) == 0
    found, expected = (
        torch.tensor([row["log_probability"] for row in read_rows(Path(x, "samples.jsonl"))])
        for x in ("new", "evaluation")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_model_takes_a_length_scale(capsys):
    def scores(*words):
        line = ["eval", *words, "--task=facts:likelihood", "--lengths=256", "--samples=2"]
        assert main([*line, "--dtype=float32", f"--out=new-{len(words)}"]) == 0
        return [x["log_probability"] for x in read_rows(Path(f"new-{len(words)}/samples.jsonl"))]

    length = f"--trained-length={load_config('run/config.yaml').train.seq_len}"
    scaled = scores("run", "--length-scale=reach")
    assert scores("export", "--length-scale=reach", length) == pytest.approx(scaled, abs=1e-5)
    assert scores("run") != pytest.approx(scaled, abs=1e-5)
    line = ["eval", "--task=facts:likelihood", "--lengths=32", "--length-scale=reach"]
    assert main([*line, "export", "--out=other"]) == main([*line, "run", "--out=evaluation"]) == 2
    errors = capsys.readouterr().err
    assert "give that as --trained-length" in errors
    assert "with another length_scale" in errors


def test_the_evaluation_is_redone_and_is_reported():
    before = Path("evaluation/samples.jsonl").read_text()
    line = ["eval", "run", "--task=facts:likelihood", "--lengths=32", "--samples=4"]
    assert main([*line, "--out=evaluation"]) == 0
    after = Path("evaluation/samples.jsonl").read_text()
    assert (Path("evaluation/version-1/samples.jsonl").read_text(), after.count("\n")) == (
        before,
        4,
    )
    assert main(["report", "run", "evaluation", "--out=report.html"]) == 0
    assert "facts:likelihood" in Path("report.html").read_text()
