"""A stage as a Slurm job, on a given site."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.jobs import Train
from pretrain.pipeline.stages import Stage
from slurm_helpers.job import Container, Job, Shell

from .freezing import CONFIG
from .record import owner_key
from .site import SiteProfile, mebibytes

# Compilers lock their caches, and many nodes on one shared folder would wait or collide.
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "MPLCONFIGDIR")


def job_name(stage: Stage) -> str:
    """Name a job. It ends in its owner's key, so the queue alone tells which are a folder's."""
    kind = stage.label.partition("-")[0]
    label = re.sub(r"[^\w.=+-]+", "_", stage.owner.name, flags=re.ASCII)[:40]
    return "-".join(filter(None, (kind, label, stage.recipe[:8], owner_key(stage.owner))))


def slurm_job(
    stage: Stage,
    site: SiteProfile,
    ranks: int,
    archive: Path,
    folders: Sequence[Path],
    command: Sequence[str] = (),
) -> Job:
    """The job that runs a stage from the code in `archive`, and keeps its log beside that.

    `folders` are those that it must see. `command` replaces what follows `python -m`.
    """
    site, secrets = site.split_secrets()
    python = site.python or ("python3" if site.container.image else sys.executable)
    part = ["--part", Shell(f"$SLURM_ARRAY_TASK_ID/{stage.parts}")] if stage.parts > 1 else []
    on_cpus, container = stage.needs == "cpus", None
    if site.container.runtime and site.container.image:
        mounts = [*site.container.mounts, *_outermost(folders)]
        gpus = site.gpus_per_node > 0 and not on_cpus
        container = Container(site.container.runtime, site.container.image, mounts, gpus)

    environment = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"} if site.offline else {}
    task_environment = {"PYTHONPATH": Shell("$PWD${PYTHONPATH:+:$PYTHONPATH}")}
    task_environment["OMP_NUM_THREADS"] = Shell("${SLURM_CPUS_PER_TASK:-1}")
    task_environment |= {name: Shell(f"$PWD/.cache/{name.lower()}") for name in _CACHES}
    limit = (site.cpu.time if on_cpus else None) or site.time
    tasks = ranks if stage.needs == "ranks" else 1
    if not on_cpus:
        site = _for_share_of_node(site, _tasks_per_node(site, tasks), stage.needs == "ranks")
    options = {"time": limit, **(_on_cpus(site) if on_cpus else _on_devices(site))}
    stated = site.environment | secrets
    return Job(
        name=job_name(stage),
        command=[python, "-m", *(command or _command(stage)), *part],
        files=archive.parent / stage.label,
        options=[
            *(f"--{name}={value}" for name, value in options.items() if value is not None),
            *(["--nodes=1", "--ntasks=1"] if on_cpus else _placement(site, tasks)),
            *(site.cpu.options if on_cpus else site.options),
        ],
        cluster=site.cluster,
        array=stage.parts if stage.parts > 1 else None,
        setup=site.setup,
        environment=environment | site.environment,
        secrets=secrets,
        container=container,
        archive=archive,
        task_environment={k: v for k, v in task_environment.items() if k not in stated},
        warning=site.warning(limit),
        retries=site.retries,
        progress=stage.progress,
    )


def _command(stage: Stage) -> list[str]:
    """The stage as a command line, in a folder with the frozen config and `stage_files`."""
    if isinstance(stage.job, Train):
        return ["pretrain", "train", CONFIG, *stage.job.steering.flags()]
    return ["pretrain", "stage", f"{stage.label}.json"]


def _on_cpus(site: SiteProfile) -> dict[str, object]:
    names = {x: getattr(site.cpu, x) or getattr(site, x) for x in ("account", "partition", "qos")}
    return names | {"cpus-per-task": site.cpu.cpus, "mem": site.cpu.memory}


def _on_devices(site: SiteProfile) -> dict[str, object]:
    names = {name: getattr(site, name) for name in ("account", "partition", "qos")}
    return names | {"cpus-per-task": site.cpus_per_task, "mem": site.memory}


def _for_share_of_node(site: SiteProfile, gpus: int, trains: bool) -> SiteProfile:
    """The profile for a job with `gpus` on each node, such that others can use the rest."""
    if not site.can_share_nodes or gpus == site.gpus_per_node:
        return site
    stated, share = mebibytes(site.memory or "0"), gpus * mebibytes(site.memory_per_gpu or "0")
    memory = site.memory if stated else None  # a stated figure was chosen for the training
    if share and not (stated and (trains or stated <= share)):
        memory = f"{share}M"
    # `--exclusive=user` and `=mcs` stay: they let a user's jobs share a node.
    options = [x for x in site.options if not re.fullmatch("--exclu(s|si|siv|sive)", x)]
    return site.model_copy(update={"memory": memory, "options": options})


def _tasks_per_node(site: SiteProfile, tasks: int) -> int:
    most = max(1, min(site.gpus_per_node or tasks, tasks // site.least_nodes))
    return max(n for n in range(1, most + 1) if tasks % n == 0)


def _placement(site: SiteProfile, tasks: int) -> Iterator[str]:
    """Options that give each node as many ranks, in blocks, so a tensor group shares a node."""
    yield f"--ntasks={tasks}"
    if not site.gpus_per_node and site.least_nodes == 1:
        return
    per_node = _tasks_per_node(site, tasks)
    yield from (f"--nodes={tasks // per_node}", f"--ntasks-per-node={per_node}")
    gpus = f"{site.gpu_type}:{per_node}" if site.gpu_type else per_node
    if site.gpus_per_node and site.gpu_request != "none":
        yield f"--gres=gpu:{gpus}" if site.gpu_request == "gres" else f"--gpus-per-node={gpus}"


def _outermost(folders: Sequence[Path]) -> list[str]:
    """The fewest folders that exist already and hold all of `folders`."""
    existing = {next(x for x in (path, *path.parents) if x.is_dir()) for path in folders}
    return sorted(
        str(x) for x in existing if x.parents and not existing & set(x.parents) - {Path("/")}
    )
