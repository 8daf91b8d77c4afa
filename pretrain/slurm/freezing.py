"""Freeze the code and the config in one archive, so that a queued job runs what was submitted."""

import gzip
import hashlib
import importlib.util
import io
import json
import os
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import yaml

from data_prep.atomic import atomic_file
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.files import shipped
from pretrain.config.task_names import own_task, task_label, task_source
from pretrain.jobs import Evaluate, Train
from pretrain.pipeline.stages import Stage
from pretrain.runs.code_version import code_version
from pretrain.runs.folder import IDENTITY, read_record
from pretrain.tracking.address import (
    OFF,
    URI_VARIABLE,
    choose_address,
    default_address,
    sqlite_address,
)
from pretrain.tracking.store import sqlite_path

CONFIG = "config.yaml"
_PACKAGES = ("pretrain", "data_prep", "decay_attention", "slurm_helpers")


class Frozen(NamedTuple):
    files: dict[str, bytes]  # the config, and any class or task of the user's
    secrets: dict[str, str]  # variables that no file may hold

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self.files).encode()).hexdigest()[:16]


def freeze_config(config: Config) -> Frozen:
    """The config and the user's files, as a job finds them in its working folder."""
    evaluation, files = freeze_tasks(config.evaluation)
    settings, secrets = config.model_copy(update={"evaluation": evaluation}).record(), {}
    for key, (path, name) in config.model.user_classes.items():
        files[f"{key}/{path.name}"] = path.read_bytes()
        settings["model"][key] = f"{key}/{path.name}:{name}"

    address = choose_address(config.run_dir, config.tracking.uri)
    if address is None:
        settings["tracking"]["uri"] = OFF
    elif address != default_address(config.run_dir):
        # The login stays inside the URI, so that it cannot go to a server that replaces this one.
        uri = config.tracking.uri or os.environ[URI_VARIABLE]
        query = "".join(address.uri.partition("?")[1:])
        if store := sqlite_path(address):  # the job works in another folder
            uri = sqlite_address(store).uri + query
        if store and not query:
            settings["tracking"]["uri"] = uri
        else:
            secrets = {URI_VARIABLE: uri}
    return Frozen(files | {CONFIG: yaml.safe_dump(settings, sort_keys=False).encode()}, secrets)


def sqlite_stores(run_dir: Path, *uris: str | None) -> list[Path]:
    """The files that a run's jobs may log to: those of `uris`, and the one that it last used."""
    if (run_dir / IDENTITY).exists() and (used := read_record(run_dir).tracking_uri):
        uris += (used,)
    addresses = filter(None, (choose_address(run_dir, uri) for uri in uris))
    return list(filter(None, map(sqlite_path, addresses)))


def freeze_tasks(settings: EvaluationConfig) -> tuple[EvaluationConfig, dict[str, bytes]]:
    """The user's own tasks as files for a job's folder, and the settings that name those."""
    tasks, files = [], {}
    for text in settings.tasks:
        if own := own_task(text):
            source = task_source(own.path)
            # Another evaluation of the run may have another file of that name.
            folder = f"task-{own.digest()[:8]}"
            files[f"{folder}/{own.path.name}"] = source
        tasks.append(f"{folder}/{task_label(own.name, own.mode)}" if own else text)
    return settings.model_copy(update={"tasks": tasks}), files


def stage_files(stages: Iterable[Stage]) -> dict[str, bytes]:
    """Each stage's job as JSON, and the user's tasks that they name. Training reads `CONFIG`."""
    files: dict[str, bytes] = {}
    for label, job, *_ in stages:
        if isinstance(job, Evaluate):
            settings, tasks = freeze_tasks(job.settings)
            job, files = job.model_copy(update={"settings": settings}), files | tasks
        if not isinstance(job, Train):
            files[f"{label}.json"] = job.model_dump_json(indent=1).encode()
    return files


def write_archive(folder: Path, files: dict[str, bytes]) -> Path:
    """Pack our code with `files`. The name is a digest, so a queued job's is never replaced."""
    files = files | {"code_version.json": json.dumps(code_version()).encode()}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for path in root.rglob("*"):
            place = path.relative_to(root.parent)
            # A hidden file, such as `.env` or an editor's copy, is not code and may hold a secret.
            if path.is_file() and not any(x.startswith((".", "__pycache__")) for x in place.parts):
                files[str(place)] = path.read_bytes()
    files |= {f"pretrain/configs/{x.name}": x.read_bytes() for x in shipped().values()}

    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 10**9
            archive.addfile(member, io.BytesIO(data))
    target = folder / f"frozen-{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.tar.gz"
    if not target.exists():
        with atomic_file(target) as file:
            file.write(gzip.compress(content.getvalue(), 1, mtime=0))  # a sweep packs many
    return target
