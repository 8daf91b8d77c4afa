"""Call Slurm's commands, untouched by any job that this process is itself part of.

A `cluster` of None is the one that this machine belongs to.
"""

import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .errors import SlurmError

# Set by a surrounding job or launcher, or meant for the user's own calls of these commands.
_DROPPED = re.compile(
    r"(SLURM|SLURMD|SRUN|SALLOC|SBATCH|SQUEUE|SCANCEL|SINFO|PMI|PMIX|TORCHELASTIC)_.*"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR"
    r"|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# A user's standing defaults. sbatch would let them win over the script.
_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint")

_COMPLETING_SECONDS = 120
_OUTAGE_SECONDS = 600
_PAUSES = (1, 2, 4, 8)  # between the tries of a command that is safe to repeat
_NO_ANSWER = re.compile(
    "timed out|Unable to contact slurm controller|Zero Bytes were|standby mode|Rate limit exceeded"
    "|temporarily unavailable|Connection (refused|reset)|Transport endpoint is not connected"
)
# `sbatch --test-only` leaves out drained and reserved nodes, which a real job would wait for.
_NOT_NOW = re.compile(
    "Requested node configuration is not available|Requested nodes are busy"
    "|Required node not available|Requested reservation (is in use|not usable now)"
)


class Queued(NamedTuple):
    """A job that has not ended; or of an array, one task or all those that have yet to start."""

    id: int
    state: str
    """Slurm's own word, such as PENDING, RUNNING or COMPLETING."""
    reason: str
    time_left: str
    waits_for: frozenset[int]
    name: str


def check(script: str, cluster: str | None) -> bool:
    """Raise if Slurm would refuse a script. Return False if no nodes could take it now."""
    try:
        _retrying(lambda: _sbatch(script, ["--test-only"], {}))
    except SlurmError as error:
        if _NOT_NOW.search(str(error)) and not _all_nodes_work(cluster):
            return False
        raise
    return True


def submit(
    script: str,
    after: Sequence[int] = (),
    secrets: Mapping[str, str] | None = None,
    even_if_failed: bool = False,
) -> int:
    """Queue a script to run `after` other jobs. `secrets` are variables that no file may hold."""
    kind = "afterany" if even_if_failed else "afterok"
    dependency = [f"--dependency={kind}:{':'.join(map(str, after))}"] if after else []
    # No retry: a request that timed out may have queued the job.
    answer = _sbatch(script, ["--parsable", *dependency], secrets or {})
    ids = re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)  # a site's wrapper may add lines
    if not ids:
        raise SlurmError(f"sbatch gave no job id, but {answer!r}; look for the job with squeue")
    return int(ids[-1])


def queue(cluster: str | None = None) -> list[Queued]:
    """This user's jobs that have not ended, in whatever state."""
    options = ["--me", "--all", "--noheader", "--format=%F|%T|%r|%L|%E|%j"]
    listing = _ask("squeue", cluster, options)
    jobs = []
    for line in listing.split("\n"):
        fields = line.split("|", 5)
        if len(fields) == 6 and fields[0].isdecimal():  # a name can hold a line break
            job_id, state, reason, left, dependency, name = fields
            waits_for = frozenset(map(int, re.findall(r":(\d+)", dependency)))
            jobs.append(Queued(int(job_id), state, reason, left, waits_for, name))
    return jobs


def settled_queue(endings: tuple[str, ...], cluster: str | None) -> list[Queued]:
    """The jobs whose names have these endings, once none is COMPLETING and may yet requeue."""
    deadline = time.monotonic() + _COMPLETING_SECONDS
    while True:
        jobs = [job for job in queue(cluster) if job.name.endswith(endings)]
        ending = [job.id for job in jobs if job.state == "COMPLETING"]
        if not ending:
            return jobs
        if time.monotonic() > deadline:
            raise SlurmError(f"job {ending[0]} is still COMPLETING; try again when it has ended")
        time.sleep(1)


