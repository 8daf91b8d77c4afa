import argparse
from pathlib import Path

from pretrain.cli.arguments import add_length_scale, flags_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="RUN", help="a run folder, a checkpoint or an import")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add(
        "--step", metavar="N[,N...]",
        help="a step that the run has kept, or several to average; default: its newest",
    )  # fmt: skip
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the training dtype")
    add("--shard-size", metavar="SIZE", help="default: 2GB")
    add("--context", metavar="TOKENS", help="the max_position_embeddings to state")
    add_length_scale(parser)
    add("--skip-check", action="store_true", help="do not compare its logits with the trainer's")
    add("--trust-remote-code", action="store_true", help="run the encoding of someone else's run")


def run(options: argparse.Namespace) -> None:
    from pretrain.config.flags import from_flags
    from pretrain.jobs import Export

    from_flags(Export, **flags_of(options)).run()
