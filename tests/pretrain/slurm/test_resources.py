"""What a job asks Slurm for, what its container mounts, and how its secrets reach it."""

import dataclasses
import re
import sys
import tarfile

import pytest
import yaml

from pretrain.cli.main import main
from pretrain.jobs import Job
from pretrain.pipeline.stages import Stage
from pretrain.slurm.record import Submission
from pretrain.slurm.resources import slurm_job
from pretrain.slurm.site import load_site, mebibytes
from slurm_helpers import commands
from slurm_helpers.script import render
from tests.pretrain.slurm.test_scripts import dry_run
from tests.pretrain.slurm.test_secrets import SECRET, SERVER, leaks, saved
from tests.slurm.watching import ending, shown, slurm, until

NODES = """\
NodeName=a Gres=gpu:h100:8(S:0-1) RealMemory=808000 MemSpecLimit=8000 Partitions=gpu,batch
NodeName=b Gres=gpu:h100:4,nic:2 RealMemory=800000 Partitions=gpu,batch
NodeName=c Gres=gpu:8 RealMemory=8000 Partitions=old
NodeName=d Gres=(null) RealMemory=1000 Partitions=gpu,batch
"""
WHOLE = "DefMemPerNode           = UNLIMITED\nSelectTypeParameters    = CR_CORE_MEMORY\n"
PER_CPU = "DefMemPerCPU            = 4000\nSelectTypeParameters    = CR_CORE_MEMORY\n"


def job_of(site, folder, needs="a device", ranks=1):
    return slurm_job(
        Stage("job", Job(command="job"), folder, False, folder, (), needs),
        site,
        ranks,
        folder / "a",
        [],
    )


@pytest.mark.parametrize(
    ("profile", "default", "expected"),
    [  # for an evaluation, a training on 2 GPUs, and one on 8
        ("gpu", PER_CPU, ["--mem=100000M", "--mem=200000M", "--mem=0"]),
        ("pyxis", WHOLE, ["--mem=100000M", "--mem=200000M", "--exclusive"]),
        ("pyxis", PER_CPU, ["", "", "--exclusive"]),
        ({"memory": "700G"}, WHOLE, ["--mem=100000M", "--mem=700G", "--mem=700G"]),
        ({"memory": "16G"}, WHOLE, ["--mem=16G"] * 3),
        ({"memory": "0", "memory_per_gpu": "1G"}, WHOLE, ["--mem=1024M", "--mem=2048M", "--mem=0"]),
        ({"memory": "0", "partition": "hidden"}, WHOLE, ["", "", "--mem=0"]),
        ({"options": ["--mem=0"]}, WHOLE, ["--mem=100000M", "--mem=200000M", "--mem=0"]),
        ({"options": ["--mem-per-gpu=9G"]}, WHOLE, ["--mem-per-gpu=9G"] * 3),
        ({"options": ["--exclusive=user"]}, PER_CPU, ["--exclusive=user"] * 3),
        ({"options": ["--exclusive"], "gpu_request": "none"}, WHOLE, ["--exclusive"] * 3),
    ],
)
def test_a_job_on_part_of_a_node_asks_for_its_share(
    tmp_path, monkeypatch, profile, default, expected
):
    monkeypatch.setattr(commands, "_call", lambda line: NODES if "nodes" in line else default)
    if isinstance(profile, dict):
        profile = saved(tmp_path / "site.yaml", {"gpus_per_node": 8, "partition": "gpu"} | profile)
    site = load_site(profile)
    jobs = [job_of(site, tmp_path, *x) for x in (("a device", 8), ("ranks", 2), ("ranks", 8))]
    asked = [[x for x in job.options if x.startswith(("--mem", "--exclusive"))] for job in jobs]
    assert list(map(" ".join, asked)) == expected


