import base64
import contextlib
import importlib.metadata
import itertools
import math
import os
import signal
import subprocess
import sys
import tracemalloc
import uuid
from urllib.parse import quote

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.checkpoint.phases import Phase, StoredSource
from pretrain.cli.main import main
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.runs import folder as run_folder
from pretrain.runs.folder import open_run_folder, read_record
from pretrain.runs.lock import locked
from pretrain.runs.metrics import append_metrics, read_metrics
from pretrain.runs.rewinding import go_back
from pretrain.tracking import mirror, mirroring, tracking_uri, upload
from pretrain.tracking.address import choose_address
from pretrain.tracking.choosing import destination_named
from pretrain.tracking.to_mlflow import _mlflow_name
from pretrain.tracking.upload import RestartedError, Upload
from tests.pretrain.tracking.mlflow_server import Relay, dead_port, eventually, mlflow_server

PASSWORD = "s3cr3t@Zq/7#k?w :é"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3000")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_UPLOADS", 0.05)
    monkeypatch.setattr(mirror, "_EXIT_SECONDS", 300)
    monkeypatch.setattr(mirror, "_FINISHED_EXIT_SECONDS", 300)
    code = {"version": importlib.metadata.version("decay-pretrain"), "commit": "c0ffee"}
    monkeypatch.setattr(run_folder, "code_version", lambda: code)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("server")) as port:
        yield port


@pytest.fixture
def relay(port):
    with Relay(port) as relay:
        yield relay


class Run:
    """A run folder with made-up rows, and what a store has of it."""

    def __init__(self, folder, uri):
        self.folder, self.uri, self.experiment = folder, uri, uuid.uuid4().hex

    def open(self, step=0, uri=None, group=None, fingerprints=None, **train):
        tracking = {"uri": uri, "experiment": self.experiment, "group": group}
        config = Config(run_dir=self.folder, tracking=tracking, train=train)
        sources = {
            k: StoredSource(x, 1, 0, "") for k, x in (fingerprints or {"web": "ab12"}).items()
        }
        phases = [Phase(0, 8, 4096, "concatenate", sources, {})]
        go_back(config, step, phases)
        open_run_folder(config, step, phases)
        return config

    def train(self, first, last, **values):
        for step in range(first, last + 1):
            append_metrics(self.folder, {"step": step, "loss": 1 / step} | values)

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def copies(self):
        experiment = self.client.get_experiment_by_name(self.experiment)
        return self.client.search_runs([experiment.experiment_id]) if experiment else []

    def copy(self):
        (copy,) = self.copies()
        return copy

    def history(self, key="loss"):
        points = self.client.get_metric_history(self.copy().info.run_id, key)
        return sorted((point.step, point.value) for point in points)

    def reached(self, step):
        return any(copy.data.metrics.get("loss") == 1 / step for copy in self.copies())


@pytest.fixture
def run(tmp_path, port):
    return Run(tmp_path / "my run", f"http://127.0.0.1:{port}")


def sync(folder, uri=None):
    return upload.sync(destination_named("mlflow", folder, uri))


def losses(last):
    return [(step, 1 / step) for step in range(1, last + 1)]


def uploaders(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if "uploader" in " ".join(child.cmdline())]


def test_steps_trained_again_at_another_rate_are_a_new_run_beside_the_old(run):
    run.open()
    run.train(1, 4, spike=1)
    sync(run.folder, run.uri)
    run.open(2, lr=0.5)
    run.train(3, 5, spike=0)
    sync(run.folder, run.uri)
    copies = {copy.info.run_name: copy for copy in run.copies()}
    for name, values in (("my run", [1, 1, 0, 0, 0]), ("my run/rewound-1", [1, 1, 1, 1])):
        points = run.client.get_metric_history(copies[name].info.run_id, "spike")
        assert sorted((x.step, x.value) for x in points) == list(enumerate(values, 1))
    assert copies["my run"].data.tags["resume.1"] == (
        "from step 2; rewound, with the later steps in rewound-1; train.lr: 0.0003 -> 0.5"
    )


