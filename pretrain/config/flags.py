"""Check a command's options against a typed model. An error names the option by its flag."""

import os
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pretrain.errors import UserError

from .section import Invalid

_Model = TypeVar("_Model", bound=BaseModel)
_SINGULAR = {"tasks": "task", "decoders": "decoder"}  # these flags are given once for each value


def from_flags(kind: type[_Model], /, **flags: Any) -> _Model:
    """Build `kind` from the options. One that is None was not given."""
    if unknown := sorted(flags.keys() - kind.model_fields.keys()):
        raise UserError(f"there is no option {_flag(unknown[0])}; check its spelling")
    try:
        return kind(**{name: _plain(x) for name, x in flags.items() if x is not None})
    except ValidationError as error:
        invalid = Invalid.of(error)
        raise UserError(str(invalid._replace(key=_flag(invalid.key)))) from None


def several(value: Any) -> list[Any]:
    """None, one value or many, as a list."""
    if value is None:
        return []
    is_one = isinstance(value := _plain(value), str) or not hasattr(value, "__iter__")
    return [value] if is_one else list(map(_plain, value))


def listed(value: Any) -> list[Any]:
    """As `several`, where a text may also hold values between commas."""
    groups = (x.split(",") if isinstance(x, str) else [x] for x in several(value))
    return [x for group in groups for x in group if x != ""]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's


def _flag(name: str) -> str:
    return "--" + _SINGULAR.get(name, name).replace("_", "-")
