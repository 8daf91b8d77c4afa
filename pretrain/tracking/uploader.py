"""The process that uploads a live run. It ends when its parent says "finish", or dies."""

import json
import os
import sys
import threading
from pathlib import Path

from pretrain.errors import UserError

from .address import Address
from .store import connected
from .upload import Upload


def follow(run_dir: Path, address: Address, seconds: float, finish: threading.Event) -> bool:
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


def _listen(finish: threading.Event) -> None:
    for _ in sys.stdin:
        finish.set()
    os._exit(1)  # the pipe closes when the parent dies, however it dies


def _main() -> None:
    os.nice(10)
    run_dir, address, seconds = json.loads(sys.stdin.readline() or os._exit(1))
    finish = threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()
    whole = follow(Path(run_dir), Address(**address), seconds, finish)
    os._exit(0 if whole else 1)  # unloading MLflow would take most of a second


if __name__ == "__main__":
    _main()
