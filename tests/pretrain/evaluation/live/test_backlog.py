"""`evaluation.every` on one machine. test_chain.py has it on Slurm."""

import os
import shutil
import signal
import time

import psutil
import pytest

from pretrain.checkpoint.paths import checkpoint_path
from pretrain.cli.main import main
from pretrain.evaluation.request import Evaluation
from pretrain.evaluation.store import Store
from pretrain.report.history import Key
from pretrain.report.runs import load_groups
from pretrain.runs.backlog import PendingEvaluation, due_steps
from pretrain.runs.rewinding import go_back
from pretrain.runs.rows import read_rows
from pretrain.slurm.status import run_status
from pretrain.training.train import train
from tests.pretrain.attempts import KEYS, assert_ends_unbroken, attempt, before_step, kept
from tests.pretrain.small_runs import small_config

EVERY = ("evaluation.tasks=perplexity", "evaluation.lengths=32", "evaluation.samples=2")
EVERY += ("evaluation.every=3", "checkpoint.keep=1")
BY_HAND = ("--task=perplexity", "--lengths=32", "--samples=2")


def die_once_saved(trainer):
    run = trainer.spec.config.run_dir
    while checkpoint_path(run, 2).exists() or not checkpoint_path(run, 4).exists():
        time.sleep(0.05)
    (follower,) = (x for x in psutil.Process().children() if "follower" in x.cmdline()[-1])
    run.with_name("follower").write_text(str(follower.pid))
    os.kill(os.getpid(), signal.SIGKILL)


def take_the_last_steps_folder(trainer):
    (taken := Evaluation.of_run(trainer.spec.config, 6).out).mkdir()
    (taken / "samples.jsonl").touch()


def test_a_step_is_kept_through_a_kill_and_a_failure_stops_nothing(data, unbroken, tmp_path):
    config = small_config(data, run := tmp_path / "run", *KEYS, *EVERY)
    assert attempt(config, before_step, 0, 5, die_once_saved)[0][0] == -signal.SIGKILL
    assert kept(run)[-2:] == ["step-00000003", "step-00000004"]
    assert run_status(run).stages[-1][:2] == ("eval_3", "waiting")
    copy = shutil.copytree(run, tmp_path / "copy")

    log = assert_ends_unbroken(config, unbroken, before_step, 0, 6, take_the_last_steps_folder)
    assert log.count("has results that are not ours") == log.count("backlog/6/log") == 1
    assert run_status(run).stages[-1][:2] == ("eval_6", "failed")
    assert (kept(run), list(run.glob("export-cache/*"))) == (["step-00000006"], [])
    first = int((tmp_path / "follower").read_text())
    assert not psutil.pid_exists(first) or psutil.Process(first).status() == "zombie"

    assert main(["eval", str(copy), "--step=3", *BY_HAND, f"--out={tmp_path}/by-hand"]) == 0
    (found,), (expected,) = (list(read_rows(x / "evaluations.jsonl")) for x in (run, copy))
    assert (found["step"], found["score"]) == (3, expected["score"])


def test_a_rewind_is_not_undone_by_an_evaluation_in_flight(data, unbroken, tmp_path, monkeypatch):
    run, join_parts = shutil.copytree(unbroken, tmp_path / "run"), Store.join_parts
    assert main(["eval", str(run), "--step=4", *BY_HAND, f"--out={tmp_path}/4"]) == 0
    assert main(["eval", str(run), "--step=6", *BY_HAND, f"--out={tmp_path}/6"]) == 0
    scores = {n: next(read_rows(tmp_path / str(n) / "results.jsonl"))["score"] for n in (4, 6)}
    found = load_groups([run])[0].by_step(Key("perplexity", 32))
    assert {step: row["score"] for step, row in found.items()} == scores

    config = small_config(data, run, *KEYS)
    monkeypatch.setattr(Store, "join_parts", lambda x: (go_back(config, 4), join_parts(x)))
    assert main(["eval", str(run), "--step=6", *BY_HAND, f"--out={tmp_path}/6"]) == 0
    assert [row["step"] for row in read_rows(run / "evaluations.jsonl")] == [4]


def test_a_step_with_no_score_has_failed_and_the_finished_run_tries_it_again(
    data, unbroken, tmp_path
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    train(small_config(data, run, *KEYS, *EVERY, "evaluation.lengths=1m"))
    assert "no task can be run" in PendingEvaluation(run, 6).failure
    train(small_config(data, run, *KEYS, *EVERY))
    assert not PendingEvaluation(run, 6).failure and not due_steps(run)
    assert list(read_rows(run / "evaluations.jsonl"))[-1]["score"] > 1


def test_turning_it_off_lets_go_of_what_is_due(data, unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    PendingEvaluation(run, 4).open()
    train(small_config(data, run, *KEYS))
    assert "this is not evaluated: step 4" in capsys.readouterr().err
    assert not due_steps(run)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("every=0", "evaluation.every"),
        ("tasks=[]", "give evaluation.tasks"),
        ("decoders=pdc", "there is no decoder 'pdc'"),
        ("corpus=/no/such/corpus", "/no/such/corpus does not exist"),
        ("chat=true", "no chat template"),
        ("gate_floor=1", "is for QDecay"),
        ("trained_length=512", "needs an evaluation.length_scale"),
        ("gpu=99", "there is no GPU 99"),
    ],
)
def test_bad_settings_are_refused_before_training(data, tmp_path, capsys, key, message):
    keys = [f"data.path={data}", f"run_dir={tmp_path}/run", "model.encoding=rope"]
    keys += ["model.length_scale=none"]
    assert main(["train", "tiny", *keys, "evaluation.every=2", f"evaluation.{key}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