def test_an_offline_run_is_uploaded_from_its_folder_alone_and_only_once(run, capsys):
    with mirroring(run.open(uri="off", group="sweep 1", lr=0.25)):
        assert not uploaders()
        run.train(1, 3, lost=math.nan, absent=None, tokens=2**40)
    moved = run.folder.rename(run.folder.with_name("elsewhere"))
    for sent in (6, 0):
        assert main(["sync", str(moved), "--uri", run.uri]) == 0
        assert capsys.readouterr().out.startswith(f"Sent {sent} values to {run.uri}. ")
    copy = run.copy()
    assert run.history() == losses(3)
    assert copy.data.metrics == {"loss": 1 / 3, "tokens": 2**40}
    assert (copy.info.status, copy.info.run_name) == ("FINISHED", "elsewhere")
    assert copy.data.params["train.lr"] == "0.25"
    assert copy.data.params["fingerprint.web"] == "ab12"
    assert copy.data.params["code.version"] == importlib.metadata.version("decay-pretrain")
    assert copy.data.tags["mlflow.source.git.commit"] == "c0ffee"
    assert copy.data.tags["group"] == "sweep 1"
    times = [x.timestamp for x in run.client.get_metric_history(copy.info.run_id, "loss")]
    assert sorted(times) == [round(1000 * row["unix_time"]) for row in read_metrics(moved)]


def test_a_crash_and_a_change_after_its_repeats_leave_one_run_with_each_step_once(run):
    run.open(lr=0.25)
    run.train(1, 8, speed=1)
    assert sync(run.folder, run.uri).status == "KILLED"
    run.open(4, lr=0.25)
    run.train(5, 6, speed=2, validation_loss=3)
    sync(run.folder, run.uri)
    run.train(7, 8, speed=2)
    run.open(8, lr=0.5, fingerprints={"web": "ab12", "code@2": "cd34"})
    run.train(9, 10, speed=2)
    sync(run.folder, run.uri)
    assert run.history() == losses(10)
    assert run.history("speed") == [(step, 1 if step <= 8 else 2) for step in range(1, 11)]
    assert run.history("validation_loss") == [(5, 3), (6, 3)]
    data = run.copy().data
    assert data.params["train.lr"] == "0.25" and "group" not in data.tags
    assert data.tags["resume.2"] == (
        "from step 8; train.lr: 0.25 -> 0.5; fingerprint.code@2: None -> cd34"
    )


def test_a_start_from_nothing_replaces_its_own_failed_attempt_and_no_other_run(run):
    for last in (3, 2):
        run.open()
        run.train(1, last, attempt=last)
        sync(run.folder, run.uri)
    assert run.history("attempt") == [(1, 2), (2, 2)]
    run.open(lr=1)
    sync(run.folder, run.uri)
    assert sorted(x.info.run_name for x in run.copies()) == ["my run", "my run/rewound-1"]


@pytest.mark.parametrize("fate", ["drop", "lose the answer"])
def test_an_upload_that_broke_inside_a_row_goes_on_even_after_a_rewind(run, relay, fate):
    gates = [f"gates/layer_{n // 32}/head_{n % 32}/off" for n in range(1100)]
    run.open()
    run.train(1, 1)
    run.train(2, 3, **dict.fromkeys(gates, 0.25))
    batches = itertools.count(1)
    relay.fault = lambda path, body: fate if b"gates/" in body and next(batches) == 2 else None
    with pytest.raises(UserError, match=f"^{relay.uri}: "):
        sync(run.folder, relay.uri)
    run.open(1)
    run.train(2, 3, **dict.fromkeys(gates, 0.5))
    arrived = 999 if fate == "drop" else 1998
    assert sync(run.folder, relay.uri).values == 2203 - arrived
    assert run.history() == losses(3)
    for key in [gates[n] for n in (0, 893, 894, 895, 996, 997, 998, 1099)]:
        assert [step for step, _ in run.history(key)] == [2, 3]


def test_a_live_run_can_be_synced_beside_its_own_mirror(run):
    run.open()
    with locked(run.folder), Upload.to(destination_named("mlflow", run.folder, run.uri)) as own:
        run.train(1, 2)
        with (run.folder / "metrics.jsonl").open("a", buffering=1) as file:
            print('{"step": 3, "lo', end="", file=file, flush=True)
            done = sync(run.folder, run.uri)
            assert (done.status, done.step, done.values, done.damaged_lines) == ("RUNNING", 2, 2, 0)
            print(f'ss": {1 / 3}}}', file=file)
        own.catch_up()
        assert run.history() == losses(3)
        run.open(1)
        run.train(2, 9)
        with pytest.raises(RestartedError):
            own.catch_up()


