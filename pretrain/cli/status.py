import argparse
import functools
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", type=Path, help="a run's folder, or a sweep's")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each run")


def run(options: argparse.Namespace) -> None:
    from pretrain.slurm.record import Submission, runs_in
    from pretrain.slurm.status import describe, describe_sweep, run_status
    from slurm_helpers import commands

    folder, queue_of = options.run_dir, functools.cache(commands.queue)  # one squeue for all
    runs = {x: run_status(x, queue_of) for x in runs_in(folder)}
    has_own_jobs = folder not in runs and Submission.load(folder).stages
    own = run_status(folder, queue_of).stages if has_own_jobs else []
    if not options.json:
        lines = describe(runs[folder]) if folder in runs else describe_sweep(runs, own)
        print(folder, *lines, sep="\n")
        return
    # A line is always a run's, so the sweep's own job is a field of each.
    sweep = next(({"sweep_report": x._asdict()} for x in own if x.label == "report"), {})
    for run_dir, status in runs.items():
        stages = [stage._asdict() for stage in status.stages]
        print(json.dumps({"run_dir": str(run_dir), **status._asdict(), "stages": stages} | sweep))
