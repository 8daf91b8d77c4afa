import argparse

from pretrain.cli.arguments import add_corpus, add_part, flags_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus(parser)
    parser.add_argument(
        "--tokenizer",
        default="bytes",
        metavar="NAME|PATH|bytes",
        help="a Hugging Face model name, a folder or a tokenizer.json (default: %(default)s)",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="default: one per core")
    parser.add_argument(
        "--validation-share",
        type=float,
        default=0.01,
        metavar="F",
        help="the share of documents held out (default: %(default)s)",
    )
    parser.add_argument("--deduplicate", action="store_true", help="keep the first of exact copies")
    parser.add_argument(
        "--min-tokens", type=int, default=0, metavar="N", help="drop shorter documents"
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="drop longer documents")
    add_part(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.jobs import Prepare

    own = {x: getattr(options, x) for x in ("inputs", "out", "tokenizer", "workers", "part")}
    Prepare(**own, options=flags_of(options, *own)).run()