@pytest.mark.parametrize("given_by", ["config", "variable", "site"])
def test_a_container_mounts_the_sqlite_store(data, tmp_path, monkeypatch, given_by):
    (store := tmp_path / "my stores").mkdir()
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)
    site = {"container": {"runtime": "apptainer", "image": "/image.sif"}}
    keys = [f"data.path={data}", "evaluation.every=50"]
    if given_by == "config":
        keys += ["tracking.uri=sqlite:///my stores/all.db"]
    elif given_by == "variable":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/my%20stores/all.db")
    else:
        site["environment"] = {"MLFLOW_TRACKING_URI": f"sqlite:///{store}/all.db"}
    _, scripts = dry_run(tmp_path, "tiny", *keys, f"--site={saved(tmp_path / 'site.yaml', site)}")
    assert all(f"'--bind={store}'" in scripts[x] for x in ("train", "evaluate"))
    with tarfile.open(next(tmp_path.glob("run/slurm/frozen-*"))) as archive:
        assert f'"{store}"'.encode() in archive.extractfile("step-jobs.json").read()
        frozen = yaml.safe_load(archive.extractfile("config.yaml"))["tracking"].get("uri")
    assert frozen == (None if given_by == "site" else f"sqlite:///{tmp_path}/my%20stores/all.db")


@pytest.mark.slurm
def test_four_evaluations_run_at_once_on_two_nodes_of_two_gpus(cluster, tmp_path):
    profile = {"gpus_per_node": 2, "memory": "0", "options": ["--exclusive"]}
    job = job_of(load_site(saved(tmp_path / "site.yaml", profile)), tmp_path)
    script = render(dataclasses.replace(job, command=["sleep", "600"], archive=None))
    ids = [commands.submit(script) for _ in range(4)]
    try:
        until(lambda: all(shown(x)["JobState"] == "RUNNING" for x in ids), 60)
        node = int(re.search(r"RealMemory=(\d+)", (cluster / "slurm.conf").read_text())[1])
        assert mebibytes(shown(ids[0])["MinMemoryNode"]) == node // 2
    finally:
        slurm("scancel", *ids)


# In place of Python. It notes what it got; a training is requeued once, and queues a step's job.
STAND_IN = """#!/bin/bash
echo "$3 ${{4%.*}} $HF_TOKEN $FROM_SETUP $MLFLOW_TRACKING_URI" >> {notes}
[[ $3 == train ]] || exit 0
[[ $SLURM_RESTART_COUNT ]] || exit 75
exec {python} -c '
import pathlib
from pretrain.evaluation.live.step_jobs import STEP_JOBS, StepJobs
from slurm_helpers import commands, script
job = StepJobs.model_validate_json(pathlib.Path(STEP_JOBS).read_bytes()).job(50)
commands.submit(script.render(job))'
"""


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
def test_requeued_dependent_and_step_jobs_get_their_secrets(data, tmp_path):
    notes, python, run = tmp_path / "notes", tmp_path / "python", tmp_path / "run"
    python.write_text(STAND_IN.format(notes=notes, python=sys.executable))
    python.chmod(0o700)
    token = f"{SECRET}'\"$x"
    profile = {"python": str(python), "environment": {"HF_TOKEN": token}}
    profile["setup"] = [f"export MY_TOKEN={SECRET}", "export FROM_SETUP=$MY_TOKEN HF_TOKEN=other"]
    profile["setup"] += ["export MLFLOW_TRACKING_URI=https://other.invalid", "set -x"]
    profile["options"] = ["--export=PATH,SLURM_CONF"]
    keys = [f"data.path={data}", f"run_dir={run}", "evaluation.every=50", f"tracking.uri={SERVER}"]
    assert main(["submit", "tiny", *keys, f"--site={saved(tmp_path / 'site.yaml', profile)}"]) == 0
    assert ending(Submission.load(run).stages[-1].job_id) == ("COMPLETED", 0)
    until(lambda: notes.read_text().count("stage evaluate") == 2, 60)
    lines = [line.split() for line in notes.read_text().splitlines()]
    assert sorted(x[0] for x in lines) == [*["stage"] * 4, "train", "train"]
    assert {tuple(x[-3:]) for x in lines} == {(token, SECRET, SERVER)}
    assert leaks(run) == []
