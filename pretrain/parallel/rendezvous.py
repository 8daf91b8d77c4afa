"""Under srun, rank 0 tells the others its address through a file.

Slurm's list of nodes would not do: from 26.05, tasks may follow the network's topology instead.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from data_prep.atomic import atomic_file
from data_prep.errors import explaining_full_disk
from pretrain.errors import UserError

# Together they name one srun, so a file that a killed job left is never read.
_STEP = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")


@contextlib.contextmanager
def master_address(folder: Path, patience: float) -> Iterator[None]:
    """Set MASTER_ADDR, unless it is set. All ranks must have met by the end of the block."""
    env = os.environ
    if env.get("MASTER_ADDR") or "SLURM_STEP_ID" not in env:
        yield
        return
    path = folder / "-".join([".address", *(env.get(name, "0") for name in _STEP)])
    with explaining_full_disk(f"write to {folder}", UserError, "choose another folder"):
        folder.mkdir(parents=True, exist_ok=True)
        if env["RANK"] == "0":
            with atomic_file(path) as file:
                file.write(_own_address().encode())
    env["MASTER_ADDR"] = _await_text(path, patience)
    try:
        yield
    finally:
        if env["RANK"] == "0":
            path.unlink(missing_ok=True)


def _own_address() -> str:
    """Return this node's address on the network that leads to srun, or else the host's name."""
    srun = ipaddress.ip_address(os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1"))
    if srun.is_loopback:
        return socket.gethostname()
    family = socket.AF_INET if srun.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(srun), 9))  # chooses a route, and sends nothing
        return probe.getsockname()[0]


def _await_text(path: Path, patience: float) -> str:
    deadline = time.monotonic() + patience
    # NFS remembers that a name was missing, but asks the server again when a folder is listed.
    while path not in path.parent.iterdir():
        if time.monotonic() > deadline:
            problem = (
                f"rank 0 has not written its address here in {patience:.0f} s; "
                "all nodes must share this folder"
            )
            raise OSError(errno.ETIMEDOUT, problem, str(path.parent))
        time.sleep(0.25)
    return path.read_text()
