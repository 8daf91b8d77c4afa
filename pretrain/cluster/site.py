"""A site profile: all that differs between clusters."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pretrain.config.files import shipped
from pretrain.config.parsing import read_settings
from pretrain.config.section import Count, Natural, Section
from pretrain.errors import UserError


def seconds(limit: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not re.fullmatch(r"(\d{1,4}-)?\d{1,7}(:\d{1,2}){0,2}", limit):
        raise ValueError("should be minutes, H:MM:SS or D-HH:MM:SS")
    days, _, clock = limit.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _time_limit(text: str) -> str:
    if seconds(text) == 0:
        raise ValueError("should be above 0")
    return text


def _memory(text: str) -> str:
    if not re.fullmatch(r"\d+[KMGT]?B?", text, re.IGNORECASE):
        raise ValueError("should be a whole number and a unit, such as 64G")
    return text.upper().removesuffix("B")


def _is_one(clusters: str) -> bool:
    return clusters.lower() not in ("", "all") and "," not in clusters


def _one_cluster(text: str) -> str:
    if not _is_one(text):
        raise ValueError("should name one cluster, since a job cannot wait for one on another")
    return text


def _program(text: str) -> str:
    """Jobs work in another folder."""
    return str(Path(os.path.expanduser(text)).absolute()) if "/" in text else text


TimeLimit = Annotated[str, AfterValidator(_time_limit)]
Memory = Annotated[str, AfterValidator(_memory)]


class ContainerProfile(Section):
    runtime: Literal["apptainer", "pyxis"] | None = None
    """What runs the image."""
    image: str | None = None
    """It needs this project's dependencies. The project itself comes with the job."""
    mounts: list[str] = []
    """`PATH` or `OUTSIDE:INSIDE`. The config's own folders are mounted anyway."""

    @model_validator(mode="after")
    def _both(self) -> Self:
        if bool(self.runtime) != bool(self.image):
            raise ValueError("give both container.runtime and container.image, or neither")
        return self


class CpuProfile(Section):
    partition: str | None = None
    """For the jobs that need no GPU: prepare, export and report. Default: `partition`."""
    account: str | None = None
    """For those jobs. Default: `account`."""
    qos: str | None = None
    """For those jobs. Default: `qos`."""
    cpus: Count | None = None
    """For each of those jobs."""
    memory: Memory | None = None
    """For each of those jobs."""
    time: TimeLimit | None = None
    """For each of those jobs. Default: `time`."""
    options: list[str] = []
    """More sbatch options for those jobs."""


class SiteProfile(Section):
    cluster: Annotated[str, AfterValidator(_one_cluster)] | None = None
    """For all jobs, where a site has several. Default: `$SLURM_CLUSTERS`, or the login node's."""
    account: str | None = None
    """sbatch's `--account`."""
    partition: str | None = None
    """sbatch's `--partition`."""
    qos: str | None = None
    """sbatch's `--qos`."""
    gpus_per_node: Natural = 0
    """How many a node has. Each rank takes one."""
    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    """How to ask for them; `none` where a node comes with all of its GPUs."""
    gpu_type: str | None = None
    """As in `--gres=gpu:h100:8`."""
    least_nodes: Count = 1
    """Spread the ranks over at least this many nodes, if there are as many."""
    cpus_per_task: Count | None = None
    """For each rank."""
    memory: Memory | None = None
    """For each node; `0` is all of it."""
    time: TimeLimit | None = None
    """The limit of one start of a job. Training requeues itself until it is done."""
    save_seconds: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """How long before the limit to save. Default: 300, or a quarter of `time` if that is less."""
    retries: Natural = 3
    """The most requeues in a row that bring no new checkpoint."""
    array_size: Count = 16
    """The most jobs that share the preparation of a source, or an evaluation."""
    options: list[str] = []
    """More sbatch options for training and evaluation, as in `--constraint=ib`."""
    setup: list[str] = []
    """Shell lines that run first, such as `module load cuda`."""
    environment: dict[str, str] = {}
    """Variables for every job, such as NCCL's. They stay text; to expand a `$`, use `setup`."""
    python: Annotated[str, AfterValidator(_program)] | None = None
    """On the nodes. Default: the one that runs `submit`, or `python3` in a container."""
    offline: bool = False
    """The nodes have no internet, so all must have been staged by `pretrain fetch`."""
    container: ContainerProfile = ContainerProfile()
    cpu: CpuProfile = CpuProfile()

    @model_validator(mode="after")
    def _time_to_train(self) -> Self:
        # Slurm may send the warning a minute early.
        for key, limit in (("time", self.time), ("cpu.time", self.cpu.time)):
            if limit and self.warning(limit) + 60 >= seconds(limit):
                raise ValueError(f"{key} leaves nothing before the warning to save; raise it")
        return self

    @model_validator(mode="after")
    def _cluster_in_options(self) -> Self:
        """`status` and `cancel` must know of it, so it does not stay among the options."""
        for options in (self.options, self.cpu.options):
            for option in [x for x in options if re.match("--clusters?=", x)]:
                name = option.partition("=")[2]
                if self.cluster not in (None, name) or not _is_one(name):
                    raise ValueError(
                        f"{option}: a job cannot wait for one on another cluster; "
                        "remove that option, and name one for all jobs in `cluster`"
                    )
                self.cluster = name
                options.remove(option)
        return self

    def warning(self, limit: str | None) -> int:
        return self.save_seconds or (max(1, min(300, seconds(limit) // 4)) if limit else 300)


def load_site(name: str | Path | None) -> SiteProfile:
    """A file, or a shipped example's name. With none, Slurm's defaults."""
    site = SiteProfile() if name is None else _read_site(name)
    standing = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS")
    if standing and not site.cluster:
        if _is_one(standing):
            site.cluster = standing
        else:
            print(
                f"warning: your environment names several clusters ({standing}), and the jobs "
                "need one. They go to this machine's own; for another, set the site's `cluster`.",
                file=sys.stderr,
            )
    return site


def _read_site(name: str | Path) -> SiteProfile:
    path, examples = Path(os.path.expanduser(name)), shipped("sites")
    if not path.is_file() and str(name) not in examples:
        raise UserError(f"--site {name} is neither a file nor an example ({', '.join(examples)})")
    return read_settings(path if path.is_file() else examples[str(name)], SiteProfile)
