"""The functions that `pretrain` exports, on real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import pretrain
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.runs.metrics import last_rows
from tests.pretrain.small_runs import small_config
from tests.test_docs import example

STATE = """
import gc, os, signal, sys
def state():
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    files = os.listdir("/proc/self/fd")
    return dict(os.environ), os.getcwd(), gc.get_threshold(), handlers, files
before = state()
"""
CHECKS = """
assert state() == before and "torch" not in sys.modules
assert [row["step"] for row in metrics] == [1, 2, 3, 4]
assert "steps 2 and 4" in (folder / "README.md").read_text() and page.exists()
assert {row["length"] for row in results} == {256, 512}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "off")


def test_the_manuals_example_runs_and_leaves_the_interpreter_as_it_was(texts):
    from data_prep.prepare import prepare

    prepare([texts], "data/mine", validation_share=0.2, workers=1)
    script = STATE + example("python.md", "python") + CHECKS
    notebook = {"HOME": str(Path.cwd()), "MPLBACKEND": "only_the_kernels"}
    script = script.replace('out="', 'out="~/')
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | notebook)
    assert not Path("~").exists()


def test_overrides_are_python_values(tmp_path):
    overrides = {"train": {"steps": 1e3, "seq_len": "1k"}, "model.layer_windows": np.array([8, 0])}
    overrides |= {"run_dir": tmp_path / "é", "model.qk_norm": False, "model.kv_heads": None}
    config = pretrain.load_config("tiny", overrides)
    assert (config.train.steps, config.train.seq_len, config.run_dir.name) == (1000, 1024, "é")
    model = config.model
    assert (model.layer_windows, model.qk_norm, model.kv_heads) == ([8, 0], False, 4)
    with pytest.raises(pretrain.UserError, match=r"overrides: unknown key train\.step;"):
        pretrain.load_config("tiny", {"train.step": 1})


def test_a_mistake_is_raised_in_any_thread():
    config = pretrain.load_config("tiny")
    config.model.layers = 10**9
    for message, function, first, options in [
        ("^model.layers is 1,000,000,000", pretrain.train, config, {}),
        (
            "--rewind is 'last', but should be a valid integer",
            pretrain.train,
            config,
            {"rewind": "last"},
        ),
        ("load_config", pretrain.train, "tiny", {}),
        ("there is no option --dty", pretrain.export, "run", {"out": "x", "dty": "float32"}),
        ("--dtype is .*, but should", pretrain.export, "run", {"out": "x", "dtype": ["float32"]}),
        ("--task names no task", pretrain.evaluate, "run", {"out": "x", "tasks": []}),
        ("no result", pretrain.evaluate, "run", {"out": "x", "tasks": "kv", "part": "0/2"}),
    ]:
        with ThreadPoolExecutor() as pool, pytest.raises(pretrain.UserError, match=message):
            pool.submit(function, first, **options).result()


def test_an_interrupt_saves_and_is_raised(data, tmp_path):
    config = small_config(data, tmp_path / "run", "train.steps=1e6")
    script = (
        "import json, signal, sys, pretrain\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: pretrain.train(pretrain.load_config('tiny', json.loads(sys.argv[1])))\n"
        "except KeyboardInterrupt: sys.exit(42)"
    )
    settings = json.dumps(config.model_dump(mode="json"))
    with subprocess.Popen([sys.executable, "-c", script, settings]) as caller:
        try:
            while not last_rows(config.run_dir, 1):
                assert caller.poll() is None
                time.sleep(0.05)
            children = psutil.Process(caller.pid).children(recursive=True)
            os.kill(caller.pid, signal.SIGINT)
            assert caller.wait(60) == 42
        finally:
            caller.kill()
    assert latest_checkpoint(config.run_dir).step == last_rows(config.run_dir, 1)[0]["step"]
    assert not any(child.is_running() for child in children)
