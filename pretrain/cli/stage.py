import argparse
from pathlib import Path

from pretrain.cli.arguments import add_part
from pretrain.cli.eval import run_evaluation
from pretrain.cli.notices import plain_warnings
from pretrain.cli.prepare import run_preparation
from pretrain.signals import catching_stops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a stage's settings")
    parser.add_argument("--step", type=int, metavar="N", help="one that evaluation.every asked for")
    add_part(parser)
    parser.set_defaults(devices=None)


def run(options: argparse.Namespace) -> int:
    from pretrain import jobs as kinds

    settings = kinds.read_stage_settings(options.file)
    if isinstance(settings, kinds.PrepareSettings):
        options.command = "prepare"  # so that an error names what the user knows
        run_preparation(settings.preparation(), None, options.part)
        return 0
    if isinstance(settings, kinds.ExportSettings):
        options.command = "export"
        _export(settings.run_dir, settings.step, settings.out)
        return 0
    options.command = "eval"
    work = settings.work if isinstance(settings, kinds.StepJobs) else settings
    with catching_stops():
        if isinstance(work, kinds.EvalCommand) or not work.evaluation.every or options.part:
            return run_evaluation(work.model, work.out, work.evaluation, options, **work.options)

        from pretrain.evaluation.live import steps as backlog
        from pretrain.runs.backlog import PendingEvaluation

        if options.step is not None:
            with plain_warnings():
                backlog.evaluate_step(work.at(options.step))
            return 0
        backlog.evaluate_pending(work, {}, but=work.step)  # so that the report has every step
        status = run_evaluation(work.model, work.out, work.evaluation, options, **work.options)
        if status == 0:
            PendingEvaluation(work.run_dir, work.step).close()
        return status


def _export(run_dir: Path, step: int, out: Path) -> None:
    from pretrain.hf.exporting.averaging import find_steps
    from pretrain.hf.exporting.cache import share_export
    from pretrain.hf.rescaling import Rescaling
    from pretrain.runs.pins import unpin

    share_export(find_steps(run_dir, [step], Rescaling())[0], out)
    unpin(run_dir, out)
    print(f"Exported step {step} of {run_dir} to {out}.")
