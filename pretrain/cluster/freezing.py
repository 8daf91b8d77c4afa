"""Freeze the code and the config in one archive, so that a queued job runs what was submitted."""

import gzip
import hashlib
import importlib.util
import io
import json
import tarfile
from pathlib import Path
from typing import NamedTuple

import yaml

from data_prep.atomic import atomic_file
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.files import shipped
from pretrain.config.task_names import own_task, task_label, task_source
from pretrain.runs.code_version import code_version
from pretrain.tracking.address import OFF, choose_address, default_address

CONFIG = "config.yaml"
_PACKAGES = ("pretrain", "data_prep", "decay_attention", "slurm_helpers")


class Frozen(NamedTuple):
    files: dict[str, bytes]  # the config, and any class or task of the user's
    secrets: dict[str, str]  # variables that no file may hold

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self.files).encode()).hexdigest()[:16]


def freeze_config(config: Config) -> Frozen:
    """For a job that works in a folder with these files."""
    evaluation, files = freeze_tasks(config.evaluation)
    settings, secrets = config.model_copy(update={"evaluation": evaluation}).record(), {}
    for key, (path, name) in config.model.user_classes.items():
        files[f"{key}/{path.name}"] = path.read_bytes()
        settings["model"][key] = f"{key}/{path.name}:{name}"

    address = choose_address(config.run_dir, config.tracking.uri)
    if address is None:
        settings["tracking"]["uri"] = OFF
    elif address.uri.startswith("sqlite:///"):
        if address != default_address(config.run_dir):
            place = Path(address.uri.removeprefix("sqlite:///")).absolute()
            settings["tracking"]["uri"] = f"sqlite:///{place}"
    else:
        secrets = address.environment | {"MLFLOW_TRACKING_URI": address.uri}
    return Frozen(files | {CONFIG: yaml.safe_dump(settings, sort_keys=False).encode()}, secrets)


def freeze_tasks(settings: EvaluationConfig) -> tuple[EvaluationConfig, dict[str, bytes]]:
    """The user's own tasks as files for a job's folder, and the settings that name those."""
    tasks, files = [], {}
    for text in settings.tasks:
        if own := own_task(text):
            source = task_source(own.path)
            # Another evaluation of the run may have another file of that name.
            folder = f"task-{hashlib.sha256(source).hexdigest()[:8]}"
            files[f"{folder}/{own.path.name}"] = source
        tasks.append(f"{folder}/{task_label(own.name, own.mode)}" if own else text)
    return settings.model_copy(update={"tasks": tasks}), files


def write_archive(folder: Path, files: dict[str, bytes]) -> Path:
    """It is named after its content, so one that a queued job needs is never replaced."""
    files = files | {"code_version.json": json.dumps(code_version()).encode()}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for path in root.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                files[str(path.relative_to(root.parent))] = path.read_bytes()
    files |= {f"pretrain/configs/{x.name}": x.read_bytes() for x in shipped().values()}

    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 10**9
            archive.addfile(member, io.BytesIO(data))
    target = folder / f"frozen-{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.tar.gz"
    if not target.exists():
        with atomic_file(target) as file:
            file.write(gzip.compress(content.getvalue(), mtime=0))
    return target
