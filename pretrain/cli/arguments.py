"""Arguments that several commands take."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

if TYPE_CHECKING:
    from pretrain.config.steering import Steering

_SAMPLING = {
    "temperature": ("T", "above 0, sample; default: greedy"),
    "top-k": ("K", "sample among the K best tokens; default: all"),
    "top-p": ("P", "sample among the best tokens that together have probability P; default: all"),
    "repetition-penalty": ("R", "above 1, avoid tokens already seen; default: none, or DoLa's"),
}


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a preset such as tiny")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in train.lr=3e-4")


def add_steering(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--change",
        action="store_true",
        help="go on in the same run with another batch size, mix or sequence length",
    )
    parser.add_argument(
        "--rewind",
        type=step_number,
        metavar="STEP",
        help="go on from this kept step, and set aside what came after it",
    )


def flags_of(options: argparse.Namespace, *others: str) -> dict[str, Any]:
    """What was parsed, by name, less the parser's own entries and `others`."""
    return {k: v for k, v in vars(options).items() if k not in ("command", "run", *others)}


def steering_of(options: argparse.Namespace) -> "Steering":
    from pretrain.config.steering import Steering

    return Steering(change=options.change, rewind=options.rewind)


def add_corpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a file, folder, glob or URL, or builtin:python"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--text-key",
        default="text",
        metavar="K",
        help="the field or column that holds the text, such as page.body (default: %(default)s)",
    )
    parser.add_argument("--skip-bad", action="store_true", help="go on past a bad record")


def add_site(parser: argparse.ArgumentParser, shown: str = "the scripts") -> None:
    parser.add_argument("--site", metavar="FILE", help="a site profile (default: Slurm's defaults)")
    parser.add_argument("--dry-run", action="store_true", help=f"print {shown}, and queue nothing")


def add_part(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--part",
        type=_part,
        metavar="I/N",
        help="do only share I (from 0) of the work; the same command without it finishes",
    )


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError("write I/N with I from 0 to N − 1, as in 0/16")
    return int(match[1]), int(match[2])


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < 1e12:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and below 1e12")
        return kind(text)

    return number


def add_length_scale(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--length-scale",
        choices=("none", "length", "reach"),
        help="sharpen queries past the trained length; default: as the model has it",
    )
    parser.add_argument(
        "--trained-length",
        type=_trained_length,
        metavar="TOKENS",
        help="the length that a scale starts from, if the model has not stored it",
    )


def add_sampling(parser: argparse.ArgumentParser) -> None:
    for name, (metavar, text) in _SAMPLING.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text)


def step_number(text: str) -> int:
    from pretrain.config.whole_numbers import Steps

    return _typed(text, Steps, "a step such as 800 or 20k")


def rank_count(text: str) -> int:
    from pydantic import Field

    from pretrain.config.limits import MOST_RANKS
    from pretrain.config.whole_numbers import Whole

    kind = Annotated[Whole, Field(ge=1, le=MOST_RANKS)]
    return _typed(text, kind, f"a number from 1 to {MOST_RANKS:,}")


def _trained_length(text: str) -> int:
    from pretrain.config.evaluation import Length

    return _typed(text, Length, "a length such as 4096 or 4k")


def _typed(text: str, kind: Any, wanted: str) -> int:
    """Read a flag as a config key of that type is read."""
    from pydantic import TypeAdapter

    try:
        return TypeAdapter(kind).validate_python(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None
