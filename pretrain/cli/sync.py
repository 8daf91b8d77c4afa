import argparse
import sys
from pathlib import Path

from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", type=Path, help="a run's folder, or a sweep's")
    parser.add_argument(
        "--to",
        metavar="NAME",
        help="only this: mlflow or tensorboard (default: MLflow, and any that the run turned on)",
    )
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
    from pretrain.tracking.choosing import OPTIONAL, names_to_sync
    from pretrain.tracking.destination import StoreError

    if options.to not in (None, "mlflow", *OPTIONAL):
        raise UserError(f"--to {options.to}: choose one of mlflow, {', '.join(OPTIONAL)}")
    if options.to in OPTIONAL and (options.uri or options.experiment):
        raise UserError(f"--uri and --experiment are MLflow's; drop them, or --to {options.to}")
    runs, failures, down = runs_in(options.run_dir), 0, dict[str, str]()
    is_sweep = runs != [options.run_dir]
    for run_dir in runs:
        if is_sweep:
            print(run_dir, flush=True)
            if not (run_dir / IDENTITY).exists():
                print("It has not begun to train.")
                continue
        try:
            for name in names_to_sync(run_dir, options.to, options.uri):
                try:
                    if name not in down:  # the other runs would only wait for the same failure
                        _sync(name, run_dir, options)
                except StoreError as error:
                    other = ", or give another --uri or --experiment," * (name == "mlflow")
                    down[name] = f"cannot upload to {error}. Mend that{other} and sync again"
        except UserError as error:
            if not is_sweep:
                raise
            print(error, file=sys.stderr)
            failures += 1
    if down:
        raise UserError(f"{'; '.join(down.values())}: it goes on where it stopped")
    if failures:
        raise UserError(f"{failures:,} of the {len(runs):,} runs were not uploaded, as said above")


def _sync(name: str, run_dir: Path, options: argparse.Namespace) -> None:
    from pretrain.tracking.choosing import destination_named
    from pretrain.tracking.upload import sync

    done = sync(destination := destination_named(name, run_dir, options.uri, options.experiment))
    if done.damaged_lines:
        print(f"Left out {done.damaged_lines:,} damaged lines of metrics.jsonl.", file=sys.stderr)
    print(
        f"Sent {done.values:,} values to {destination.place}. "
        f"Run {done.run_id} is {done.status}, at step {done.step or 0:,}."
    )
