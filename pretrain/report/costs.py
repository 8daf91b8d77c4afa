"""The section on what each result took: time, peak memory and the share of pairs."""

from collections.abc import Sequence

from pretrain.evaluation.formatting import cost_text

from .entries import entries_of, keys_of
from .figures import tokens
from .history import Key
from .page import Page
from .runs import Group

_TITLES = {
    "seconds": "Seconds, for all samples",
    "memory_gb": "Peak memory, GB",
    "pairs": "Query-key pairs computed, as a share of dense attention's",
}


def add_costs(page: Page, groups: Sequence[Group]) -> None:
    page.section("Costs")
    keys = keys_of(groups)
    lengths = sorted({key.length for key in keys}, key=lambda n: n or 0)
    entries = [
        (f"{task}: {entry.name}", entry.group, [entry.key(task, n) for n in lengths])
        for task in dict.fromkeys(key.task for key in keys)
        for entry in entries_of(groups, [x for x in keys if x.task == task])
    ]
    for measure, title in _TITLES.items():
        rows = [[name, *(_text(group, x, measure) for x in own)] for name, group, own in entries]
        with page.folded(title, is_open=measure == "seconds"):
            page.table(["", *(tokens(n) or "its own length" for n in lengths)], rows)


def _text(group: Group, key: Key, measure: str) -> str:
    text = cost_text(measure, group.cost(key)[measure])
    if text and measure == "seconds" and key.length:  # lm-eval's metric may be of some samples only
        text += f" ({group.rows(key)[0]['samples']:,} samples)"
    return text
