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
    from pretrain.report.report import write_report

    folder = write_report(options.runs, options.out, options.baseline)
    print(f"Wrote {options.out}. Its figures and tables are also in {folder}.")
