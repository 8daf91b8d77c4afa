"""Plant a made-up secret in every place that takes one, and search what is written or printed."""

import gzip
import hashlib
import json
import os
import subprocess

import fsspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from data_prep.errors import DataError
from data_prep.sources.remote import find, shown
from pretrain.cli.main import main
from pretrain.config.run import experiment_settings
from pretrain.data.downloads import Download
from pretrain.pipeline.sweep import expand
from pretrain.runs.folder import open_run_folder, read_record
from pretrain.runs.loading import load_config
from pretrain.slurm import freezing
from pretrain.slurm.site import SiteProfile, load_site
from tests.data_prep.sources.test_remote import site as web  # noqa: F401
from tests.pretrain.small_runs import SMALL

SECRET = "Zq7" + "madeup"  # in two parts, since a traceback or an archive may quote this file
SERVER = f"https://me:{SECRET}@mlflow.invalid"
SITE = {
    "environment": {
        "HF_TOKEN": SECRET,
        "UNHEARD_OF": SECRET,
        "https_proxy": f"http://me:{SECRET}@proxy.invalid:3128",
        "NCCL_SOCKET_IFNAME": "ib0",
    },
    "setup": [f"export WANDB_API_KEY={SECRET}"],
    "options": [f"--export=ALL,AWS_SECRET_ACCESS_KEY={SECRET}"],
    "container": {"runtime": "pyxis", "image": "/image.sqsh"},
}


def leaks(*folders):
    """The paths whose name or bytes have the secret. Those of SQLite and tar files are plain."""

    def content(path):
        raw = path.read_bytes() if path.is_file() else b""
        return os.fsencode(path) + (gzip.decompress(raw) if path.suffix == ".gz" else raw)

    paths = [path for folder in folders for path in folder.rglob("*")]
    assert paths
    return [path for path in paths if SECRET.encode() in content(path)]


def saved(path, settings):
    path.write_text(yaml.safe_dump(settings))
    return str(path)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("simplecache::https://h/a.txt?sv=1&sig=X", "simplecache::https://h/a.txt"),
        ("zip://*.txt::simplecache::https://X@h/a.zip?X", "zip://*.txt::simplecache::https://h/a.zip"),
        ("az://box/a.txt?sv=1&sig=X", "az://box/a.txt"),
        ("abfs://box@account.invalid/a?sig=X", "abfs://box@account.invalid/a"),
        ("s3://KEY:X/X@bucket/a@b", "s3://bucket/a@b"),
        ("ftp://me@corp:X@h:21/a", "ftp://h:21/a"),
        ("https://h?sig=X@X", "https://h"),
        ("s3://bucket/part-?/lang=en/??.txt", None),
        ("s3://bucket/a.txt?versionId=3", None),
        ("hf://datasets/me/mine@refs/convert/parquet/**/*.parquet", None),
        ("hdfs://h:8020/a@b", None),
        ("http://[::1]:80/a@b", None),
        ("corpus/what?a=b.txt", None),
    ],
)  # fmt: skip
def test_a_url_loses_its_secrets_and_nothing_else(url, expected):
    assert shown(url) == (expected or url)


@given(
    st.sampled_from(["", "simplecache::", "zip://a.txt::"]),
    st.sampled_from(["https", "HTTP", "az", "s3", "sftp"]),
    st.text("Z9+%,:&#", max_size=8),
    st.sampled_from(["", "/", "@", "?"]),
    st.text("Z9+%,:&#/@?= ", max_size=8),
)
def test_any_password_and_signature_are_left_out(chain, scheme, password, odd, signature):
    url = f"{chain}{scheme}://me:Z{odd}{password}@host/a.txt?sig={signature}"
    assert shown(url) == f"{chain}{scheme}://host/a.txt"


def test_a_file_systems_own_error_is_quoted_without_the_secret(monkeypatch):
    def refuse(url):
        raise PermissionError(f"no access to {url.partition('://')[2]}")

    monkeypatch.setattr(fsspec, "url_to_fs", refuse)
    with pytest.raises(DataError, match=r"cannot fetch az://box/a \(no access to box/a") as raised:
        find(f"az://box/a?sig={SECRET}")
    assert SECRET not in str(raised.value)


