"""Run a command in a new process, show what it prints, and raise what went wrong."""

import codecs
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from pretrain.errors import RESUME_ME, USER_ERROR, RankError, StoppedError, UserError

_LAST_CHARACTERS = 4000  # of the output, for a failure that left no message


def call(words: list[str]) -> None:
    """A `KeyboardInterrupt` reaches the command as Ctrl-C, and is raised once that has ended."""
    with tempfile.TemporaryDirectory(prefix="pretrain-") as folder:
        # A file and not a pipe: the command must be able to print, and save, after we have died.
        log, complaint = Path(folder, "log"), Path(folder, "complaint")
        with (
            log.open("ab") as written,
            log.open("rb") as printed,
            subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", f"{__package__}.called", complaint, *words],
                stdin=subprocess.PIPE,  # closing it asks the command to stop
                stdout=written,
                stderr=written,
                start_new_session=True,  # so that it gets each Ctrl-C once, from us
            ) as process,
        ):
            relay = _Relay(printed)
            _wait(process, relay)
        if (code := process.returncode) == 0:
            return
        if code in (RESUME_ME, -signal.SIGTERM, -signal.SIGUSR1):
            raise StoppedError(f"a signal stopped `pretrain {words[0]}`; call it again to go on")
        ending = f"`pretrain {words[0]}` ended with status {code}:\n{relay.last.strip()}"
        message = os.fsdecode(complaint.read_bytes()) if complaint.exists() else ending
        raise (UserError if code == USER_ERROR else RankError)(message)


class _Relay:
    """Copies to `sys.stderr`, which a notebook shows under the cell."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._decoder = file, codecs.getincrementaldecoder("utf-8")("replace")
        self.last = ""

    def copy(self) -> None:
        if text := self._decoder.decode(self._file.read()):
            self.last = (self.last + text)[-_LAST_CHARACTERS:]
            print(text, end="", file=sys.stderr, flush=True)


def _wait(process: subprocess.Popen[bytes], relay: _Relay) -> None:
    interrupted = False
    while True:
        try:
            while process.poll() is None:
                relay.copy()
                time.sleep(0.05)
            break
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
    relay.copy()
    if interrupted:
        raise KeyboardInterrupt
