"""How a job's script waits for a process, in plain bash."""

import re
import time
from pathlib import Path
from subprocess import PIPE, Popen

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
