import argparse
from pathlib import Path

from pretrain.cli.arguments import add_config, positive, rank_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--gpus",
        type=rank_count,
        help="find layouts for this many (default: the config's ranks)",
    )
    parser.add_argument(
        "--gpu-memory", type=positive(float), default=80, metavar="GB", help="of each (default: 80)"
    )
    parser.add_argument(
        "--vocab-size", type=positive(int), help="default: that of the data, or of data.tokenizer"
    )
    parser.add_argument(
        "--gpu-check", type=Path, metavar="DIR", help="take FLOP/s from tools/gpu_check.py's output"
    )
    parser.add_argument(
        "--pairs", type=Path, metavar="RUN", help="take the pairs computed from a run's last steps"
    )
    parser.add_argument(
        "--bandwidth",
        type=positive(float),
        nargs=2,
        metavar=("INSIDE", "BETWEEN"),
        help="GB/s for each GPU, inside a node of eight and between nodes (default: 200 25)",
    )


def run(options: argparse.Namespace) -> None:
    from pretrain.runs.loading import load_config

    config = load_config(options.config, options.overrides)

    from pretrain.planning.formatting import describe, describe_basis, describe_layouts
    from pretrain.planning.pairs import measured_share
    from pretrain.planning.plan import make_plan
    from pretrain.planning.rates import Rates, read_gpu_check

    check = read_gpu_check(options.gpu_check) if options.gpu_check else None
    rates = Rates(**check.rates) if check else Rates()
    if links := options.bandwidth:
        rates = rates._replace(inside=links[0] * 1e9, between=links[1] * 1e9)
    share = measured_share(options.pairs, config) if options.pairs else None
    plan = make_plan(config, options.vocab_size, options.gpu_memory * 1e9)
    estimator = plan.estimator(rates, share)
    basis = describe_basis(plan, rates, check, options.pairs)
    print(*describe(plan, estimator, basis), sep="\n")
    gpus = options.gpus or config.parallel.ranks
    layouts = estimator.fitting_layouts(plan.config, gpus)
    print(*describe_layouts(layouts, gpus, plan.gpu_bytes), sep="\n")
