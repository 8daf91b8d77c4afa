"""How a job's script learns its tasks' statuses, in plain bash, which can force their order."""

import itertools
import os
import re
import time
from pathlib import Path
from subprocess import PIPE, Popen, run

import pytest

from slurm_helpers.job import Job
from slurm_helpers.script import render

# The command exits 7 when its input ends.
WAITS = "trap : TERM; { read -r; exit 7; } <&0 & echo ready; outlast $!; echo $status"


def test_a_signal_as_the_command_ends_does_not_lose_its_status():
    script = render(Job("any", ["true"], Path("any")))
    (outlast,) = re.findall(r"(?ms)^outlast\(\).*?^}", script)
    command = ["bash", "-c", f"{outlast}\n{WAITS}"]
    shells = [Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(100)]
    assert {shell.stdout.readline() for shell in shells} == {"ready\n"}
    for number, shell in enumerate(shells):
        shell.stdin.close()
        time.sleep(number * 5e-6)  # the window is narrow, and its place depends on the machine
        shell.terminate()
    for shell in shells:
        with shell:
            assert shell.stdout.read() == "7\n"


# It runs a task for each of $STATUSES in turn, and reports one that it killed.
SRUN = """srun() {
    while [[ $1 == --* ]]; do shift; done
    for STATUS in $STATUSES; do STATUS=$STATUS "$@"; done
    return 143
}"""


@pytest.mark.parametrize(
    ("statuses", "cause"), [((1, 137, 143), 137), ((1, 75, 143), 1), ((1, 2, 137), 2)]
)
def test_the_cause_does_not_depend_on_which_task_ends_first(tmp_path, statuses, cause):
    command = ["bash", "-c", "exit $STATUS"]
    script = render(Job("any", command, tmp_path / "job", setup=[SRUN], retries=0))
    for number, order in enumerate(itertools.permutations(statuses)):
        env = os.environ | {"SLURM_JOB_ID": str(number), "STATUSES": " ".join(map(str, order))}
        assert run(["bash", "-c", script], env=env, check=False).returncode == cause
    assert {x.suffix for x in tmp_path.iterdir()} == {".journal"}
