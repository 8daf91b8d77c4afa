import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", type=Path, help="a run's folder, or a sweep's")


def run(options: argparse.Namespace) -> None:
    from pretrain.slurm.cancel import cancel

    ended = cancel(options.run_dir)
    for job in ended:
        print(f"Cancelled job {job.id} ({job.name}).")
    if not ended:
        print(f"{options.run_dir} has no job in the queue.")
