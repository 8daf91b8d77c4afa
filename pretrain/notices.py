"""Show a library's warnings as a command should."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Within the block, print each warning once, and without its line of source."""
    show = functools.cache(lambda text: print(f"warning: {text}", file=sys.stderr))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: show(str(message))
        yield
