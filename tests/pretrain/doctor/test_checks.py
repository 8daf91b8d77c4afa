import shutil

import torch

from pretrain.cli.main import main
from pretrain.doctor import attention, versions
from pretrain.doctor.checks import examine
from tests.pretrain.small_runs import small_config
from tests.pretrain.tracking.mlflow_server import dead_port


def test_doctor_finds_nothing_to_mend(data, tmp_path, capsys):
    assert main(["doctor", f"data.path={data}", f"run_dir={tmp_path}/run", "tracking.uri=off"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("bus bandwidth", "starts anew", "match"))
    assert all(f"{method} over" in output for method in ("ring", "all_gather", "all_to_all"))
    assert not list(tmp_path.iterdir())


def failure(config, name):
    (found,) = (finding for finding in examine(config, name) if finding.level == "FAIL")
    return f"{found.text}; {found.remedy}"


def test_doctor_names_each_fault_and_its_remedy(data, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    with (copy / "train-000000.tar").open("r+b") as file:
        file.write(b"x")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with dead_port() as port:
        config = small_config(copy, tmp_path / "run", f"tracking.uri=http://127.0.0.1:{port}")
        assert "start the server" in failure(config, "tracking")
    assert "train-000000.tar fails its checksum; copy or prepare" in failure(config, "data")

    config = small_config(data, tmp_path / "run")
    config.train.steps, config.checkpoint.milestone_every = 10**12, 1
    assert "make room" in failure(config, "run")

    real = attention.attention
    monkeypatch.setattr(
        attention,
        "attention",
        lambda q, *x, **y: real(q * (1 + (q.dtype != torch.float64)), *x, **y),
    )
    assert "do not train with it" in failure(config, "attention")

    version = versions.metadata.version
    monkeypatch.setattr(
        versions.metadata, "version", lambda x: "0.1" if x == "torch" else version(x)
    )
    assert "torch 0.1 is not >=2.11; pip install 'torch>=2.11'" in failure(config, "versions")
