"""Show how far an evaluation is, and stop it between two batches."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from pretrain.errors import StoppedError
from pretrain.signals import stop_requested


def progress_bar(total: int, left: int) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(
        total=total, initial=total - left, unit="sample", mininterval=interval, maxinterval=60,
        disable=not total,
    )  # fmt: skip


def begin_batch(bar: tqdm, cell: Sequence[Any]) -> None:
    """Stop if asked to, or else show the cell's task, length and decoder on the bar."""
    if stop_requested():
        bar.write("Stopped. Run again to go on from the samples so far.", sys.stderr)
        raise StoppedError
    bar.set_description(" ".join(str(x) for x in cell if x), refresh=False)
