import argparse
import os
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=_named_path,
        metavar="[NAME=]RUN",
        help="a run, a sweep, or an evaluation's folder, with any name to show it under",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), help="default: report.html"
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="RUN",
        help="the folder or name of the run to compare with; default: plain RoPE, or the first",
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.jobs import Report

    Report.from_flags(options.runs, out=options.out, baseline=options.baseline).run()


def _named_path(text: str) -> tuple[str | None, str]:
    """Split `NAME=PATH`. Both may hold `=`, as a sweep's folders do: take the longest real path."""
    splits = [(text[:n], text[n + 1 :]) for n, letter in enumerate(text) if letter == "="]
    for name, path in [(None, text), *splits]:
        if os.path.isdir(path := os.path.expanduser(path)):  # noqa: PTH112  # never raises
            return name, str(Path(path))  # so that `run` and `./run/` are one
    return None, text
