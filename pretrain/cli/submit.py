import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.cli.arguments import add_config, add_site, add_steering, steering_of
from slurm_helpers.job import CARRIER

if TYPE_CHECKING:
    from pretrain.slurm.batch import Outcome
    from pretrain.slurm.submit import Chain
    from pretrain.slurm.sweep_report import SweepReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_site(parser)
    add_steering(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.runs.loading import load_config
    from pretrain.slurm.site import load_site

    config, site = load_config(options.config, options.overrides), load_site(options.site)

    from pretrain.slurm.submit import Chain

    submit_all([Chain(config, site, steering_of(options))], options.dry_run)


def submit_all(chains: list["Chain"], dry_run: bool, report: "SweepReport | None" = None) -> None:
    from pretrain.pipeline.stages import check_shared_data

    check_shared_data(chain.stages for chain in chains)
    if report and not dry_run:
        report.check()
    if dry_run:
        scripts = [path for chain in chains for path in chain.write_scripts()]
        print_scripts(scripts + (report.write_scripts() if report else []))
        return
    for number, chain in enumerate(chains):
        chain.check(chains[:number])
    for chain in chains:
        print(chain.config.run_dir)
        print_outcomes(chain.submit(), chain.config.init_from)
    if report:
        print(report.owner)
        print_outcomes([report.submit()])


def print_scripts(paths: list[Path]) -> None:
    scripts = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    print(scripts, end="")
    advice = "To queue by hand, sbatch each once the one before it is done:"
    print(f"Nothing was queued. {advice if paths else 'All is done.'}", file=sys.stderr)
    print(*(f"  {path}\n" for path in paths), sep="", end="", file=sys.stderr)
    if names := dict.fromkeys(re.findall(rf"^export {CARRIER}(\w+)=", scripts, re.MULTILINE)):
        print(f"They hold no secrets, so first export {', '.join(names)}.", file=sys.stderr)


def print_outcomes(outcomes: list["Outcome"], init_from: Path | None = None) -> None:
    for label, action, job_id, log, behind in outcomes:
        waits = f", behind job {behind} of {init_from}" if behind else ""
        job = f" as job {job_id}{waits}; log: {log}" if job_id else ""
        print(f"  {label:14} {action}{job}", flush=True)
