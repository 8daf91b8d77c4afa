import argparse
import sys
from pathlib import Path

from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", type=Path, help="a run's folder, or a sweep's")
    parser.add_argument(
        "--uri", help="MLflow's tracking URI (default: MLFLOW_TRACKING_URI, else the run's own)"
    )
    parser.add_argument(
        "--experiment",
        metavar="NAME",
        help="MLflow's experiment (default: the run's tracking.experiment)",
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.runs.folder import IDENTITY
    from pretrain.slurm.record import runs_in
    from pretrain.tracking.store import StoreError

    runs, failures = runs_in(options.run_dir), 0
    if runs == [options.run_dir]:
        return _sync(options.run_dir, options)
    for run_dir in runs:
        print(run_dir, flush=True)
        if not (run_dir / IDENTITY).exists():
            print("It has not begun to train.")
            continue
        try:
            _sync(run_dir, options)
        except StoreError:  # the other runs would only wait for the same failure
            raise
        except UserError as error:
            print(error, file=sys.stderr)
            failures += 1
    if failures:
        raise UserError(f"{failures:,} of the {len(runs):,} runs were not uploaded, as said above")


def _sync(run_dir: Path, options: argparse.Namespace) -> None:
    from pretrain.tracking.upload import sync

    done = sync(run_dir, options.uri, options.experiment)
    if done.damaged_lines:
        print(f"Left out {done.damaged_lines:,} damaged lines of metrics.jsonl.", file=sys.stderr)
    print(
        f"Sent {done.values:,} values to {done.uri}. "
        f"Run {done.run_id} is {done.status}, at step {done.step or 0:,}."
    )