def test_a_sweep_for_slurm_writes_and_prints_none(web, tmp_path, capfd):  # noqa: F811
    out, url = tmp_path / "out", f"simplecache::{web}/corpus/b.parquet?sig={SECRET}"
    config = {
        "extends": "tiny",
        "run_dir": f"{out}/grid",
        "staging_dir": f"{out}/staged",
        "data": {"path": f"{out}/data", "inputs": [url]},
        "evaluation": {"every": 50, "corpus": url, "essays": f"az://box/unread?sig={SECRET}"},
        "sweep": [f"tracking.uri={SERVER},postgresql://db.invalid/x?password={SECRET}"],
    }
    config["sweep"] += [f"'data.inputs=[\"{url}\"]' tracking.uri=sqlite:///{out}/a.db?key={SECRET}"]
    file, site = saved(tmp_path / "my.yaml", config), saved(tmp_path / "site.yaml", SITE)
    line = ["sweep", file, f"--site={site}", "--dry-run"]
    assert main(line) == 2  # until it is staged
    assert main(["fetch", file]) == 0
    assert main(line) == 0
    printed = "".join(capfd.readouterr())
    assert len(list(out.glob("grid/*/slurm/frozen-*.tar.gz"))) == 3
    assert (leaks(out), SECRET in printed) == ([], False)
    scripts = "".join(x.read_text() for x in out.glob("grid/*/slurm/*.sbatch"))
    assert "export NCCL_SOCKET_IFNAME=ib0\n" in scripts
    assert "--container-env=NCCL_SOCKET_IFNAME,HF_TOKEN," in scripts
    assert "first export HF_TOKEN, UNHEARD_OF, https_proxy, MLFLOW_TRACKING_URI, AWS" in printed
    assert "SITE_SETUP" in printed.rpartition("first export")[2]


def test_a_run_its_data_and_its_store_hold_none(web, tmp_path, capfd, monkeypatch):  # noqa: F811
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "site" / "long.txt").write_text("decay " * 500)
    out, url = tmp_path / "out", f"simplecache::{web}/long.txt?sig={SECRET}"
    assert main(["prepare", url, f"--out={out}/data", "--workers=1"]) == 0
    config = {
        "extends": "tiny",
        "run_dir": f"{out}/run",
        "data": {"path": f"{out}/data", "inputs": [url]},
        "evaluation": {"corpus": f"az://box/a?sig={SECRET}"},
        "sweep": [f"seed=0,1 tracking.uri={SERVER}"],
    }
    file = saved(tmp_path / "my.yaml", config)
    assert main(["train", file, *SMALL, "validation.sequences=0"]) == 0
    assert b"simplecache::http://127.0.0.1" in (out / "run" / "mlflow.db").read_bytes()
    assert yaml.safe_load((out / "run" / "config.yaml").read_text())["sweep"] == ["seed=0,1"]
    assert (leaks(out), SECRET in "".join(capfd.readouterr())) == ([], False)


