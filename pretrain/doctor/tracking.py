"""Whether the run's MLflow store answers. It creates nothing there."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from pretrain.config import Config
from pretrain.tracking.address import Address, choose_address, default_address
from pretrain.tracking.choosing import training_destinations
from pretrain.tracking.destination import StoreError
from pretrain.tracking.store import connected, sqlite_path

from .finding import Finding

_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "weka", "panfs")
_OFFLINE = "or train with tracking.uri=off and upload later with `pretrain sync RUN --uri URI`"


def check(config: Config) -> Iterator[Finding]:
    training_destinations(config)  # refuses one whose library is missing
    address = choose_address(config.run_dir, config.tracking.uri)
    if address is None:
        yield Finding("skip", "MLflow is off")
        return
    try:
        yield _ask(address, config.tracking.experiment)
    except StoreError as error:
        yield Finding(
            "FAIL",
            str(error),
            f"start the server, correct tracking.uri or its credentials, {_OFFLINE}",
        )
    path = sqlite_path(address)
    if path and address != default_address(config.run_dir) and (kind := _shared_kind(path)):
        yield Finding(
            "warn",
            f"{path} is on {kind}, where jobs that share a SQLite file can damage it",
            f"use an MLflow server, {_OFFLINE}",
        )


def _ask(address: Address, experiment: str) -> Finding:
    """Return a finding on whether the store answers, and whether the experiment can be used."""
    if address.uri.partition(":")[0] == "databricks" and not experiment.startswith("/"):
        remedy = f"set tracking.experiment=/Shared/{experiment}, or another path in the workspace"
        return Finding("FAIL", "Databricks names an experiment by an absolute path", remedy)
    if path := sqlite_path(address):
        existing = next(x for x in (path, *path.parents) if os.path.lexists(x))
        if not os.access(existing, os.W_OK) or existing.is_dir() == (existing == path):
            remedy = "choose another tracking.uri or run_dir"
            return Finding("FAIL", f"cannot write a store at {existing}", remedy)
        if existing != path:
            with tempfile.TemporaryDirectory() as folder, connected(default_address(Path(folder))):
                return Finding("ok", f"a trial store works; the run will make {path}")
    with connected(address) as client:
        found = client.get_experiment_by_name(experiment)
        if found is None:  # any web server can answer "not found"
            client.search_experiments(max_results=1)
    if found is not None and found.lifecycle_stage != "active":
        remedy = "restore it in MLflow, or set another tracking.experiment"
        return Finding("FAIL", f"the experiment {experiment} is deleted", remedy)
    return Finding("ok", f"{address.shown} answers")


def _shared_kind(path: Path) -> str | None:
    """The type of the path's file system, if it is one that nodes share."""
    mounts = {Path(x.mountpoint): x.fstype for x in psutil.disk_partitions(all=True)}
    kind = next((mounts[x] for x in path.resolve().parents if x in mounts), "")
    return kind if any(name in kind for name in _SHARED) else None
