import argparse
from collections.abc import Iterator
from pathlib import Path

from pretrain.doctor.finding import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help="a YAML file or a preset (default: tiny)"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in data.path=DIR")
    parser.add_argument(
        "--site", metavar="FILE", help="check this Slurm cluster, and run 20 steps of CONFIG on it"
    )


def run(options: argparse.Namespace) -> int:
    failures = 0
    for name, (level, text, remedy) in _findings(options):
        print(f"{level:4}  {name:10}  {text}", flush=True)
        if remedy:
            print(f"{'':16}  To mend it: {remedy}", flush=True)
        failures += level == "FAIL"
    print(f"\n{failures} to mend." if failures else "\nNothing to mend.")
    return 1 if failures else 0


def _findings(options: argparse.Namespace) -> Iterator[tuple[str, Finding]]:
    from pretrain.runs.loading import load_config

    words = given = [options.config, *options.overrides] if options.config else []
    if not words or ("=" in words[0] and not Path(words[0]).is_file()):
        words = ["tiny", *words]
    config = load_config(words[0], words[1:])
    if options.site:
        from pretrain.slurm.site import load_site
        from pretrain.slurm.site_check import check_site

        findings = check_site(load_site(options.site), config if given else None)
        yield from (("site", finding) for finding in findings)
        return

    from pretrain.doctor.checks import CHECKS, examine

    yield from ((name, finding) for name in CHECKS for finding in examine(config, name))
