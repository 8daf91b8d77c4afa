import argparse
import shlex

from pretrain.cli.arguments import add_corpus, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus(parser)
    parser.add_argument(
        "--vocab-size", type=int, default=32_768, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--sample",
        type=positive(float),
        default=1000,
        metavar="M",
        help="train on at most this many million characters (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> None:
    from data_prep.train_tokenizer import train_tokenizer

    tokenizer = train_tokenizer(
        options.inputs,
        options.out,
        vocab_size=options.vocab_size,
        text_key=options.text_key,
        skip_bad=options.skip_bad,
        sample=round(options.sample * 1e6),
    )
    short = " (the text had no more to merge)" if tokenizer.vocab_size < options.vocab_size else ""
    print(f"Wrote a vocabulary of {tokenizer.vocab_size:,}{short}.")
    print(f"Use it with: pretrain prepare --tokenizer {shlex.quote(str(options.out))}")
