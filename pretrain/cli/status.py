import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", type=Path, help="a run's folder, or a sweep's")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each run")


def run(options: argparse.Namespace) -> None:
    from pretrain.slurm.record import job_owners, runs_in
    from pretrain.slurm.status import describe, run_status

    runs = runs_in(options.run_dir)
    statuses = {folder: run_status(folder) for folder in job_owners(options.run_dir)}
    if not options.json:
        blocks = ("\n".join([str(x), *describe(status)]) for x, status in statuses.items())
        print(*blocks, sep="\n\n")
        return
    # A line is always a run's, so the sweep's own job is a field of each.
    own = [status.stages[0]._asdict() for x, status in statuses.items() if x not in runs]
    sweep = {"sweep_report": own[0]} if own else {}
    for run_dir in runs:
        status = statuses[run_dir]
        stages = [stage._asdict() for stage in status.stages]
        print(json.dumps({"run_dir": str(run_dir), **status._asdict(), "stages": stages} | sweep))
