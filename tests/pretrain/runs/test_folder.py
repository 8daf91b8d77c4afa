import io
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.runs.code_version import code_version
from pretrain.runs.folder import check_run_folder, open_run_folder, read_record
from pretrain.runs.metrics import append_metrics, end_of_step, read_metrics
from pretrain.runs.rewinding import go_back

pytestmark = pytest.mark.quick


def start(config, step):
    go_back(config, step)
    open_run_folder(config, step)


def started(run_dir, last=5):
    config = Config(run_dir=run_dir)
    start(config, 0)
    for step in range(1, last + 1):
        append_metrics(run_dir, {"step": step, "loss": 1 / step})
    return config


def steps(run_dir):
    return [row["step"] for row in read_metrics(run_dir)]


def test_rows_are_strict_json(tmp_path):
    row = {"step": 1, "a": None, "b": math.nan, "c": -math.inf, "d": np.float32(0.5), "e": 2**60}
    append_metrics(tmp_path, row)
    stored = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert stored.pop("unix_time") > 1.7e9
    assert stored == {"step": 1, "a": None, "b": None, "c": None, "d": 0.5, "e": 2**60}


@given(
    sizes=st.lists(st.integers(0, 40), max_size=12),
    tail=st.sampled_from([b"", b'{"step": 1', b"\0" * 70, b"\0\0}\n", b"\n", b"[]\r\n"]),
    step=st.integers(0, 13),
    block=st.integers(1, 200),
)
def test_searching_from_the_end_agrees_with_counting_from_the_start(sizes, tail, step, block):
    lines = [b'{"step": %d, "%s": 0}\n' % (n, b"x" * size) for n, size in enumerate(sizes, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretrain.runs.rows._BLOCK", block)
        assert end_of_step(io.BytesIO(b"".join(lines) + tail), step) == sum(map(len, lines[:step]))


def test_a_resume_reads_only_the_end(tmp_path):
    def bytes_read():
        """The process's count would include its children, and git reads a fresh clone whole."""
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    config = started(tmp_path)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.writelines(b'{"step": %d, "%s": 0}\n' % (n, b"x" * 10_000) for n in range(6, 1000))
    before = bytes_read()
    start(config, 990)
    assert bytes_read() - before < 1e6
    assert steps(tmp_path) == list(range(1, 991))


@pytest.mark.parametrize("cut, kept", [(1, 5), (9, 4)])
def test_a_line_that_was_cut_off_is_dropped_unless_its_row_is_whole(tmp_path, cut, kept):
    config, path = started(tmp_path), tmp_path / "metrics.jsonl"
    os.truncate(path, path.stat().st_size - cut)
    assert steps(tmp_path)[-1] == kept
    start(config, 5)
    append_metrics(tmp_path, {"step": 6})
    assert steps(tmp_path) == [*range(1, kept + 1), 6]


def test_damage_is_named(tmp_path):
    started(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write("\n\0\0\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl:7: not a row"):
        read_metrics(tmp_path)
    path = tmp_path / "run.json"
    for text in (path.read_text().replace('_version": 1', '_version": 2'), "", "[]"):
        path.write_text(text)
        with pytest.raises(UserError, match=r"run\.json is damaged, or not of format version 1"):
            check_run_folder(tmp_path)


def test_a_folder_with_somebody_elses_files_is_refused(tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match="would overwrite"):
        check_run_folder(tmp_path)
    with pytest.raises(UserError, match="not a folder"):
        check_run_folder(tmp_path / "config.yaml" / "run")


def test_a_queued_jobs_files_may_come_before_the_run_and_are_kept(tmp_path):
    files = [tmp_path / "slurm" / "config.yaml", tmp_path / "export" / "config.json"]
    for path in files:
        path.parent.mkdir()
        path.write_text("theirs")
    for _ in range(2):
        check_run_folder(tmp_path)
        started(tmp_path)
    assert [path.read_text() for path in files] == ["theirs"] * 2


def test_a_moved_run_keeps_its_key_and_a_copy_gets_its_own(tmp_path):
    started(tmp_path / "a")
    key = read_record(tmp_path / "a").key
    (tmp_path / "a").rename(tmp_path / "moved")
    open_run_folder(Config(run_dir=tmp_path / "moved"), 5)
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    open_run_folder(Config(run_dir=tmp_path / "copy"), 5)
    assert read_record(tmp_path / "moved").key == key != read_record(tmp_path / "copy").key


KILLED_AT_EACH_MOMENT = """
import itertools, os, pathlib, shutil, signal, sys
from pretrain.config import Config
from pretrain.runs import folder as run_folder

root, step = pathlib.Path(sys.argv[1]), int(sys.argv[2])
run_folder.code_version = dict
for moment in itertools.count():
    config = Config(run_dir=root / str(moment))
    shutil.copytree(root / "before", config.run_dir)
    if not os.fork():
        calls = itertools.count()
        writes = {"open", "write", "flush", "truncate", "replace", "__exit__"}
        sys.setprofile(
            lambda frame, event, function: event == "c_return" and function.__name__ in writes
            and not function.__qualname__.startswith(("StringIO", "str.", "lock", "RLock"))
            and next(calls) == moment and os.kill(os.getpid(), signal.SIGKILL)
        )
        run_folder.open_run_folder(config, step)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.parametrize("rows, step", [(0, 0), (5, 0), (5, 3)])
def test_a_kill_at_any_moment_leaves_a_folder_that_opens(tmp_path, monkeypatch, rows, step):
    monkeypatch.setattr("pretrain.runs.folder.code_version", dict)
    (tmp_path / "before").mkdir()
    if rows:
        started(tmp_path / "before")
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_MOMENT, tmp_path, str(step)], check=True)
    folders = [path for path in tmp_path.iterdir() if path.name != "before"]
    assert len(folders) > 10
    for folder in folders:
        check_run_folder(folder)
        if rows:
            assert "train" in yaml.safe_load((folder / "config.yaml").read_text())
        start(Config(run_dir=folder), step)
        assert steps(folder) == list(range(1, step + 1))


def test_the_code_version_of_a_checkout_and_of_an_install_inside_one(tmp_path, monkeypatch):
    def git(*arguments):
        who = ["-c", "user.name=x", "-c", "user.email=x@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *who, *arguments], cwd=tmp_path, text=True).strip()

    (tmp_path / "model.py").touch()
    git("init", "-q"), git("add", "model.py"), git("commit", "-qm", "Begin")
    (tmp_path / "venv").mkdir()
    (tmp_path / "notes").touch()
    version = code_version(tmp_path / "venv")
    assert list(version) == ["version"] and version["version"][0].isdigit()
    assert code_version(tmp_path) == version | {"commit": git("rev-parse", "@"), "dirty": "False"}
    (tmp_path / "model.py").write_text("changed")
    assert code_version(tmp_path)["dirty"] == "True"
    monkeypatch.setenv("PATH", "")
    assert code_version(tmp_path) == version
    (tmp_path / "code_version.json").write_text('{"version": "0.0.1", "commit": "c0ffee"}')
    assert code_version(tmp_path) == {"version": "0.0.1", "commit": "c0ffee"}
