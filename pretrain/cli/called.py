"""The process that `calling.call` starts. Its first argument is a file for the error message."""

import argparse
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from pretrain.cli.main import main
from pretrain.errors import USER_ERROR


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)  # a keyword must be spelled out

    def error(self, message: str) -> NoReturn:
        _complain(self.prog, message)
        sys.exit(USER_ERROR)


def _complain(_: str, message: str) -> None:
    Path(sys.argv[1]).write_bytes(os.fsencode(message))


def _stop_with_caller() -> None:
    os.read(0, 1)  # returns when the caller dies, however it dies
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may be ignoring it
    threading.Thread(target=_stop_with_caller, daemon=True).start()
    sys.exit(main(sys.argv[2:], _Parser, _complain))