def test_two_uploaders_that_begin_at_once_make_one_run(run, relay):
    def overtake(path, body):
        if path.endswith("runs/create"):
            sync(run.folder, run.uri)

    run.open()
    run.train(1, 2)
    relay.fault = overtake
    sync(run.folder, relay.uri)
    assert run.history() == losses(2)


def test_a_run_deleted_in_mlflow_comes_back_whole_and_a_deleted_experiment_is_named(run):
    run.open()
    run.train(1, 2)
    run.client.delete_run(sync(run.folder, run.uri).run_id)
    sync(run.folder, run.uri)
    assert run.history() == losses(2)
    run.client.delete_experiment(run.copy().info.experiment_id)
    with pytest.raises(UserError, match="is deleted; restore it"):
        sync(run.folder, run.uri)


def test_a_plugins_uri_reaches_mlflow_as_written(run, port, monkeypatch, capsys):
    from mlflow import get_tracking_uri
    from mlflow.tracking._tracking_service import utils

    arn = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/ours"
    run.open()
    run.train(1, 2)
    stores = {
        name: x for name, x in utils._tracking_store_registry._registry.items() if name != "arn"
    }
    monkeypatch.setattr(utils._tracking_store_registry, "_registry", stores)
    with pytest.raises(UserError, match=f"^{arn}: .*unsupported URI"):
        sync(run.folder, arn)

    def plugin(store_uri, **_):
        assert store_uri == get_tracking_uri() == arn  # SageMaker's signs for the second
        return stores["http"](run.uri)

    stores["arn"] = plugin
    assert main(["sync", str(run.folder), "--uri", arn]) == 0
    assert f"values to {arn}. " in capsys.readouterr().out
    assert run.history() == losses(2)


def test_a_run_that_a_store_refuses_goes_into_another_experiment(run, relay, capsys):
    """The relay stands in for Databricks, which makes no experiment whose name is not a path."""
    relay.fault = lambda path, body: (
        "drop" if path.endswith("experiments/create") and b'"/' not in body else None
    )
    run.open()
    run.train(1, 2)
    line, run.experiment = (
        ["sync", str(run.folder), "--uri", relay.uri],
        f"/Shared/{run.experiment}",
    )
    assert main(line) == 2
    error = capsys.readouterr().err
    assert f"cannot upload to {relay.uri}: " in error and "--experiment" in error
    assert main([*line, "--experiment", run.experiment]) == 0
    assert run.history() == losses(2)
    run.open(2)  # with the name that works
    run.train(3, 4)
    assert main(line) == 0
    assert run.history() == losses(4)

    held, run.experiment = run.experiment, f"{run.experiment}-2"
    run.open(4)
    run.train(5, 5)
    assert main(line) == 0
    assert f"keeps the run in {held}. " in capsys.readouterr().err and not run.copies()
    run.experiment = held
    assert run.history() == losses(5)


def test_a_sweep_is_synced_run_by_run_past_a_damaged_one(run, capsys):
    runs = [Run(run.folder / f"seed={seed}", run.uri) for seed in range(3)]
    for last, each in enumerate(runs, 1):
        each.open()
        each.train(1, last)
    (run.folder / "queued/slurm/frozen-0").mkdir(parents=True)
    line = ["sync", str(run.folder), "--uri", run.uri, "--experiment", run.experiment]
    record = runs[0].folder / "run.json"
    sound = record.read_text()
    for content, code, first in (("{", 2, 1), (sound, 0, 0)):
        record.write_text(content)
        assert main(line) == code
        found = {x.info.run_name: x.data.metrics["loss"] for x in run.copies()}
        assert found == {f"seed={n}": 1 / (n + 1) for n in range(first, 3)}
    out, err = capsys.readouterr()
    assert "queued\nIt has not begun" in out and f"{record} is damaged" in err


