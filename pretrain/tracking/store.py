"""Open MLflow's client so that it is quiet, gives up soon, and leaks nothing."""

import contextlib
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.errors import UserError

from .address import Address, sqlite_address
from .destination import StoreError

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, a dead server blocks for four minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextlib.contextmanager
def connected(address: Address) -> Iterator[Any]:
    """Yield an `MlflowClient`. It takes settings only from the environment, at each request."""
    before, silenced = dict(os.environ), logging.root.manager.disable
    ours = address.environment | {"MLFLOW_TRACKING_URI": address.shown}
    os.environ.update(_DEFAULTS | before | ours)
    logging.disable()  # its warnings may quote a database's URI
    try:
        from mlflow import MlflowClient

        if (path := sqlite_path(address)) and not path.exists():
            _create_store(path)
        yield MlflowClient(address.uri)
    except UserError:
        raise
    except Exception as error:
        raise StoreError(f"{address.shown}: {address.explain(error)}") from None
    finally:
        logging.disable(silenced)
        for name in _DEFAULTS | ours:
            del os.environ[name]
        os.environ.update(before)


def sqlite_path(address: Address) -> Path | None:
    if not address.uri.startswith("sqlite:///"):
        return None
    from sqlalchemy import make_url

    name = make_url(address.uri).database
    return Path(name).absolute() if name else None


def _create_store(path: Path) -> None:
    """Create a SQLite store atomically: one that is left half made never opens again."""
    from mlflow import MlflowClient

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with tempfile.TemporaryDirectory(prefix="mlflow-") as folder:
        made = Path(folder, "mlflow.db")
        MlflowClient(sqlite_address(made).uri).search_experiments()
        shutil.copyfile(made, partial)
    try:
        os.link(partial, path)  # unlike a rename, it spares a store that another has just made
    except OSError:
        if not path.exists():  # a file system without links
            partial.rename(path)
    partial.unlink(missing_ok=True)
