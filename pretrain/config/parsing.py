"""Fill a `Section` class from YAML files and KEY=VALUE overrides.

Values reach pydantic as the text that was typed, so each key's own type decides what `3e-4`, `no`
or `2024` means. Every value remembers where it came from, for the error message.
"""

import contextlib
import difflib
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import ValidationError

from pretrain.errors import UserError

from .redaction import redacted
from .section import Invalid, Section

_LARGEST_FILE = 1 << 20
_NULL = "tag:yaml.org,2002:null"
_ANY_NAME = "NAME"

Filled = TypeVar("Filled", bound=Section)


class Setting(NamedTuple):
    value: Any
    origin: str


def read_settings(path: Path, section: type[Filled]) -> Filled:
    return fill(section, file_settings(path, section), str(path))


def section_keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key with its pydantic field. NAME stands for a name of the user's."""
    for name, field in section.model_fields.items():
        key, kind = prefix + name, field.annotation
        if get_origin(kind) is dict:
            key, kind = f"{key}.{_ANY_NAME}", get_args(kind)[1]
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from section_keys(kind, f"{key}.")
        else:
            yield key, field


def file_settings(
    path: Path, section: type[Section], also: tuple[str, ...] = ()
) -> dict[str, Setting]:
    """A YAML file's settings, by dotted key. `also` names keys allowed beside the section's."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UserError(f"{path} is over 1 MiB, too large for a config; is it the right file?")
        content = path.read_bytes()
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint = "; the file has no-break spaces, so retype them as plain ones"
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path} is not YAML text; save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None

    return {} if root is None else dict(_settings(root, "", path, section, also, {}))


def override_setting(override: str, section: type[Section]) -> tuple[str, Setting]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override!r} is not an override; write KEY=VALUE, as in train.lr=3e-4")
    origin = "the command line"
    kind = _kind(key, section, origin)
    node: yaml.Node | None = None if text in ("", "null") else yaml.ScalarNode("", text)
    if node and (kind is Any or (kind is list and text.startswith("["))):
        with contextlib.suppress(yaml.YAMLError, RecursionError):  # then it is plain text
            node = yaml.compose(text, yaml.SafeLoader)
    return key, Setting(_value(node, kind, key, origin), origin)


def fill(section: type[Filled], settings: dict[str, Setting], source: str) -> Filled:
    nested: dict[str, Any] = {}
    for key, setting in settings.items():
        *sections, name = key.split(".")
        target = nested
        for part in sections:
            target = target.setdefault(part, {})
        target[name] = setting.value
    try:
        filled = section.model_validate(nested)
    except ValidationError as error:
        invalid = Invalid.of(error)
        origin = settings[invalid.key].origin if invalid.key in settings else source
        raise UserError(f"{origin}: {invalid}") from None
    if size_violation := filled.size_violation():
        key, problem = size_violation
        raise UserError(f"{settings[key].origin if key in settings else source}: {problem}")
    return filled


def checked_again(filled: Filled) -> Filled:
    """Validate a section anew, since a caller in Python may have assigned to it."""
    try:
        filled = type(filled).model_validate(filled.model_dump(warnings=False))
    except ValidationError as error:
        raise UserError(redacted(str(Invalid.of(error)))) from None
    if violation := filled.size_violation():
        raise UserError(violation[1])
    return filled


def _settings(
    node: yaml.Node,
    prefix: str,
    path: Path,
    section: type[Section],
    also: tuple[str, ...],
    seen: dict[str, int],
) -> Iterator[tuple[str, Setting]]:
    if not isinstance(node, yaml.MappingNode):
        raise UserError(
            f"{path}:{node.start_mark.line + 1}: {prefix[:-1] or 'a config'} must hold "
            "`key: value` lines, with a space after each colon"
        )
    for name, value in node.value:
        key, line = f"{prefix}{name.value}", name.start_mark.line + 1
        origin = f"{path}:{line}"
        if key in seen:
            raise UserError(f"{origin}: {key} is already set on line {seen[key]}; keep one")
        seen[key] = line
        if any(known.startswith(f"{key}.") for known in _keys_near(key, section)):
            if value.tag != _NULL:
                yield from _settings(value, f"{key}.", path, section, also, seen)
        else:
            kind = str if key in also else _kind(key, section, origin)
            yield key, Setting(_value(value, kind, key, origin), origin)


def _keys_near(key: str, section: type[Section]) -> dict[str, Any]:
    """Every key's type, with the names that `key` gives in place of NAME."""
    names, kinds = dict(enumerate(key.split("."))), {}
    for pattern, field in section_keys(section):
        parts = enumerate(pattern.split("."))
        known = ".".join((names.get(i) or x) if x == _ANY_NAME else x for i, x in parts)
        kind = get_args(field.annotation)[1] if pattern.endswith(_ANY_NAME) else field.annotation
        options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
        kinds[known] = list if any(get_origin(x) is list for x in options) else kind
    return kinds


def _kind(key: str, section: type[Section], origin: str) -> Any:
    known = _keys_near(key, section)
    if key in known:
        return known[key]
    if inside := next((name for name in known if name.startswith(f"{key}.")), None):
        raise UserError(f"{origin}: {key} is a section; set each key by itself, as in {inside}=…")
    sections = {name.rpartition(".")[0] for name in known} - {""}
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, misplaced or [*known, *sorted(sections)], 1, cutoff=0)
    raise UserError(f"{origin}: unknown key {key}; the nearest valid key is {nearest[0]}")


def _value(node: Any, kind: Any, key: str, origin: str) -> Any:
    if node is None or node.tag == _NULL:
        return None
    listed = isinstance(node, yaml.SequenceNode) and kind in (list, Any)
    items = node.value if listed else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        takes = "or a flat list" if kind in (list, Any) else "and not a list or a section"
        raise UserError(f"{origin}: {key} takes one value {takes}")
    values = [_guessed(item) if kind is Any else item.value for item in items]
    return values if listed or kind is list else values[0]


def _guessed(node: Any) -> Any:
    """Guess the type of a value that only the user's own code reads."""
    if node.style:  # quoted
        return node.value
    for number in (int, float):
        try:
            return number(node.value)
        except ValueError:
            continue
    return (
        None
        if node.tag == _NULL
        else {"true": True, "false": False}.get(node.value.lower(), node.value)
    )
