"""Keep a run's results in its own folder, for reports, MLflow and TensorBoard."""

import contextlib
import sys
import time
from pathlib import Path

from pretrain.errors import UserError
from pretrain.runs.evaluations import EVALUATIONS, EVALUATIONS_LOCK, variant, without_cost
from pretrain.runs.lock import locked_in_turn
from pretrain.runs.metrics import TIME
from pretrain.runs.rows import Row, append_rows, read_rows
from pretrain.tracking.choosing import destination_named, used_destinations
from pretrain.tracking.upload import sync


def publish(run_dir: Path, results: list[Row]) -> None:
    """Add the new results to the run, and upload them. Failures only warn: `--out` has them."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked_in_turn(run_dir / EVALUATIONS_LOCK))
            path, now = run_dir / EVALUATIONS, {TIME: round(time.time(), 3)}
            latest = {_key(row): _content(row | now) for row in read_rows(path)}
            new = (x for x in results if latest.get(_key(x)) != _content(x | now))
            append_rows(path, (x | now for x in new))
            destinations = list(used_destinations(run_dir))
        except (OSError, UserError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            print(f"The results are not added to {run_dir}: {cause}", file=sys.stderr)
            return
        for name, uri in destinations:
            try:
                sync(destination_named(name, run_dir, uri))
            except UserError as error:
                print(f"The results are not uploaded yet: {error}", file=sys.stderr)


def _content(row: Row) -> Row:
    """What makes a result new. Costs differ on every run, so only a first one does."""
    return without_cost(row) | {"cost": bool(row.get("cost"))}


def _key(row: Row) -> tuple[object, ...]:
    return row["step"], row["task"], row["length"], variant(row)
