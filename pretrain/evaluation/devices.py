"""Share an evaluation among this machine's GPUs, or its cores."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from pretrain.errors import RESUME_ME, RankError, StoppedError
from pretrain.parallel.devices import share_of_machine
from pretrain.signals import stop_requested


def run_parts(arguments: Sequence[str], parts: int) -> int:
    """Run `pretrain ARGUMENTS --part I/N` for each part. Return the first failure's code, or 0."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "pretrain", *arguments, f"--part={number}/{parts}"],
            env=dict(os.environ) | share_of_machine(number, parts, 1),
        )
        for number in range(parts)
    ]
    failure = 0  # only the first counts: stopping the other parts may make them fail too
    try:
        while True:
            codes = [process.poll() for process in processes]
            failure = failure or next((code for code in codes if code and code != RESUME_ME), 0)
            if None not in codes:
                break
            for process in processes if stop_requested() or any(codes) else ():
                process.send_signal(signal.SIGTERM)
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
    if stop_requested():
        raise StoppedError
    if failure < 0:
        raise RankError(f"a part died with status {failure}; was the machine out of memory?")
    return failure
