"""Find the secrets in settings and messages, and leave them out."""

import ast
import contextlib
import re
import shlex
from typing import Any

from data_prep.sources.remote import shown

from .task_names import FILES

_URL_KEYS = ("data.tokenizer", "init.model", *(f"evaluation.{x}" for x in ("corpus", *FILES)))
_SCHEME = r"\b([A-Za-z][\w+.-]*:(:|//)|https?:/)"
# In an override, a URL may have spaces and commas. It ends with its list, or where the next begins.
_URL_IN_OVERRIDE = re.compile(rf"""{_SCHEME}.*?(?=['"]?(\](,|$)|,[\s'"\[]*{_SCHEME}|$))""", re.S)
_URL_IN_TEXT = re.compile(rf"""{_SCHEME}\S*[^\s.,:;'")\]]""")

_SECRET_NAME = (
    r"[A-Z0-9_]*(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|(_|API)KEY|_(AUTH|JWT|PWD?)|CONNECTION_STRING)"
)
_NAMED_SECRET = re.compile(
    rf"""(?P<name>\b{_SECRET_NAME}[=:]|--(token|password)[= ])['"]?[^\s'"$`]\S*"""
)
_TUNING_NAME = re.compile(
    r"(NCCL|GLOO|CUDA|CUBLAS|CUDNN|(PY)?TORCH\w*|TRITON|OMP|MKL|UCX|FI|OMPI|SLURM|LC)_\w+"
    r"|LANG|\w*PATH|(?i:no_proxy)"
)
# A small number, a short word, a flag, a path, or a bare host.
_PLAIN_VALUE = re.compile(
    r"\d{0,5}|[A-Za-z]{1,5}|-\w|--[a-z-]+|/[\w./:-]*|https?://[\w.-]+(:\d+)?/?"
)
_TAKES_NO_SECRET = re.compile(
    r"module|ml|spack|conda|(micro)?mamba|source|\.|cd|mkdir|set|unset|ulimit|umask|scontrol"
)


def redacted(text: str) -> str:
    """A message or a shell line, without its URLs' secrets and values such as HF_TOKEN's."""
    return _NAMED_SECRET.sub(r"\g<name>***", _URL_IN_TEXT.sub(_shown_url, text))


def redacted_override(override: str) -> str:
    """`KEY=VALUE`, where the value may be a list or a sweep's axis, without its URLs' secrets."""
    return _URL_IN_OVERRIDE.sub(_shown_url, override)


def redacted_setting(key: str, value: Any) -> Any:
    """The value of a dotted key, as it may be stored. A list may come as run.json's text of it."""
    if key != "sweep" and not re.fullmatch(r"data\.(sources\.[\w-]+\.)?inputs", key):
        return shown(value) if value and key in _URL_KEYS else value
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            return str(redacted_setting(key, ast.literal_eval(value)))
        return redacted(value)
    return value and list(map(_redacted_row if key == "sweep" else shown, value))


def may_be_secret(name: str, value: str) -> bool:
    """Whether to keep an environment variable out of files: yes, unless it is plainly harmless."""
    if re.fullmatch(_SECRET_NAME, name.upper()) or redacted(value) != value:
        return True
    return not (_TUNING_NAME.fullmatch(name) or _PLAIN_VALUE.fullmatch(value))


def may_spell_secret(lines: str) -> bool:
    """Whether to keep shell lines out of files: yes, unless every word is plainly harmless."""
    # What the shell expands, as in HF_TOKEN=$(cat FILE), is not in the line.
    literal = re.sub(r"\S*://\S*\$\S*", "", lines)
    if redacted(literal) != literal:
        return True
    literal = re.sub(r"""\$\w+|\$\{\w+\}|[~'"]""", "", re.sub(r"[<>]+&?", " ", literal))
    for command in filter(None, map(str.split, re.split(r"\$\(|[;&|()`\n]", literal))):
        if not _TAKES_NO_SECRET.fullmatch(command[0]):
            words = command if "=" in command[0] else command[1:]
            sets = command[0] == "export" or "=" in command[0]
            pairs = (x.partition("=")[::2] if sets and "=" in x else ("", x) for x in words)
            if any(may_be_secret(name, value) for name, value in pairs if value):
                return True
    return False


def _redacted_row(row: str) -> str:
    try:
        words = shlex.split(row)
    except ValueError:  # an unclosed quote, which only `sweep` refuses
        words = row.split()
    public = [redacted_override(x) for x in words if "tracking.uri=" not in x]
    return row if public == words else shlex.join(public)


def _shown_url(match: re.Match[str]) -> str:
    url = re.sub(r"^(https?:/)(?!/)", r"\1/", match[0])  # one that was taken for a path
    return match[0] if shown(url) == url else shown(url)
