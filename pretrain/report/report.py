"""Write the report of some runs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib

from data_prep.errors import explaining_full_disk
from pretrain.errors import UserError

from .columns import SettingColumns
from .comparison import add_comparison
from .costs import add_costs
from .figures import STYLE
from .inside import add_inside
from .names import encoding_of, names_of
from .page import Page
from .paired import Baseline
from .results import add_scores
from .runs import Group, group_in, load_groups, never_started
from .training import add_curves, add_gates, add_overview


def write_report(
    paths: Sequence[Path],
    out: Path,
    baseline: Path | None = None,
    names: Mapping[Path, str] | None = None,
) -> Path:
    """Write the page to `out`, and return the folder beside it with the figures and tables."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out {out}: name a file that ends in .html")
    groups, absent = load_groups(paths, names), never_started(paths)
    # A sweep's report job is queued with its baseline, which may then fail before it starts.
    lost = next((x for x in absent if baseline and x.resolve() == baseline.resolve()), None)
    against = Baseline(choose_baseline(groups, None if lost else baseline))
    page = Page(out, SettingColumns(groups))
    with matplotlib.rc_context(STYLE):
        add_comparison(page, groups, against)
        if absent:
            page.warning(f"submitted, but not started: {'; '.join(x.name for x in absent)}.")
        if lost:
            page.warning(f"the report cannot compare with {lost.name}, so it chose a baseline.")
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
    """The group in `folder` or of that name, else the plainest RoPE, else the first.

    Those with scores go first.
    """
    if folder:
        named = (group for group in groups if Path(group.name) == folder)
        if found := group_in(groups, folder) or next(named, None):
            return found
        raise UserError(f"--baseline {folder} is not among the runs; give one's folder or name")
    # The names that settings give, since the user's own say nothing of how plain a run is.
    trained = {x.name: x.runs[0].settings for x in groups if x.runs[0].settings}
    names = dict(zip(trained, names_of(list(trained.values())), strict=True))

    def rank(group: Group) -> tuple[bool, float]:
        name = names.get(group.name, "")
        is_rope = name and encoding_of(trained[group.name]) == "rope"
        parts = name.count(", ") + (name != "rope") if is_rope else math.inf
        return not any(run.results for run in group.runs), parts

    return min(groups, key=rank)
