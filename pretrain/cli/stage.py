import argparse
from pathlib import Path

from pretrain.cli.arguments import add_part


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a stage's job")
    parser.add_argument("--step", type=int, metavar="N", help="one that evaluation.every asked for")
    add_part(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.jobs import Evaluate, read_job

    job = read_job(options.file).model_copy(update={"part": options.part})
    options.command = job.command  # so that an error names what the user knows
    if isinstance(job, Evaluate) and options.step is not None:
        from pretrain.evaluation.live.steps import evaluate_step

        return evaluate_step(job.at(options.step))
    job.run()
