"""Write the report of some runs."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib

from data_prep.errors import explaining_full_disk
from pretrain.errors import UserError
from pretrain.report import training

from .figures import STYLE
from .inside import inside
from .page import Page
from .results import scores
from .runs import load_groups


def write_report(paths: Sequence[Path], out: Path) -> Path:
    """Return the folder beside `out` that has the figures and tables as files."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out {out}: name a file that ends in .html")
    groups, page = load_groups(paths), Page(out)
    page.note(
        "Runs that differ only in their seed are averaged. Brackets and bands are 95% intervals: "
        "over the samples, or over the seeds where that is wider."
    )
    with matplotlib.rc_context(STYLE):
        for section in (training.overview, training.curves, scores, training.gates, inside):
            section(page, groups)
    with explaining_full_disk(f"write {out} and {page.folder}", UserError):
        page.write()
    return page.folder
