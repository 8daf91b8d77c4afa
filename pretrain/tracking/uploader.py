"""The process that uploads a live run. It ends when its parent says "finish", or dies."""

import os
import sys
from typing import NoReturn

from pretrain.errors import UserError
from pretrain.processes import asked_to_finish

from .destination import Destination
from .upload import Upload


def upload_until_finished(destination: Destination, seconds: float) -> NoReturn:
    """Upload every `seconds`, and retry after a failure. Exit with 0 once the run is sent."""
    os.nice(10)
    sys.stdout, name, failures = None, destination.name, 0
    while True:
        last_try = asked_to_finish.is_set()
        try:
            with Upload.to(destination) as upload:
                upload.send_status()
                while True:
                    last_try = asked_to_finish.is_set()
                    upload.catch_up()
                    if failures:
                        print(f"{name} has caught up.", file=sys.stderr)
                        failures = 0
                    if last_try:
                        upload.send_status()
                        os._exit(0)  # unloading MLflow would take most of a second
                    asked_to_finish.wait(seconds)
        except UserError as error:
            if not failures:
                print(f"Cannot upload to {name} at {error}. No step is lost.", file=sys.stderr)
            if last_try:
                os._exit(1)
            failures += 1
            asked_to_finish.wait(seconds * min(failures, 12))
