"""The process that uploads a live run. It ends when its parent says "finish", or dies."""

import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from pretrain.errors import UserError
from pretrain.processes import asked_to_finish

from .address import Address
from .store import connected
from .upload import Upload


def keep_uploading(
    run_dir: Path, address: Address, seconds: float, finish: threading.Event
) -> bool:
    """Return whether the store has the whole run."""
    failures = 0
    while True:
        last_try = finish.is_set()
        try:
            with connected(address) as client:
                upload = Upload(client, run_dir)
                upload.send_status()
                while True:
                    last_try = finish.is_set()
                    upload.catch_up()
                    upload.send_evaluations()  # a job on another node may not write to SQLite
                    if failures:
                        print("MLflow has caught up.", file=sys.stderr)
                        failures = 0
                    if last_try:
                        upload.send_status()
                        return True
                    finish.wait(seconds)
        except UserError as error:
            if not failures:
                print(f"Cannot upload to MLflow at {error}. No step is lost.", file=sys.stderr)
            if last_try:
                return False
            failures += 1
            finish.wait(seconds * min(failures, 12))


def upload_until_finished(run_dir: Path, address: Address, seconds: float) -> NoReturn:
    """Run as the uploader's process. It exits with 0 if the store has the whole run."""
    os.nice(10)
    with contextlib.redirect_stdout(None):
        is_whole = keep_uploading(run_dir, address, seconds, asked_to_finish)
    os._exit(0 if is_whole else 1)  # unloading MLflow would take most of a second
