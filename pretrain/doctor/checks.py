"""Run every check. One that breaks, or whose library does, stops none of the others."""

import importlib
from collections.abc import Iterator

from data_prep.errors import DataError
from pretrain.config import Config
from pretrain.errors import UserError

from .finding import Finding, one_line

CHECKS = ("versions", "devices", "attention", "encoding", "collective", "data", "run", "tracking")
_REINSTALL = "install the tested versions: pip install --constraint constraints.txt ."


def examine(config: Config, name: str) -> Iterator[Finding]:
    """Run one of `CHECKS`, each a module here with a `check(config)`. An error is a finding."""
    try:
        yield from importlib.import_module(f"{__package__}.{name}").check(config)
    except (UserError, DataError) as error:  # it carries its remedy
        yield Finding("FAIL", str(error))
    except OSError as error:
        remedy = "check its permissions" if error.filename else _REINSTALL
        yield Finding("FAIL", one_line(error), remedy)
    except Exception as error:
        yield Finding("FAIL", one_line(error), _REINSTALL)
