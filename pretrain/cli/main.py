"""The `pretrain` command. Each subcommand is a module with `add_arguments` and `run`.

Those modules import the heavy libraries inside `run`, so that `--help` answers at once.
"""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from data_prep.errors import NO_ROOM, DataError, TransientError, failed_write
from pretrain.errors import RESUME_ME, USER_ERROR, RankError, StoppedError, UserError
from slurm_helpers.errors import SlurmError

COMMANDS = {
    "demo": "run the whole pipeline, small",
    "prepare": "tokenize a corpus into shards",
    "inspect": "count or print the documents of prepared shards, or of a run's step",
    "tokenizer": "train a byte-level BPE tokenizer",
    "doctor": "check this machine, or a cluster, before a run",
    "plan": "estimate a config's size, memory and traffic, and find layouts that fit",
    "train": "train a model, or resume its run",
    "sync": "upload a run to MLflow",
    "fetch": "download what a config needs, for nodes with no internet",
    "submit": "queue the whole pipeline on Slurm",
    "sweep": "run a grid of configs, here or on Slurm",
    "status": "show how a run's stages stand",
    "cancel": "end a run's Slurm jobs",
    "stage": "run one stage, as the jobs of `submit` and `sweep` do",
    "import": "turn a Hugging Face model into a checkpoint to train from",
    "export": "write a run's model as a Hugging Face folder",
    "generate": "continue a prompt",
    "eval": "measure perplexity, recall and attention at long lengths",
    "report": "write one page that compares runs",
}


def _print_error(command: str, message: str) -> None:
    print(f"pretrain {command}: {message}", file=sys.stderr)


def main(
    arguments: Sequence[str] | None = None,
    parser_class: type[argparse.ArgumentParser] = argparse.ArgumentParser,
    complain: Callable[[str, str], None] = _print_error,
) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = parser_class(
        prog="pretrain", description="Long-context pretraining with learned attention decay."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=sentence)
        if arguments and arguments[0] == name:
            module = importlib.import_module(f"pretrain.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, words=arguments)
    options, rest = parser.parse_known_args(arguments)
    # argparse fills a list of positionals once, so overrides after an option are left over.
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(_redacted(f"unrecognized arguments: {' '.join(rest)}"))
    if rest:
        options.overrides += rest
    _collect_seldom()
    # A notebook names its own, which we may not have. We draw only into files.
    os.environ.pop("MPLBACKEND", None)
    try:
        return options.run(options) or 0
    except (UserError, DataError, SlurmError, RankError) as error:
        complain(options.command, _redacted(str(error)))
        return 1 if isinstance(error, RankError | TransientError) else USER_ERROR
    except StoppedError:
        return RESUME_ME
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `pretrain inspect --documents | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno in NO_ROOM:
            target = error.filename or getattr(options, "out", None) or "its output"
            message = failed_write(error, f"write {target}", "write elsewhere")
        elif error.filename:
            message = f"{error.filename}: {error.strerror}"
        else:
            raise
        complain(options.command, _redacted(message))
        return USER_ERROR


def _redacted(message: str) -> str:
    """A message about a mistyped setting quotes it, and logs get shared."""
    from pretrain.config.redaction import redacted  # imports pydantic

    return redacted(message)


def _collect_seldom() -> None:
    """Full garbage collections walk all of torch and transformers, which slows start and exit."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
