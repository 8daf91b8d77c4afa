"""Read what a record holds: its text, or else a chat, or a prompt and its completion."""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from .records import Bad, Chat, Pieces, Record, checked_text, json_type, matching_keys, text_of

_DEFAULT_KEY = "text"
_EXAMPLE = '{"role": "user", "content": "..."}'


class _BadRecordError(Exception):
    """A record cannot be used. The arguments are a `Bad`'s reason and problem."""


def answer_fields(names: Collection[str], text_key: str) -> dict[str, str]:
    """The fields that could make a record with answers, each by its usual name.

    There are none if the user has named a text field, so that a misspelt one is still an error.
    """
    found = {
        field: keys[0]
        for field in ("messages", "prompt", "completion", "tools")
        if text_key == _DEFAULT_KEY and len(keys := matching_keys(names, field)) == 1
    }
    return found if "messages" in found or {"prompt", "completion"} <= found.keys() else {}


def content_of(record: Any, text_key: str, number: int, unit: str = "line") -> Record:
    """A record's text, chat, or prompt and completion. A null counts as a missing field."""
    text = text_of(record, text_key, number, unit)
    if not isinstance(text, Bad) or not isinstance(record, dict):
        return text
    given = {name: value for name, value in record.items() if value is not None}
    fields = _fields(given, text_key) or _fields(record, text_key)  # then the error names the null
    if not fields or matching_keys(given, text_key):
        return text
    try:
        return _with_answers(fields, number, unit)
    except _BadRecordError as error:
        reason, problem = error.args
        return Bad(reason, problem, number, unit)


def _fields(record: dict[str, Any], text_key: str) -> dict[str, Any]:
    return {field: record[name] for field, name in answer_fields(record, text_key).items()}


def _with_answers(fields: dict[str, Any], number: int, unit: str) -> str | Pieces | Chat:
    """A record's chat, or its prompt and completion; an empty text if every answer is empty."""
    if "messages" in fields:
        prompt, completion = [], _messages(_parsed(fields["messages"]), "messages")
    elif isinstance(fields["prompt"], list):
        prompt, completion = (_messages(fields[x], x) for x in ("prompt", "completion"))
    else:
        question, answer = (_text(fields[x], x) for x in ("prompt", "completion"))
        return [(question, False), (answer, True)] if answer else ""

    turns = {n: x for n, x in enumerate(completion, len(prompt)) if x["role"] == "assistant"}
    if not turns:
        roles = ", ".join(sorted({repr(x["role"][:40]) for x in completion})) or "none"
        raise _BadRecordError(
            "bad_chat",
            f"no message has the role 'assistant' (the roles are {roles}), so there is no answer "
            "to train on. Rename the role, or remove the record.",
        )
    answers = [
        n for n, x in turns.items() if (x["content"] or x.get("tool_calls")) and x.get("weight", 1)
    ]
    if not answers:
        return ""
    messages = [*prompt, *completion][: answers[-1] + 1]  # nothing is learned from later ones
    chat = Chat(messages, answers, _parsed(fields.get("tools")) or None, number, unit)
    _text(chat.to_json(), "messages")  # the limit and Unicode, in all its fields
    return chat


def _messages(value: Any, field: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        problem = f"the field {field!r} is {json_type(value)}, not an array such as [{_EXAMPLE}]."
        raise _BadRecordError("bad_chat", f"{problem} Mend or remove the record.")
    messages = []
    for number, item in enumerate(value):
        message = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(message.get("role"), str) or not isinstance(content, str):
            raise _BadRecordError(
                "bad_chat",
                f"item {number + 1} of {field!r} is not a message with a role and text, such as "
                f"{_EXAMPLE}. Mend or remove the record.",
            )
        messages.append(message | {"content": content})
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _parsed(value: Any) -> Any:
    """The value, decoded if it is JSON text, which is how a table's cell holds an array."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if value and isinstance(value, str | bytes) else value
    return value


def _text(value: Any, field: str) -> str:
    if isinstance(text := checked_text(value, field, 0, ""), Bad):
        raise _BadRecordError(text.reason, text.problem)
    return text
