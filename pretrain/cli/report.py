import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run, a sweep, or an evaluation's folder",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), help="default: report.html"
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="RUN",
        help="the run, with its other seeds, to compare with; default: plain RoPE, or the first",
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.jobs import Report

    Report(runs=options.runs, out=options.out, baseline=options.baseline).run()
