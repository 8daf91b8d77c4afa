"""The flags that say how generated tokens are chosen, for `generate` and `eval`."""

import argparse
from typing import TYPE_CHECKING, Any, TypeVar

from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.config.evaluation import Sampling

_Settings = TypeVar("_Settings", bound="Sampling")
_FLAGS = {
    "temperature": ("T", "above 0, sample; default: greedy"),
    "top-k": ("K", "sample among the K best tokens; default: all"),
    "top-p": ("P", "sample among the best tokens that together have probability P; default: all"),
    "repetition-penalty": ("R", "above 1, avoid tokens already seen; default: none, or DoLa's"),
}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    for name, (metavar, text) in _FLAGS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text)


def with_sampling_flags(
    kind: type[_Settings], options: argparse.Namespace, **given: Any
) -> _Settings:
    """Validate the flags together with `given`. An error names the flag."""
    from pydantic import ValidationError

    from pretrain.config.section import Invalid

    given |= {x: getattr(options, x) for x in (name.replace("-", "_") for name in _FLAGS)}
    try:
        return kind(**{k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        invalid = Invalid.of(error)
        flag = "--" + invalid.key.replace("_", "-").replace("tasks", "task")
        raise UserError(str(invalid._replace(key=flag))) from None
