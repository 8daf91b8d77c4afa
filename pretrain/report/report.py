"""Write the report of some runs."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from data_prep.errors import explaining_full_disk
from pretrain.errors import UserError

from .comparison import add_comparison
from .costs import add_costs
from .figures import STYLE
from .inside import add_inside
from .names import encoding_of
from .page import Page
from .paired import Baseline
from .results import add_scores
from .runs import Group, load_groups, never_started
from .training import add_curves, add_gates, add_overview


def write_report(paths: Sequence[Path], out: Path, baseline: Path | None = None) -> Path:
    """Write the page to `out`, and return the folder beside it with the figures and tables."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out {out}: name a file that ends in .html")
    groups, page = load_groups(paths), Page(out)
    against = Baseline(choose_baseline(groups, baseline))
    with matplotlib.rc_context(STYLE):
        add_comparison(page, groups, against)
        if absent := never_started(paths):
            page.note(f"Take care: submitted, but not started: {'; '.join(absent)}.")
        add_scores(page, groups, against)
        add_costs(page, groups)
        add_curves(page, groups, against)
        add_gates(page, groups)
        add_inside(page, groups)
        add_overview(page, groups)
    with explaining_full_disk(f"write {out} and {page.folder}", UserError):
        page.write()
    return page.folder


def choose_baseline(groups: Sequence[Group], folder: Path | None) -> Group:
    """The group in `folder`, else the plainest RoPE, else the first. Those with scores go first."""
    if folder:
        own = [x for x in groups for run in x.runs if run.folder == folder.resolve()]
        if own := own or [x for x in groups for y in x.runs if folder.resolve() in y.evaluations]:
            return own[0]
        raise UserError(f"--baseline {folder} is not among the runs; give the folder of one")

    def rank(group: Group) -> tuple[bool, float]:
        settings = group.runs[0].settings
        is_rope = settings and encoding_of(settings) == "rope"
        parts = group.name.count(", ") + (group.name != "rope") if is_rope else math.inf
        return not any(run.results for run in group.runs), parts

    return min(groups, key=rank)
