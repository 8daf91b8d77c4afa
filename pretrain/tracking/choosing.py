"""Choose the destinations of a run: while it trains, for `pretrain sync`, and for new scores."""

from collections.abc import Iterator
from pathlib import Path

from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.runs.folder import read_record

from .address import OFF, choose_address, default_address
from .destination import Destination
from .store import sqlite_path
from .to_mlflow import MLflow
from .to_tensorboard import TensorBoard

# The key `tracking.NAME` turns each on. MLflow is on unless its URI is `off`.
OPTIONAL: dict[str, type[Destination]] = {"tensorboard": TensorBoard}


def training_destinations(config: Config) -> list[Destination]:
    """Those that the config turns on. Raises `UserError` for a bad URI or a missing library."""
    run_dir, address = config.run_dir, choose_address(config.run_dir, config.tracking.uri)
    chosen = [kind(run_dir) for name, kind in OPTIONAL.items() if getattr(config.tracking, name)]
    return [*chosen, MLflow(run_dir, address)] if address else chosen


def _enabled_names(run_dir: Path) -> list[str]:
    """The names in `OPTIONAL` that the run's last start turned on."""
    settings = read_record(run_dir).parameters()
    return [name for name in OPTIONAL if settings.get(f"tracking.{name}") == "True"]


def names_to_sync(run_dir: Path, only: str | None, uri: str | None) -> list[str]:
    """`only`, or else those that the run turned on, and MLflow unless it is off beside them."""
    if only:
        return [only]
    names = _enabled_names(run_dir)
    return names if names and not choose_address(run_dir, uri) else [*names, "mlflow"]


def destination_named(
    name: str, run_dir: Path, uri: str | None = None, experiment: str | None = None
) -> Destination:
    """Build a destination for `pretrain sync`. docs/tracking.md gives MLflow's defaults."""
    if name in OPTIONAL:
        return OPTIONAL[name](run_dir)
    if address := choose_address(run_dir, uri, read_record(run_dir).tracking_uri):
        return MLflow(run_dir, address, experiment)
    raise UserError(f"the tracking URI is `{OFF}`; give another with --uri")


def used_destinations(run_dir: Path) -> Iterator[tuple[str, str | None]]:
    """The name and URI of each that training used, even if MLFLOW_TRACKING_URI has changed."""
    yield from ((name, None) for name in _enabled_names(run_dir))
    used, current = read_record(run_dir).tracking_uri, choose_address(run_dir, None)
    if current and used:
        yield "mlflow", None if current.shown == used else used  # the variable has credentials too
    elif current and (path := sqlite_path(own := default_address(run_dir))) and path.exists():
        yield "mlflow", own.uri
