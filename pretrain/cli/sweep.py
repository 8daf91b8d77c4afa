import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.cli.arguments import add_site, positive
from pretrain.cli.submit import print_outcomes, print_secrets_to_export
from pretrain.errors import RankError, UserError

if TYPE_CHECKING:
    from pretrain.config import Config
    from pretrain.slurm.site import SiteProfile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a preset such as tiny")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=A,B", help="as in model.encoding=rope,alibi seed=0,1"
    )
    parser.add_argument("--slurm", action="store_true", help="submit the runs; --site implies it")
    add_site(parser, shown="a summary of the Slurm jobs")
    parser.add_argument(
        "--jobs", type=positive(int), default=1, metavar="N", help="runs at a time on this machine"
    )
    parser.add_argument(
        "--baseline",
        metavar="RUN",
        help="the run that the report compares with: its folder, or the keys that name it, as in "
        "encoding=alibi; default: plain RoPE, or the first",
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.pipeline.sweep import by_run, expand, find_baseline
    from pretrain.runs.folder import IDENTITY
    from pretrain.slurm.site import load_site

    slurm, site = options.slurm or options.site or options.dry_run, load_site(options.site)
    if slurm and options.jobs > 1:
        raise UserError("--jobs is for a sweep on this machine; leave it out")
    folder, configs = expand(options.config, options.overrides, on_one_machine=not slurm)
    runs = [cells[0].run_dir for cells in by_run(configs)]
    # On Slurm the report has the runs of earlier grids too.
    earlier = sorted(x.parent for x in folder.glob(f"*/{IDENTITY}")) if slurm else []
    given = options.baseline
    baseline = None if given is None else find_baseline(given, [*runs, *earlier])
    if slurm:
        return _submit(folder, configs, site, baseline, options.dry_run)

    from pretrain.pipeline.local import run_here

    failed = run_here(configs, options.jobs)
    if begun := [run for run in runs if (run / IDENTITY).exists()]:
        from pretrain.report.report import write_report

        if baseline and baseline not in begun:
            print(f"warning: the report cannot compare with {baseline.name}", file=sys.stderr)
        write_report(begun, folder / "report.html", baseline if baseline in begun else None)
    if failed:
        raise RankError(f"{len(failed)} of {len(runs)} runs failed: {', '.join(map(str, failed))}")
    print(f"All {len(runs)} runs are finished. They are compared in {folder}/report.html.")


def _submit(
    folder: Path, configs: list["Config"], site: "SiteProfile", baseline: Path | None, dry_run: bool
) -> None:
    from pretrain.pipeline.parent import expecting_parents
    from pretrain.pipeline.stages import Scans, check_shared_data
    from pretrain.pipeline.sweep import by_run
    from pretrain.slurm.submit import RunChain
    from pretrain.slurm.summary import summarize
    from pretrain.slurm.sweep_report import SweepReport

    scans = Scans()
    with expecting_parents(configs):
        chains = [
            RunChain(x, site, others=rest, with_report=False, scans=scans)
            for x, *rest in by_run(configs)
        ]
    check_shared_data(chain.stages for chain in chains)
    report = SweepReport(folder, site, baseline)
    if dry_run:
        scripts = [path for batch in (*chains, report) for path in batch.write_scripts()]
        print(folder, *summarize(chains, report), sep="\n")
        if baseline:
            print(f"\nThe report compares with {baseline.name}, and its other seeds.")
        places = f"each run's slurm/, and in {report.folder}"
        print(f"\nNothing was queued. The scripts are in {places}.", file=sys.stderr)
        return print_secrets_to_export(scripts)
    report.check()
    for number, chain in enumerate(chains):
        chain.check(chains[:number])
    for chain in chains:
        print(chain.owner)
        print_outcomes(chain.submit(), chain.config.init_from)
    print(folder)
    print_outcomes([report.submit()])