def test_odd_names_and_damaged_lines_cost_no_other_value(run, capsys):
    names = ["loss/a@b", "loss/a+b", "loss/a_b", "loss/..", "loss//", "/", "x" * 300, "损失"]
    run.open(fingerprints=dict.fromkeys(names, "f" * 7000))
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('\0\0\n\n{"step": 0, "note": "text", "unix_time": null}\r\n')
    run.train(1, 1, **{name: number for number, name in enumerate(names, 2)})
    assert main(["sync", str(run.folder), "--uri", run.uri]) == 0
    assert "Left out 1 damaged" in capsys.readouterr().err
    assert sorted(run.copy().data.metrics.values()) == list(range(1, 10))


@given(st.text("a./@ é\n", max_size=6) | st.text(max_size=300))
def test_mlflow_takes_any_name_once_it_is_made_legal(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(_mlflow_name(name), 0, 0, 0)


def test_a_catch_up_takes_no_more_memory_for_more_rows(run):
    run.open()
    destination, peaks, sent = destination_named("mlflow", run.folder, run.uri), [], []
    with Upload.to(destination) as own:
        destination._client.log_batch = lambda _, metrics, **__: sent.append(len(metrics))
        for first, last in ((1, 3000), (3001, 33_000)):
            with (run.folder / "metrics.jsonl").open("a") as file:
                file.writelines(f'{{"step": {n}, "loss": 0.5}}\n' for n in range(first, last + 1))
            tracemalloc.start()
            own.catch_up()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert sum(sent) == 33_000
    assert peaks[1] < 1.5 * peaks[0]


def test_the_mirror_outlasts_an_outage_and_stop_signals_and_keeps_its_secrets(run, relay, capfd):
    uri = relay.uri.replace("//", f"//alice:{PASSWORD}@") + "?token=t0ken"
    with mirroring(run.open(uri=uri)) as state:
        (uploader,) = uploaders()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            uploader.send_signal(number)
        run.train(1, 2)
        eventually(lambda: run.reached(2))
        assert run.copy().info.status == "RUNNING"
        assert uploader.nice() == min(19, os.nice(0) + 10)
        public = " ".join(uploader.cmdline())
        relay.fault, before = lambda path, body: "drop", len(relay.requests)
        run.train(3, 4)
        eventually(lambda: len(relay.requests) > before + 2)
        relay.fault = lambda path, body: None
        run.train(5, 6)
        state.status = "KILLED"
    assert run.history() == losses(6)
    assert run.copy().info.status == "KILLED"
    printed = "".join(capfd.readouterr())
    assert printed.count("Cannot upload to MLflow") == printed.count("has caught up") == 1

    login = "Basic " + base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
    assert {authorization for _, authorization, _ in relay.requests} == {login}
    public += printed + "".join(f"{path} {body}" for path, _, body in relay.requests)
    public += "".join(path.read_text() for path in run.folder.iterdir())
    assert not any(secret in public for secret in ("alice", "s3cr3t", "Zq", "t0ken"))


@pytest.mark.parametrize("status", ["KILLED", "FINISHED"])
def test_a_server_that_hangs_holds_up_neither_steps_nor_exit(
    run, relay, monkeypatch, capfd, status
):
    """The request would hang for longer than a test may take."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.uri)
    monkeypatch.setattr(mirror, "_EXIT_SECONDS", 0.2)
    monkeypatch.setattr(mirror, "_FINISHED_EXIT_SECONDS", 3000)
    relay.fault = lambda path, body: "hang" if b'"loss"' in body else None
    with mirroring(run.open()) as state:
        run.train(1, 2)
        eventually(relay.hanging.is_set)
        run.train(3, 5)
        state.status = status
    assert not uploaders()
    assert f"pretrain sync '{run.folder}'" in capfd.readouterr().err
    relay.fault = lambda path, body: None
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert main(["sync", str(run.folder)]) == 0
    assert run.history() == losses(5)
    assert run.copy().info.status == status


def test_the_mirror_dies_with_a_job_that_never_imports_mlflow(tmp_path):
    job = """
import sys
from pretrain.config import Config
from pretrain.runs.folder import open_run_folder
from pretrain.tracking import mirroring

config = Config(run_dir=sys.argv[1])
open_run_folder(config, 0)
with mirroring(config):
    print(sorted({"mlflow", "torch"} & set(sys.modules)), flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", job, tmp_path], **pipes) as process:
        assert process.stdout.readline() == b"[]\n"
        (uploader,) = uploaders(process.pid)
        process.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: uploader.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.quick
def test_the_default_store_is_in_the_folder_and_is_not_written_from_two_nodes(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "a %20?@b=1,c"
    run = Run(folder, f"sqlite:///{quote(str(folder))}/mlflow.db")
    run.open()
    run.train(1, 2)
    sync(folder)
    assert (folder / "mlflow.db").exists() and list(tmp_path.iterdir()) == [folder]
    assert run.history() == losses(2)
    with locked(folder):
        monkeypatch.setattr("socket.gethostname", lambda: "login node")
        with pytest.raises(UserError, match="not safe to write from two nodes"):
            sync(folder)


@pytest.mark.parametrize("error, status", [(ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_how_a_run_ends_is_recorded_unless_another_job_has_the_folder(tmp_path, error, status):
    run = Run(tmp_path, None)
    with pytest.raises(error), mirroring(run.open(uri="off")):
        raise error
    assert read_record(tmp_path).status == status
    with pytest.raises(error), mirroring(run.open(1, uri="off")):
        run.open(1, uri="off")
        raise error
    assert read_record(tmp_path).status == "RUNNING"


def test_the_config_comes_before_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://a:b@second")
    assert tracking_uri(Config(tracking={"uri": "https://first"})) == "https://first"
    assert tracking_uri(Config()) == "https://second"


@pytest.mark.parametrize(
    "uri",
    [
        f"http://alice:{PASSWORD}@PLACE/mlflow?token=t0ken",
        f"http://alice:{quote(PASSWORD, safe='')}@PLACE#t0ken",
        f"postgresql+absent://alice:{PASSWORD}@PLACE/db?password=t0ken",
        f"htp://alice:{PASSWORD}@PLACE?t0ken",
        f"alice:{PASSWORD}@PLACE",
        f"http:/alice:{PASSWORD}@PLACE",
        "localhost/mlflow?token=t0ken",
        "localhost",
        "http://alice:s3cr3t",
        "http://alice:123/s3cr3t@PLACE",
        "http://PLACE/?user=alice@s3cr3t",
    ],
)
def test_no_error_shows_a_credential(tmp_path, monkeypatch, capfd, uri):
    monkeypatch.chdir(tmp_path)
    Run(tmp_path, None).open()
    before = dict(os.environ), set(tmp_path.iterdir())
    with dead_port() as port:
        assert main(["sync", ".", "--uri", uri.replace("PLACE", f"127.0.0.1:{port}")]) == 2
    printed = "".join(capfd.readouterr())
    assert printed.count("\n") == 1
    assert not any(secret in printed for secret in ("alice", "s3cr3t", "Zq", "t0ken"))
    assert (dict(os.environ), set(tmp_path.iterdir())) == before


@given(st.text("Zq1.@:/?#&=; [é", min_size=1, max_size=8), st.booleans())
def test_any_password_is_understood_or_refused_and_never_shown(password, encoded):
    from sqlalchemy import make_url

    written = quote(password, safe="") if encoded else password
    try:
        web = choose_address(None, f"https://alice:{written}@host:5/a?b=c")
        database = choose_address(None, f"postgresql://alice:{written}@host:5/a?b=c")
    except UserError as error:
        assert not encoded and "alice" not in str(error) and "Z" not in str(error)
        return
    assert web.shown == web.uri == "https://host:5/a"
    assert database.shown == "postgresql://host:5/a"
    url = make_url(database.uri)
    assert (url.username, url.host, url.query) == ("alice", "host", {"b": "c"})
    assert url.password == web.environment["MLFLOW_TRACKING_PASSWORD"] == password
    assert "Z" not in database.explain(ValueError(f"{database.uri} refused '{password}'"))


def test_sync_refuses_a_folder_that_is_no_run(tmp_path, capsys):
    assert main(["sync", str(tmp_path)]) == 2
    assert "neither submitted nor trained" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
