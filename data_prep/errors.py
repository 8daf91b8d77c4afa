"""The errors of data preparation, and the wording of a failed write."""

import contextlib
import errno
from collections.abc import Iterable, Iterator

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DataError(Exception):
    """A fault in the user's corpus, tokenizer or data set: what, where, and how to mend it."""


class TransientError(DataError):
    """A failure that may pass. The command exits 1, and a Slurm job is retried."""


@contextlib.contextmanager
def explaining_full_disk(
    action: str, kind: type[Exception] = DataError, otherwise: str = "choose another --out"
) -> Iterator[None]:
    """Raise `kind` for a write that fails in the block. `action` is such as `write PATH`."""
    try:
        yield
    except OSError as error:
        raise kind(failed_write(error, action, otherwise)) from None


def failed_write(error: OSError, action: str, otherwise: str = "choose another --out") -> str:
    cause = error.strerror or error
    if error.errno in (*NO_ROOM, None):  # libraries written in Rust give no errno
        return f"cannot {action}: {cause}. Make room there and run again, or {otherwise}."
    return f"cannot {action}: {cause}{f' ({error.filename})' if error.filename else ''}."


def some_of(names: Iterable[str], most: int = 4) -> str:
    """The first names for a message, as in `a, b and 7 more`."""
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
