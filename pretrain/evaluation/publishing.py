"""Keep a run's results in its own folder, for reports and for MLflow."""

import contextlib
import sys
import time
from pathlib import Path

from pretrain.errors import UserError
from pretrain.runs.evaluations import EVALUATIONS, EVALUATIONS_LOCK, variant
from pretrain.runs.folder import read_record
from pretrain.runs.lock import locked_in_turn
from pretrain.runs.metrics import TIME
from pretrain.runs.rows import Row, append_rows, read_rows
from pretrain.tracking.address import choose_address, default_address
from pretrain.tracking.store import sqlite_path
from pretrain.tracking.upload import sync


def publish(run_dir: Path, results: list[Row]) -> None:
    """A read-only run, or an MLflow that is down, only warns: the results are in `--out`."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked_in_turn(run_dir / EVALUATIONS_LOCK))
            path, now = run_dir / EVALUATIONS, {TIME: round(time.time(), 3)}
            latest = {_place(row): row | now for row in read_rows(path)}
            append_rows(path, (x | now for x in results if latest.get(_place(x)) != x | now))
        except (OSError, UserError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            print(f"The results are not added to {run_dir}: {cause}", file=sys.stderr)
            return
        try:
            _upload(run_dir)
        except UserError as error:
            print(f"The results are not in MLflow yet: {error}", file=sys.stderr)


def _upload(run_dir: Path) -> None:
    """Upload to the store that training used, even if MLFLOW_TRACKING_URI has changed since."""
    used, current = read_record(run_dir).tracking_uri, choose_address(run_dir, None)
    if current is None:  # it is `off`
        return
    if used:
        sync(run_dir, None if current.shown == used else used)  # the variable has credentials too
    elif (path := sqlite_path(own := default_address(run_dir))) and path.exists():
        sync(run_dir, own.uri)


def _place(row: Row) -> tuple[object, ...]:
    return row["step"], row["task"], row["length"], variant(row)
