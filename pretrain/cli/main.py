"""The `pretrain` command. Each subcommand is a module with `add_arguments` and `run`.

Those modules import the heavy libraries inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from pretrain.errors import Failure
from pretrain.processes import exit_status
from pretrain.version import __version__

COMMANDS = {
    "demo": "run the whole pipeline, small",
    "prepare": "tokenize a corpus into shards",
    "inspect": "count or print the documents of prepared shards, or of a run's step",
    "tokenizer": "train a byte-level BPE tokenizer",
    "doctor": "check this machine, or a cluster, before a run",
    "plan": "estimate a config's size, memory and traffic, and find layouts that fit",
    "train": "train a model, or resume its run",
    "sync": "send a run's metrics to MLflow or TensorBoard",
    "fetch": "download what a config needs, for nodes with no internet",
    "submit": "queue the whole pipeline on Slurm",
    "sweep": "run a grid of configs, here or on Slurm",
    "status": "show how a run's stages stand",
    "cancel": "end a run's Slurm jobs",
    "stage": "run one stage, as the jobs of `submit` do",
    "import": "turn a Hugging Face model into a checkpoint to train from",
    "export": "write a run's model as a Hugging Face folder",
    "generate": "continue a prompt",
    "eval": "measure perplexity, recall and attention at long lengths",
    "report": "write one page that compares runs",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="pretrain", description="Long-context pretraining with learned attention decay."
    )
    parser.add_argument("--version", action="version", version=f"decay-pretrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=sentence)
        if arguments and arguments[0] == name:
            module = importlib.import_module(f"pretrain.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    options, rest = parser.parse_known_args(arguments)
    # argparse fills a list of positionals once, so overrides after an option are left over.
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        from pretrain.config.redaction import redacted  # imports pydantic

        parser.error(redacted(f"unrecognized arguments: {' '.join(rest)}"))
    if rest:
        options.overrides += rest

    def complain(failure: Failure) -> None:
        print(f"pretrain {options.command}: {failure.report}", file=sys.stderr)

    return exit_status(lambda: options.run(options), complain, getattr(options, "out", None))