def wait(job_id: int, cluster: str | None) -> None:
    """Return when a job has ended. Its controller may be away for some minutes."""
    answered = time.monotonic()
    while True:
        try:
            if all(job.id != job_id for job in queue(cluster)):
                return
            answered = time.monotonic()
        except SlurmError:
            if time.monotonic() > answered + _OUTAGE_SECONDS:
                raise
        time.sleep(2)


def cancel(job_ids: Collection[int], cluster: str | None) -> None:
    if job_ids:  # --quiet: a job may have just ended
        _ask("scancel", cluster, ["--quiet", *map(str, job_ids)])


def signals_every_process(cluster: str | None) -> bool:
    """Whether Slurm signals all of a task's processes, and not only its first.

    `SignalChildrenProcesses` makes it do so too, but scontrol does not show that.
    """
    return "proctrack/linuxproc" in _ask("scontrol", cluster, ["show", "config"])


def default_memory_is_whole_node(cluster: str | None) -> bool:
    """Whether a job that asks for no memory holds all of its node's."""
    config = _ask("scontrol", cluster, ["show", "config"], patient=False)
    rules = (r"^DefMemPerNode *= UNLIMITED", r"^SelectTypeParameters *=.*MEMORY")
    return all(re.search(rule, config, re.MULTILINE) for rule in rules)


def memory_per_gpu(cluster: str | None, partitions: str | None, gpu_type: str | None) -> int | None:
    """A GPU's share of its node's memory, in MiB: the least of those that a job could get."""
    listing = _ask("scontrol", cluster, ["--oneliner", "show", "nodes"], patient=False)
    shares = []
    for line in listing.splitlines():
        node = dict(re.findall(r"(\w+)=(\S*)", line))
        gpus = re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)(?=[,(]|$)", node.get("Gres", ""))
        if partitions and set(partitions.split(",")).isdisjoint(
            node.get("Partitions", "").split(",")
        ):
            continue
        if any(int(count) and gpu_type in (None, kind) for kind, count in gpus):
            memory = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
            shares.append(memory // sum(int(count) for _, count in gpus))
    return min(filter(None, shares), default=None)


def _all_nodes_work(cluster: str | None) -> bool:
    """Whether Slurm shows its nodes, and none is down or drained."""
    try:
        listing = _ask("sinfo", cluster, ["--all", "--noheader", "--format=state=%T"])
    except SlurmError:
        return False
    states = set(re.findall(r"state=(\S+)", listing))
    return bool(states) and states <= {"idle", "mixed", "allocated", "completing"}


def _ask(program: str, cluster: str | None, options: list[str], patient: bool = True) -> str:
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *options]
    return _retrying(lambda: _call(command)) if patient else _call(command)


def _retrying(call: Callable[[], str]) -> str:
    for pause in _PAUSES:
        try:
            return call()
        except SlurmError as error:
            if not _NO_ANSWER.search(str(error)):
                raise
        time.sleep(pause)
    return call()


def _sbatch(script: str, options: list[str], variables: Mapping[str, str]) -> str:
    defaults = {
        name: os.environ[name]
        for option in _DEFAULTS
        if (name := f"SBATCH_{option.upper()}") in os.environ
        and f"\n#SBATCH --{option}=" not in script
    }
    return _call(["sbatch", *options], script, defaults | dict(variables))


def _call(command: list[str], text: str = "", variables: Mapping[str, str] | None = None) -> str:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _FINDS_THE_CLUSTER or not _DROPPED.fullmatch(name)
    }
    try:
        result = subprocess.run(
            command, input=text.encode(), env=kept | dict(variables or {}), capture_output=True
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH; run this on a Slurm login node") from None
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        said = "; ".join(line.removeprefix(f"{command[0]}: ") for line in lines if line.strip())
        raise SlurmError(f"{command[0]} failed: {said or f'exit status {result.returncode}'}")
    return result.stdout.decode(errors="replace")
