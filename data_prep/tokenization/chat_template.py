"""Write a chat out with a tokenizer's chat template, and find the answers in that text.

The chat is written a second time with a mark in place of each answer. The texts around the marks,
the frames, must come again in the real text. What lies between them there is the answers.
"""

import hashlib
import itertools
import re
from functools import cached_property
from typing import Any

from data_prep.errors import DataError
from data_prep.readers import Bad, Chat, Pieces
from data_prep.tokenization.tokenizer import CHAT_TEMPLATE, DocumentTokenizer

_MARK = "73059182640917358204"  # digits, which the filters of a template leave as they are
_OTHERWISE = "Use another template, or write the record as `prompt` and `completion` strings."


class _UnusableChatError(Exception):
    pass


class ChatTemplate:
    """A tokenizer's chat template. It is read only once a chat needs it."""

    def __init__(self, tokenizer: DocumentTokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def source(self) -> str:
        """The Jinja text, which is empty if the tokenizer has none."""
        tokenizer, files = self._tokenizer, self._tokenizer.origin
        if files is None:
            return ""
        if path := files.file(CHAT_TEMPLATE):
            try:
                source: Any = path.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise DataError(f"cannot read {path}: {error}. Save it as UTF-8.") from None
        else:
            source = (files.settings("tokenizer_config.json") or {}).get("chat_template")
        if isinstance(source, list):
            named = (x for x in source if isinstance(x, dict) and x.get("name") == "default")
            source = next(named, {}).get("template")
        if not isinstance(source, str):
            return ""
        # The data set's copy of the tokenizer names fewer tokens, so the template names the rest.
        unnamed = {k: v for k, v in tokenizer.roles.items() if tokenizer.special.get(k) != v}
        lines = (f"{{% set {k} = {v!r} %}}\n" for k, v in sorted(unnamed.items()) if k in source)
        return "".join(lines) + source

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:32]

    def pieces(self, chat: Chat, file: str) -> Pieces | Bad:
        """The chat's text, up to the token that ends its last answer."""
        if not self.source:
            problem = (
                "the record is a chat, and the tokenizer has no chat template. Give a --tokenizer "
                f"that has one, put a {CHAT_TEMPLATE} in its folder, or write the record as "
                "`prompt` and `completion` strings."
            )
            raise DataError(chat.bad(problem).message(file))
        try:
            text = self._render(chat, chat.messages)
            self._check_complete(chat, text)
            frames, answers = self._find_answers(chat, text)
        except _UnusableChatError as error:
            return chat.bad(f"the chat template {error}. {_OTHERWISE}")

        pieces, closing = [(frames[0], False)], frames[-1].rstrip()
        for answer, frame in zip(answers, frames[1:], strict=True):
            token = self._end_token.match(frame)
            end = token[0] if token else closing if frame.startswith(closing) else ""
            pieces += [(answer + end, True), (frame[len(end) :], False)]
        # The EOS that every document gets is a target only if no token has ended the answer.
        return [*pieces[:-1], ("", not token)]

    def _find_answers(self, chat: Chat, text: str) -> tuple[list[str], list[str]]:
        marked = list(chat.messages)
        for number in chat.answers:
            marked[number] = {"role": "assistant", "content": _MARK}
        frames = self._render(chat, marked).split(_MARK)
        contents = [chat.messages[number]["content"] for number in chat.answers]
        answers = _between(text, frames, contents)
        if answers is None:
            # A template may put an empty reasoning block before the mark, and a real one in the
            # text. The last answer then begins where generation would.
            prompt = self._render(chat, marked[:-1], add_generation_prompt=True)
            if _MARK.join(frames).startswith(prompt) and prompt != self._render(chat, marked[:-1]):
                frames = [*prompt.split(_MARK), frames[-1]]
                answers = _between(text, frames, contents)
        if answers is None:
            raise _UnusableChatError(
                "does not let the answers be found exactly: it leaves one out, repeats one, or "
                "writes other text that depends on one"
            )
        return frames, answers

    def _check_complete(self, chat: Chat, text: str) -> None:
        """Refuse a chat of which the template leaves out a message or the tools."""
        if chat.tools and text == self._render(chat._replace(tools=None), chat.messages):
            raise _UnusableChatError("leaves out the record's `tools`")
        if any(x.get("tool_calls") for x in chat.messages) and "tool_calls" not in self.source:
            raise _UnusableChatError("leaves out the record's `tool_calls`")
        for number, message in enumerate(chat.messages):
            if message["content"].strip() not in text:
                changed = list(chat.messages)
                changed[number] = message | {"content": _MARK}
                if self._render(chat, changed) == text:
                    role = message["role"][:40]
                    raise _UnusableChatError(f"leaves out message {number + 1}, of role {role!r}")

    def _render(self, chat: Chat, messages: list[dict[str, Any]], **options: bool) -> str:
        """The chat's text, as transformers renders it in its sandbox when a model is used."""
        from jinja2.exceptions import SecurityError, TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = self._tokenizer.special | options
        try:
            (text,), _ = render_jinja_template(
                [messages], chat.tools, chat_template=self.source, **variables
            )
        except (SecurityError, TemplateSyntaxError) as error:
            raise DataError(
                f"the tokenizer's chat template is broken ({error}). Mend it."
            ) from None
        except Exception as error:  # a template can raise anything
            raise _UnusableChatError(f"refuses this chat ({error})") from None
        return text

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        """Matches spaces, any added token that is not blank, and an EOS that follows at once."""
        added = (x.content for x in self._tokenizer.backend.get_added_tokens_decoder().values())
        tokens = "|".join(map(re.escape, sorted(filter(str.strip, added), key=len, reverse=True)))
        eos = re.escape(self._tokenizer.special["eos_token"])
        return re.compile(rf"\s*(?:{eos}|(?:{tokens})(?:{eos})?)")


def _between(text: str, frames: list[str], contents: list[str]) -> list[str] | None:
    """What `text` has between the frames: `contents`, or whatever else only one split gives."""
    if len(frames) != len(contents) + 1:
        return None
    for answers in (contents, [content.strip() for content in contents]):
        if text == "".join(itertools.chain(*zip(frames, [*answers, ""], strict=True))):
            return answers
    found = _split(text, frames)
    backwards = _split(text[::-1], [frame[::-1] for frame in reversed(frames)])
    return found if found and found == [x[::-1] for x in reversed(backwards)] else None


def _split(text: str, frames: list[str]) -> list[str]:
    """The parts between the frames, each as short as can be. Empty if the frames do not fit."""
    first, *middle, last = frames
    if not text.startswith(first) or not text[len(first) :].endswith(last):
        return []
    parts, start, stop = [], len(first), len(text) - len(last)
    for frame in middle:
        if (end := text.find(frame, start, stop)) < 0:
            return []
        parts.append(text[start:end])
        start = end + len(frame)
    return [*parts, text[start:stop]]
