"""A real Slurm that is slow to answer, has drained nodes, or is one cluster among several."""

import os
import shutil

import pytest

from pretrain.cli.main import main
from pretrain.slurm.record import Submission
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from tests.slurm.watching import shown, slurm, until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

TIMED_OUT = "slurm_load_jobs error: Socket timed out on send/recv operation"
# Several clusters need slurmdbd. Here a second name stands for an empty one.
ONE_OF_TWO = """\
cluster= kept=()
for word; do [[ $word == --clusters=* ]] && cluster=${word#*=} || kept+=("$word"); done
[[ $cluster == gpus ]] && exec "$real" "${kept[@]}"
"""
TO_GPUS = """\
script=$(cat)
[[ $script == *"#SBATCH --clusters=gpus"* ]] || { echo "sent to the wrong cluster" >&2; exit 1; }
grep -v '^#SBATCH --clusters' <<< "$script" | "$real" "$@"
"""


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Put shell lines in front of one of Slurm's commands, which they find as `$real`."""
    (tmp_path / "bin").mkdir()
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{path}")
    monkeypatch.setattr(commands, "_PAUSES", (0,) * len(commands._PAUSES))

    def wrap(program, lines):
        wrapper = tmp_path / "bin" / program
        wrapper.write_text(f"#!/bin/bash\nreal={shutil.which(program, path=path)}\n{lines}")
        wrapper.chmod(0o755)

    return wrap


def failing(times, message):
    return f"""echo >> "$0.calls"
        (( $(wc -l < "$0.calls") > {times} )) && exec "$real" "$@"
        echo "{message}" >&2; exit 1"""


@pytest.fixture
def submit(data, tmp_path):
    def submit(site, *keys):
        (tmp_path / "site.yaml").write_text(site)
        keys = [f"data.path={data}", f"run_dir={tmp_path}/run", "evaluation.tasks=[]", *keys]
        return main(["submit", "tiny", *keys, f"--site={tmp_path}/site.yaml"])

    return submit


@pytest.mark.parametrize(
    ("times", "message", "calls"), [(2, TIMED_OUT, 3), (9, TIMED_OUT, 5), (9, "Invalid user", 1)]
)
def test_only_a_time_out_is_tried_again_and_not_for_ever(wrap, tmp_path, times, message, calls):
    wrap("squeue", failing(times, message))
    if times < calls:
        assert commands.queue() == []
    else:
        with pytest.raises(SlurmError, match=message):
            commands.queue()
    assert (tmp_path / "bin" / "squeue.calls").read_text() == "\n" * calls


def test_a_wait_outlasts_a_controller_that_is_away(wrap):
    job = commands.submit("#!/bin/sh\n#SBATCH --output=/dev/null\nsleep 3\n")
    wrap("squeue", failing(6, TIMED_OUT))
    commands.wait(job, None)
    assert shown(job)["JobState"] == "COMPLETED"


def test_a_job_waits_for_drained_nodes(submit, tmp_path, capsys):
    slurm("scontrol", "update", "nodename=node2", "state=drain", "reason=repair")
    try:
        assert submit("least_nodes: 2", "parallel.data=2") == 0
        assert "train: no nodes can take this job now" in capsys.readouterr().err
        assert shown(Submission.load(tmp_path / "run").stages[0].job_id)["JobState"] == "PENDING"
        assert main(["cancel", f"{tmp_path}/run"]) == 0
        assert submit("gpus_per_node: 4", "parallel.data=8") == 2
        assert not slurm("squeue", "-h", "-t", "PD,R")
    finally:
        slurm("scontrol", "update", "nodename=node2", "state=resume")
        until(lambda: slurm("sinfo", "-h", "-p", "main", "-o", "%T") == "idle\n")


@pytest.mark.parametrize(
    ("site", "variable"),
    [
        ("cluster: gpus\noptions: [--hold]", "other"),
        ("options: [--hold, --cluster=gpus]", ""),
        ("options: [--hold]", "gpus"),
    ],
)
def test_status_and_cancel_ask_the_cluster_that_has_the_jobs(
    submit, wrap, tmp_path, monkeypatch, capsys, site, variable
):
    wrap("sbatch", TO_GPUS)
    for program in ("squeue", "scancel"):
        wrap(program, ONE_OF_TWO + "exit 0")
    monkeypatch.setenv("SLURM_CLUSTERS", variable)
    assert submit(site) == 0
    monkeypatch.delenv("SLURM_CLUSTERS")
    train = Submission.load(tmp_path / "run").stages[0].job_id
    capsys.readouterr()

    assert main(["status", f"{tmp_path}/run"]) == 0
    assert "JobHeld" in capsys.readouterr().out
    wrap("sbatch", 'exec "$real" "$@"')
    assert submit("") == 2
    assert f"queued for {tmp_path}/run on another cluster (gpus)" in capsys.readouterr().err
    assert main(["cancel", f"{tmp_path}/run"]) == 0
    assert shown(train)["JobState"] == "CANCELLED"