@pytest.mark.parametrize(
    "words",
    [
        SERVER,
        f"tracking.uri:{SERVER}",
        f"train.lr={SERVER}",
        f"data.path=https://h.invalid/data?sig={SECRET}",
        f"data.inputs=/ data.tokenizer={SERVER}/tokenizer.json",
        "--site=site.yaml",
    ],
)
def test_a_mistake_is_quoted_without_it(words, texts, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.yaml").write_text(f"environment: {{HF_TOKEN={SECRET}}}")
    words = words.replace("inputs=/", f"inputs={texts}").split()
    assert main(["submit", "tiny", "--dry-run", "data.path=data", *words]) == 2
    assert SECRET not in "".join(capfd.readouterr())


def test_an_unknown_flag_and_pythons_errors_are_quoted_without_it(capfd):
    with pytest.raises(SystemExit):
        main(["train", "tiny", f"--uri={SERVER}"])
    assert "--uri=https://mlflow.invalid" in capfd.readouterr().err
    with pytest.raises(pretrain.UserError, match=r"is 'https://mlflow\.invalid'"):
        pretrain.load_config("tiny", {"train.lr": SERVER})


def test_a_hidden_file_beside_the_code_is_not_frozen(tmp_path, monkeypatch):
    (package := tmp_path / "code" / "planted").mkdir(parents=True)
    (package / "__init__.py").write_text("CODE = 1")
    (package / ".env").write_text(f"HF_TOKEN={SECRET}")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(freezing, "_PACKAGES", ["planted"])
    content = gzip.decompress(freezing.write_archive(tmp_path, {}).read_bytes())
    assert (b"CODE = 1" in content, SECRET.encode() in content) == (True, False)


def test_harmless_settings_stay_in_the_script():
    variables = {"NCCL_IB_HCA": "mlx5_0,mlx5_1", "HF_HOME": "/scratch/hf", "CC": "gcc", "X": ""}
    variables |= {"TOKENIZERS_PARALLELISM": "false", "http_proxy": "http://proxy.invalid:3128"}
    setup = ["module load cuda/12.4", 'export HF_TOKEN="$(cat ~/.token)" A=http://me:$PW@h']
    setup += ["source ~/miniforge3/bin/activate && conda activate pretraining 2> /dev/null"]
    setup += ["export PATH=$HOME/bin:$PATH MASTER_ADDR=$(scontrol show hostnames | head -n 1)"]
    site = SiteProfile(environment=variables, setup=setup, options=["--export=ALL,A=1"])
    assert site.split_secrets() == (site, {})


@pytest.mark.parametrize(
    "line",
    [
        "wandb login {}",
        "wandb login {}==",
        "export unheard_of='{}'",
        "SLURM_JWT={}",
        "A=1 wandb login {}",
        "module load cuda; docker login -p{}",
        "gh auth login <<< {}",
        'export A=$(curl -H "Authorization: Bearer {}" https://h.invalid)',
        "source <(curl https://h.invalid/env?sig={})",
    ],
)
def test_setup_that_may_spell_out_a_secret_goes_by_the_environment(line):
    public, secrets = SiteProfile(setup=[line := line.format(SECRET)]).split_secrets()
    assert (SECRET in public.model_dump_json(), secrets) == (False, {"SITE_SETUP": line})


def test_an_image_with_a_secret_is_refused(tmp_path, capfd):
    def site(image):
        return saved(tmp_path / "a.yaml", {"container": {"runtime": "apptainer", "image": image}})

    for image in (f"https://h.invalid/a.sif?sig={SECRET}", f"docker://me:{SECRET}@h.invalid/a"):
        assert main(["submit", "tiny", "--dry-run", f"--site={site(image)}"]) == 2
        said = "".join(capfd.readouterr())
        assert ("pull it to a file" in said, SECRET in said) == (True, False)
    for image in ("docker://ubuntu:24.04@sha256:0a1b", "docker://me@h.invalid:5000#a/b:1"):
        assert load_site(site(image)).container.image == image


def test_what_was_stored_with_a_secret_is_still_recognised(tmp_path):
    url = f"az://box/a?sig={SECRET}"
    keys = [f"run_dir={tmp_path}/grid", f"data.inputs={url}", "tracking.uri=off"]
    config = load_config("tiny", [*keys, f"run_dir={tmp_path}/grid/run", "data.path=data"])
    open_run_folder(config, 0)
    for name in ("config.yaml", "run.json"):
        path = config.run_dir / name
        path.write_text(path.read_text().replace("az://box/a", url))
    assert len(leaks(tmp_path)) == 2
    stored = yaml.safe_load((config.run_dir / "config.yaml").read_text())
    assert experiment_settings(stored) == experiment_settings(config.record())
    assert expand("tiny", [*keys, "data.path=data"], True)[1][0].run_dir == config.run_dir
    assert read_record(config.run_dir).parameters()["data.inputs"] == "['az://box/a']"
    assert open_run_folder(config, 1).starts[-1].changes == {}
    assert leaks(tmp_path) == []

    key = hashlib.sha256(url.encode()).hexdigest()[:10]
    (staged := tmp_path / f"corpus-az-box-a-sig-{SECRET}-{key}").mkdir()
    (staged / "pin.json").write_text(json.dumps({"format_version": 1}))
    assert Download("corpus", url, tmp_path).files == staged / "files"


def test_a_script_queued_by_hand_asks_for_its_secrets(data, tmp_path):
    site = saved(tmp_path / "site.yaml", {"environment": {"HF_TOKEN": SECRET}})
    keys = [f"data.path={data}", f"run_dir={tmp_path}/run", f"--site={site}", "--dry-run"]
    assert main(["submit", "tiny", *keys]) == 0
    (tmp_path / "srun").write_text('#!/bin/sh\necho "got $HF_TOKEN"')
    (tmp_path / "srun").chmod(0o700)

    def run(**variables):
        variables |= {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "1"}
        line = ["bash", tmp_path / "run/slurm/train.sbatch"]
        return subprocess.run(line, env=variables, capture_output=True, text=True, check=False)

    assert "HF_TOKEN: export it before sbatch" in run().stderr
    assert "setup-failed" in (tmp_path / "run/slurm/train-1.journal").read_text()
    assert run(HF_TOKEN="mine").stdout == "got mine\n"
