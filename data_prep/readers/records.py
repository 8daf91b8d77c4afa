"""The types that all readers take and yield, and the lookup of a record's text field."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

MAX_RECORD = 1 << 26  # characters; a record is held in memory whole, several times over
SURROGATE = re.compile("[\ud800-\udfff]")
_NAME_A_FIELD = (
    "Name the one that holds the text with --text-key. With no --text-key, `messages`, or `prompt` "
    "and `completion`, are taken too."
)


class InputStream(NamedTuple):
    """A file or archive member to read. A large file is split: this is part `part` of `parts`."""

    name: str
    size: int
    open: Callable[[], BinaryIO]
    text_key: str
    part: int = 0
    parts: int = 1

    def part_range(self, count: int) -> range:
        """Which of the file's `count` bytes, row groups or documents belong to this part."""
        return range(count * self.part // self.parts, count * (self.part + 1) // self.parts)


class Bad(NamedTuple):
    """A record that gives no document."""

    reason: str  # the key that the manifest counts it under
    problem: str  # for the user: what is wrong, and how to fix it
    number: int | None = None
    unit: str = "line"
    member: str = ""  # the file's name inside an archive

    def message(self, name: str) -> str:
        place = [name, self.member, f"{self.unit} {self.number}" if self.number else ""]
        return f"{', '.join(filter(None, place))}: {self.problem}"


class Chat(NamedTuple):
    """A conversation, which the tokenizer's chat template turns into `Pieces`."""

    messages: list[dict[str, Any]]
    answers: list[int]  # which of them are trained on
    tools: Any
    number: int  # the rest says where it is, as in `Bad`
    unit: str
    member: str = ""

    def to_json(self) -> str:
        """The chat as JSON, which is the same whatever file format it came from."""
        content = (self.messages, self.answers, self.tools)
        return json.dumps(content, ensure_ascii=False, sort_keys=True, default=str)

    def bad(self, problem: str) -> Bad:
        return Bad("bad_chat", problem, self.number, self.unit, self.member)


class BadFileError(Exception):
    """The rest of the file cannot be read. It counts as one bad record."""

    def __init__(self, bad: Bad) -> None:
        self.bad = bad


Pieces: TypeAlias = list[tuple[str, bool]]  # one document's texts, and whether each is an answer
Record: TypeAlias = str | Pieces | Chat | np.ndarray | Bad  # an array holds token ids


def over_limit(number: int | None = None, unit: str = "line") -> Bad:
    problem = (
        f"longer than the limit of {MAX_RECORD:,} characters. Split it into smaller documents: "
        "one a file, or one a line in a .jsonl file."
    )
    return Bad("over_limit", problem, number, unit)


def matching_keys(names: Any, key: str) -> list[str]:
    """`key` if it is in `names`; otherwise the names that match it, ignoring case and padding."""
    if key in names:
        return [key]
    return [name for name in names if name.strip().casefold() == key.casefold()]


def missing_key_message(key: str, names: Any, what: str = "the record has no field") -> str:
    listing = ", ".join(repr(name[:40]) for name in itertools.islice(names, 12)) or "none"
    return f"{what} {key!r} (it has {listing}). {_NAME_A_FIELD}"


def text_of(record: Any, text_key: str, number: int, unit: str = "line") -> str | Bad:
    """The record's text. A key such as `a.0.b` is tried as a field name, then as a path."""
    if not isinstance(record, dict):
        problem = (
            f'the record is {json_type(record)}, not an object such as {{"{text_key}": "..."}}.'
        )
        return Bad("no_text", problem, number, unit)
    value: Any = record
    for key in [text_key] if matching_keys(record, text_key) else text_key.split("."):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and len(keys := matching_keys(value, key)) == 1:
            value = value[keys[0]]
        else:
            names = value if isinstance(value, dict) else record
            return Bad("no_text", missing_key_message(text_key, names), number, unit)
    return checked_text(value, text_key, number, unit)


def checked_text(value: Any, text_key: str, number: int, unit: str) -> str | Bad:
    if isinstance(value, bytes):  # an Arrow cell: always UTF-8, and a leading U+FEFF is text
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        problem = (
            f"the field {text_key!r} is {json_type(value)}, not a string. Mend or remove the "
            "record, or name another field with --text-key."
        )
        return Bad("no_text", problem, number, unit)
    if len(value) > MAX_RECORD:
        return over_limit(number, unit)
    if not value.isascii() and (half := SURROGATE.search(value)):
        problem = (
            f"character {half.start() + 1} of the text is half of a surrogate pair, or not UTF-8. "
            "Mend or remove the record."
        )
        return Bad("not_unicode", problem, number, unit)
    return value


def json_type(value: Any) -> str:
    kinds = {str: "a string", list: "an array", dict: "an object", bool: "a boolean"}
    return "null" if value is None else kinds.get(type(value), "a number")
