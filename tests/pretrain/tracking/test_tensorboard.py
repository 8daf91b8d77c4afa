"""Event files, read back with TensorBoard's own reader."""

import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from pretrain.cli.main import main
from pretrain.config import Config
from pretrain.runs.evaluations import EVALUATIONS
from pretrain.runs.folder import open_run_folder
from pretrain.runs.metrics import append_metrics, read_metrics
from pretrain.runs.rewinding import go_back
from pretrain.runs.rows import append_rows
from pretrain.tracking import mirror, mirroring
from pretrain.tracking.to_tensorboard import TensorBoard
from pretrain.tracking.upload import Upload, sync
from tests.pretrain.steering import Run
from tests.pretrain.tracking.mlflow_server import dead_port
from tests.ranks import on_ranks

SCORE = "eval/needle/greedy/64"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def curves(folder):
    """Every point of the one run in the folder, in the order written and with none purged."""
    reader = EventMultiplexer(size_guidance={"scalars": 0}, purge_orphaned_data=False)
    ((run, tags),) = (
        reader.AddRunsFromDirectory(str(folder / "tensorboard")).Reload().Runs().items()
    )
    return {tag: [(x.step, x.value) for x in reader.Scalars(run, tag)] for tag in tags["scalars"]}


def start(folder, step=0, **tracking):
    config = Config(run_dir=folder, tracking=tracking)
    go_back(config, step)
    open_run_folder(config, step)
    return config


def train(folder, first, last, **values):
    for step in range(first, last + 1):
        append_metrics(folder, {"step": step, "loss": step} | values)


def score(folder, *points):
    row = {"task": "needle", "length": 64, "decoder": "greedy", "unix_time": 1}
    append_rows(folder / EVALUATIONS, (row | {"step": x, "score": y} for x, y in points))


def resume_and_rewind(folder, data):
    keys = ("train.steps=4", "checkpoint.every=1", "checkpoint.keep=4", "tracking.tensorboard=true")
    run = Run(data, folder, *keys)
    run.train("train.stop_after=2")
    score(folder, (1, 10))
    run.train()
    score(folder, (4, 40))
    sync(TensorBoard(folder))
    before = curves(folder)
    run.train("train.lr=0.1", "train.stop_after=3", rewind=1)
    assert not {"tensorflow", "mlflow"} & set(sys.modules)
    return before


def test_a_real_resume_is_one_curve_and_a_rewind_sets_the_old_one_aside(data, tmp_path):
    run = tmp_path / "run"
    (before,) = on_ranks(1, resume_and_rewind, run, data)
    assert curves(run / "rewound-1") == before
    for folder, steps, scores in ((run, 3, [(1, 10)]), (run / "rewound-1", 4, [(1, 10), (4, 40)])):
        found, rows = curves(folder), read_metrics(folder)
        assert found.pop(SCORE) == scores and len(rows) == steps
        assert set(found) == {name for row in rows for name in row} - {"step", "unix_time"}
        for name, points in found.items():
            assert points == [(x["step"], pytest.approx(x[name])) for x in rows if name in x]
    assert curves(run)["loss"][2] != before["loss"][2]

    line = ["eval", str(run), "--task=perplexity", "--lengths=32", "--samples=1"]
    assert main([*line, f"--out={tmp_path}/scores"]) == 0
    assert [step for step, _ in curves(run)["eval/perplexity/greedy/32"]] == [3]


def test_repeated_steps_a_cut_write_and_a_second_writer_leave_each_step_once(tmp_path):
    start(tmp_path)
    train(tmp_path, 1, 4, speed=1)
    sync(TensorBoard(tmp_path))
    (events,) = tmp_path.glob("tensorboard/*/*.metrics")
    events.write_bytes(events.read_bytes() + events.read_bytes()[:-5])
    start(tmp_path, 2)
    with Upload.to(TensorBoard(tmp_path)) as slower:
        train(tmp_path, 3, 5, speed=2)
        sync(TensorBoard(tmp_path))
        train(tmp_path, 6, 6, speed=2)
        slower.catch_up()
    assert curves(tmp_path)["speed"] == list(enumerate([1, 1, 1, 1, 2, 2], 1))
    events.unlink()
    sync(TensorBoard(tmp_path))
    assert curves(tmp_path)["loss"] == [(n, n) for n in range(1, 7)]


def test_scores_are_in_order_of_step_and_a_copy_keeps_none_of_its_origins_files(tmp_path):
    start(run := tmp_path / "run")
    train(run, 1, 3)
    for points in ([(3, 30)], [(1, 10), (2, None)], [(3, 35)]):
        score(run, *points)
        sync(TensorBoard(run))
    start(copy := shutil.copytree(run, tmp_path / "copy"), 3)
    sync(TensorBoard(copy))
    assert curves(run)[SCORE] == curves(copy)[SCORE] == [(1, 10), (3, 35)]


def test_sync_fills_a_sweep_that_was_trained_without_it(tmp_path, capsys):
    for last in (1, 2):
        start(tmp_path / f"seed={last}")
        train(tmp_path / f"seed={last}", 1, last)
    for sent in (2, 0):
        assert main(["sync", str(tmp_path), "--to=tensorboard"]) == 0
        assert f"Sent {sent} values to {tmp_path}/seed=2/tensorboard." in capsys.readouterr().out
    assert [curves(x)["loss"] for x in sorted(tmp_path.iterdir())] == [[(1, 1)], [(1, 1), (2, 2)]]
    assert not list(tmp_path.glob("*/mlflow.db"))
    for folder in (tmp_path / "seed=1", tmp_path):
        assert main(["sync", str(folder), "--to=wandb"]) == 2
        assert capsys.readouterr().err.count("choose one of mlflow, tensorboard") == 1
    assert main(["sync", str(tmp_path), "--to=tensorboard", "--experiment=x"]) == 2
    assert "are MLflow's" in capsys.readouterr().err


def test_it_is_written_while_mlflow_is_down(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(mirror, "_EXIT_SECONDS", 300)
    runs = [tmp_path / "a", tmp_path / "b"]
    with dead_port() as port:
        uri = f"http://127.0.0.1:{port}"
        with mirroring(start(runs[0], uri=uri, tensorboard=True)):
            train(runs[0], 1, 2)
        printed = capfd.readouterr().err
        assert "MLflow is behind" in printed and "TensorBoard" not in printed
        start(runs[1], tensorboard=True)
        train(runs[1], 1, 2)
        assert main(["sync", str(tmp_path), "--uri", uri]) == 2
    assert [curves(x)["loss"] for x in runs] == [[(1, 1), (2, 2)]] * 2
    assert main(["sync", str(tmp_path), "--uri=off"]) == 0


def test_without_the_library_training_does_not_start(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    keys = [f"data.path={data}", f"run_dir={tmp_path}/run", "tracking.tensorboard=true"]
    assert main(["train", "tiny", *keys]) == 2
    assert "pip install 'decay-pretrain[tensorboard]'" in capsys.readouterr().err
    assert not (tmp_path / "run/run.json").exists()
