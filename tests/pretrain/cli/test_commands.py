"""The commands, in real processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.runs.metrics import read_metrics
from tests.pretrain.small_runs import SMALL, command


def train_line(data, run_dir, *overrides):
    return ["train", "tiny", *SMALL, f"data.path={data}", f"run_dir={run_dir}", *overrides]


@pytest.fixture(scope="module", autouse=True)
def on_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """Stopped, left with a cut-off line as a kill would leave it, and resumed under torchrun."""
    folder = tmp_path_factory.mktemp("cli") / "my run"
    line = train_line(data, folder, "train.steps=6", "checkpoint.every=1", "profile.start=2")
    first = command(*line, "train.stop_after=3")
    assert first.returncode == 0, first.stderr
    assert "tokens/s" in first.stderr
    assert "Warning" not in first.stderr + first.stdout
    shutil.rmtree(folder / "checkpoints" / "step-00000003")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    torchrun.append(f"--master-port={20_000 + os.getpid() % 10_000}")
    subprocess.run([*torchrun, "-m", "pretrain", *line, "parallel.context=2"], check=True)
    return folder


def test_the_run_folder(run):
    rows = read_metrics(run)
    assert [(row["step"], row["tokens"]) for row in rows] == [(x, x * 4 * 160) for x in range(1, 7)]
    assert rows[-1]["validation_loss"] < rows[0]["loss"]
    assert rows[0]["pairs/layer_1"] > 0
    assert sorted(x.name for x in (run / "checkpoints").iterdir()) == [
        "step-00000005",
        "step-00000006",
    ]
    assert json.loads((run / "profile" / "rank-00000.json").read_text())["traceEvents"]


def test_mlflow_has_one_run_with_each_step_once(run, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run}/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("decay-pretrain").experiment_id])
    assert (found.info.status, found.data.params["model.encoding"]) == ("FINISHED", "alibi+qdecay")
    history = sorted(client.get_metric_history(found.info.run_id, "loss"), key=lambda x: x.step)
    assert [x.value for x in history] == pytest.approx([row["loss"] for row in read_metrics(run)])


def test_generate(run, capsys):
    assert main(["generate", str(run), "--prompt", "ring", "--max-new-tokens", "5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 1 <= len(result["token_ids"]) <= 5
    assert result["text"] == bytes(x for x in result["token_ids"] if x < 256).decode(
        errors="replace"
    )


def test_a_changed_run_is_refused(data, run, capsys):
    assert main(train_line(data, run, "model.layers=3", "seed=1")) == 2
    assert "seed was 0 and is 1; model.layers was 2 and is 3" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_exported(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    os.truncate(copy / "checkpoints" / "step-00000006" / "weights-00001.safetensors", 100)
    assert main(["export", str(copy), "--out", str(tmp_path / "out")]) == 0
    output = capsys.readouterr()
    assert "step-00000006 is damaged" in output.err
    assert "step 5" in output.out


@contextlib.contextmanager
def endless_run(data, folder):
    line = train_line(data, folder, "parallel.data=2", "train.steps=100000", "tracking.uri=off")
    with subprocess.Popen(
        [sys.executable, "-m", "pretrain", *line], stderr=subprocess.PIPE, text=True
    ) as launcher:
        try:
            while not (folder / "metrics.jsonl").exists() or not read_metrics(folder):
                assert launcher.poll() is None
                time.sleep(0.1)
            yield launcher
        finally:
            launcher.kill()


def test_a_second_job_is_refused_and_ctrl_c_saves(data, tmp_path, capsys):
    with endless_run(data, tmp_path) as launcher:
        assert main(train_line(data, tmp_path)) == 2
        ranks = psutil.Process(launcher.pid).children()
        (holder,) = (rank.pid for rank in ranks if rank.environ()["RANK"] == "0")
        assert f"is in use by pid {holder} on" in capsys.readouterr().err
        launcher.send_signal(signal.SIGINT)
        errors = launcher.communicate()[1]
    assert launcher.returncode == 75
    step = read_metrics(tmp_path)[-1]["step"]
    assert latest_checkpoint(tmp_path).step == step
    assert errors.count(f"Stopped at step {step:,}") == 1


@pytest.fixture
def mlflow_is_never_imported(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("path")
    (folder / "mlflow.py").write_text(f"open({str(folder / 'imported')!r}, 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    yield
    assert not (folder / "imported").exists()


@pytest.mark.parametrize("victim", ["rank", "launcher"])
@pytest.mark.usefixtures("mlflow_is_never_imported")
def test_one_death_ends_every_rank(data, tmp_path, victim):
    with endless_run(data, tmp_path) as launcher:
        ranks = psutil.Process(launcher.pid).children()
        os.kill(ranks[1].pid if victim == "rank" else launcher.pid, signal.SIGKILL)
        errors = launcher.communicate()[1]  # ends only when every rank has closed it
    assert len(ranks) == 2
    if victim == "rank":
        assert launcher.returncode == 1
        assert errors.count("died with status -9") == 1
        assert "Traceback" not in errors
