import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.cli.arguments import add_config, add_site, add_steering, steering_of
from pretrain.errors import UserError
from slurm_helpers.job import CARRIER

if TYPE_CHECKING:
    from pretrain.config import Config
    from pretrain.slurm.batch import Outcome
    from pretrain.slurm.site import SiteProfile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_site(parser)
    add_steering(parser)
    parser.add_argument(
        "--prepare-only", action="store_true", help="queue only the jobs that prepare the data"
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.runs.loading import load_config
    from pretrain.slurm.site import load_site

    if options.prepare_only and (flags := steering_of(options).flags()):
        raise UserError(f"--prepare-only trains nothing; leave out {' '.join(flags)}")
    config, site = load_config(options.config, options.overrides), load_site(options.site)
    if options.prepare_only:
        return _prepare(config, site, options.dry_run)

    from pretrain.pipeline.stages import check_shared_data
    from pretrain.slurm.submit import RunChain

    chain = RunChain(config, site, steering_of(options))
    check_shared_data([chain.stages])
    if options.dry_run:
        return print_scripts(chain.write_scripts())
    chain.check()
    print(chain.owner)
    print_outcomes(chain.submit(), config.init_from)


def _prepare(config: "Config", site: "SiteProfile", dry_run: bool) -> None:
    from pretrain.pipeline.stages import check_shared_data, plan_data
    from pretrain.slurm.batch import machines_of
    from pretrain.slurm.submit import DataChain

    if not (stages := plan_data(config, machines_of(site))):
        return print("The data is prepared already, so nothing was queued.")
    check_shared_data([stages])
    chain = DataChain(config, site, stages)
    if dry_run:
        return print_scripts(chain.write_scripts())
    outcomes = chain.submit()
    print(chain.owner)
    print_outcomes(outcomes)


def print_scripts(paths: list[Path]) -> None:
    print("\n".join(path.read_text(encoding="utf-8") for path in paths), end="")
    advice = "To queue by hand, sbatch each once the one before it is done:"
    print(f"Nothing was queued. {advice if paths else 'All is done.'}", file=sys.stderr)
    print(*(f"  {path}\n" for path in paths), sep="", end="", file=sys.stderr)
    print_secrets_to_export(paths)


def print_secrets_to_export(paths: list[Path]) -> None:
    scripts = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    if names := dict.fromkeys(re.findall(rf"^export {CARRIER}(\w+)=", scripts, re.MULTILINE)):
        print(
            f"They hold no secrets: to sbatch one, first export {', '.join(names)}.",
            file=sys.stderr,
        )


def print_outcomes(outcomes: list["Outcome"], init_from: Path | None = None) -> None:
    for label, action, job_id, log, behind in outcomes:
        waits = f", behind job {behind} of {init_from}" if behind else ""
        job = f" as job {job_id}{waits}; log: {log}" if job_id else ""
        print(f"  {label:14} {action}{job}", flush=True)
