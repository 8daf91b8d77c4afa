"""A site profile: all that differs between clusters."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from data_prep.sources.remote import shown
from pretrain.config.files import shipped
from pretrain.config.parsing import read_settings
from pretrain.config.redaction import may_be_secret, may_spell_secret
from pretrain.config.section import Count, Natural, Section
from pretrain.errors import UserError
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from slurm_helpers.job import CARRIER

_SECRET_SETUP = "SITE_SETUP"  # the variable for `setup` lines that may spell out a secret


def seconds(limit: str) -> int:
    """Read a time limit in any of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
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


def mebibytes(memory: str) -> int:
    """Convert a size such as `64G` to MiB, Slurm's default unit."""
    number, unit = (memory, "M") if memory.isdecimal() else (memory[:-1], memory[-1])
    return -(-int(number) * 1024 ** "KMGT".index(unit) // 1024)


def _is_one(clusters: str) -> bool:
    return clusters.lower() not in ("", "all") and "," not in clusters


def _one_cluster(text: str) -> str:
    if not _is_one(text):
        raise ValueError("should name one cluster, since a job cannot wait for one on another")
    return text


def _program(text: str) -> str:
    """Make a program's path absolute, since jobs work in another folder."""
    return str(Path(os.path.expanduser(text)).absolute()) if "/" in text else text


def _image(text: str) -> str:
    if shown(name := text.partition("@sha256:")[0]) != name:
        raise ValueError("has a password or a query, which scripts would show; pull it to a file")
    return text


TimeLimit = Annotated[str, AfterValidator(_time_limit)]
Memory = Annotated[str, AfterValidator(_memory)]


class ContainerProfile(Section):
    runtime: Literal["apptainer", "pyxis"] | None = None
    """What runs the image."""
    image: Annotated[str, AfterValidator(_image)] | None = None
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
    """For each node; `0` is all of it. A job on some of a node's GPUs gets their share."""
    memory_per_gpu: Memory | None = None
    """That share. Default: a node's memory divided by its GPUs, as Slurm reports them."""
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
        """Move `--clusters` from the options to `cluster`, which `status` and `cancel` need."""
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

    @model_validator(mode="after")
    def _memory_in_options(self) -> Self:
        """Move `--mem` from the options to `memory`, which a job on part of a node changes."""
        for option in [x for x in self.options if x.startswith("--mem=")]:
            with contextlib.suppress(ValueError):  # then Slurm judges it
                self.memory = _memory(option.partition("=")[2])
                self.options.remove(option)
        return self

    @property
    def can_share_nodes(self) -> bool:
        """Whether a job can ask for only some of a node's GPUs."""
        return self.gpus_per_node > 1 and self.gpu_request != "none"

    @property
    def has_memory_option(self) -> bool:
        """Whether `options` ask for memory in a way that Slurm refuses beside `--mem`."""
        return any(x.startswith("--mem-per-") for x in self.options)

    def split_secrets(self) -> tuple[Self, dict[str, str]]:
        """The profile as a file may hold it, and the variables that carry the rest to a job."""
        public = self.model_copy(deep=True)
        secrets = {k: v for k, v in self.environment.items() if may_be_secret(k, v)}
        public.environment = {k: v for k, v in self.environment.items() if k not in secrets}
        for options in (public.options, public.cpu.options):
            for number, option in enumerate(options):
                if option.startswith("--export="):
                    pairs = re.findall(r"[=,](\w+)=([^,]*)", option)
                    for name, value in (pair for pair in pairs if may_be_secret(*pair)):
                        options[number] = options[number].replace(f"{name}={value}", name)
                        if name not in public.environment:
                            secrets.setdefault(name, value)
        if may_spell_secret(setup := "\n".join(self.setup)):
            secrets[_SECRET_SETUP], public.setup = setup, [f'eval "${CARRIER}{_SECRET_SETUP}"']
        return public, secrets

    def warning(self, limit: str | None) -> int:
        """How many seconds before this time limit a job is told to save."""
        return self.save_seconds or (max(1, min(300, seconds(limit) // 4)) if limit else 300)


def load_site(name: str | Path | None) -> SiteProfile:
    """Read a profile from a file, or a shipped example by name. With none, Slurm's defaults."""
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
    if site.can_share_nodes and not (site.memory_per_gpu or site.has_memory_option):
        site.memory_per_gpu = _memory_per_gpu(site)
    return site


def _memory_per_gpu(site: SiteProfile) -> str | None:
    """Ask Slurm for one GPU's share of a node's memory. None if it does not tell, or need not."""
    with contextlib.suppress(SlurmError):  # a dry run needs no Slurm, and a site may hide its nodes
        if not site.memory and not commands.default_memory_is_whole_node(site.cluster):
            return None
        partition = site.partition or os.environ.get("SBATCH_PARTITION")
        if share := commands.memory_per_gpu(site.cluster, partition, site.gpu_type):
            return f"{share}M"
    if site.memory and not mebibytes(site.memory):
        print(
            "warning: Slurm does not tell how much memory the GPU nodes have, so a job on part of "
            "one gets Slurm's default; set the site's memory_per_gpu.",
            file=sys.stderr,
        )
    return None


def _read_site(name: str | Path) -> SiteProfile:
    path, examples = Path(os.path.expanduser(name)), shipped("sites")
    if not path.is_file() and str(name) not in examples:
        raise UserError(f"--site {name} is neither a file nor an example ({', '.join(examples)})")
    return read_settings(path if path.is_file() else examples[str(name)], SiteProfile)
