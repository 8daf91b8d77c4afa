import argparse

from pretrain.cli.arguments import add_site, positive
from pretrain.errors import RankError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a preset such as tiny")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=A,B", help="as in model.encoding=rope,alibi seed=0,1"
    )
    parser.add_argument("--slurm", action="store_true", help="submit the runs; --site implies it")
    add_site(parser)
    parser.add_argument(
        "--jobs", type=positive(int), default=1, metavar="N", help="runs at a time on this machine"
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.pipeline.sweep import by_run, expand
    from pretrain.runs.folder import IDENTITY
    from pretrain.slurm.site import load_site

    slurm, site = options.slurm or options.site or options.dry_run, load_site(options.site)
    if slurm and options.jobs > 1:
        raise UserError("--jobs is for a sweep on this machine; leave it out")
    folder, configs = expand(options.config, options.overrides, on_one_machine=not slurm)
    if slurm:
        from pretrain.cli.submit import submit_all
        from pretrain.pipeline.parent import expecting_parents
        from pretrain.slurm.submit import Chain
        from pretrain.slurm.sweep_report import SweepReport

        with expecting_parents(configs):
            chains = [Chain(config, site, others=others) for config, *others in by_run(configs)]
        submit_all(chains, options.dry_run, SweepReport(folder, site))
        return

    from pretrain.pipeline.local import run_here

    failed, runs = run_here(configs, options.jobs), [x[0].run_dir for x in by_run(configs)]
    if begun := [run for run in runs if (run / IDENTITY).exists()]:
        from pretrain.report.report import write_report

        write_report(begun, folder / "report.html")
    if failed:
        raise RankError(f"{len(failed)} of {len(runs)} runs failed: {', '.join(map(str, failed))}")
    print(f"All {len(runs)} runs are finished. They are compared in {folder}/report.html.")
