"""Keep text as text: in bash, and in `#SBATCH` lines, whose rules are not bash's."""

import os
import re
import shlex

from .errors import SlurmError
from .job import Shell

_PLAIN_OPTION = re.compile(r"[\w@%+=:,./-]*", re.ASCII)


def shell_word(text: object) -> str:
    """Quote text for bash, on one line: sbatch reads `#PBS` inside quotes, and refuses CRLF."""
    if isinstance(text, Shell):
        return f'"{text}"'
    word = str(text)
    if "\0" in word:
        raise SlurmError(f"{word!r} cannot be passed to a job; remove its NUL character")
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in os.fsencode(word)
    )
    return f"$'{''.join(spelt)}'"


def directive(option: str) -> str:
    """The `#SBATCH` line for `--name` or `--name=value`."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z0-9-]*", name):
        raise SlurmError(f"{option!r} is not an sbatch option; write --name or --name=value")
    # In a log's path, a backslash turns off Slurm's patterns and is then dropped.
    if not value.isprintable() or "\\" in value:
        raise SlurmError(
            f"Slurm cannot take {value!r} for {name}; "
            "choose a name with no backslash, line break or other control character"
        )
    if not _PLAIN_OPTION.fullmatch(value):
        value = '"' + value.replace('"', '\\"') + '"'
    return f"#SBATCH {name}{equals}{value}"
