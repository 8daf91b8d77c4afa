"""The columns that end every CSV file: one for each setting that differs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pretrain.runs.evaluations import Variant

from .entries import keys_of
from .names import as_text, differing
from .runs import Group


class SettingColumns:
    def __init__(self, groups: Sequence[Group]) -> None:
        trained = {x.name: x.runs[0].settings for x in groups if x.runs[0].settings}
        variants = {key.variant: _settings(key.variant) for key in keys_of(groups)}
        names = dict.fromkeys(name for own in variants.values() for name in own)
        columns = {f"evaluation.{x}": [own.get(x) for own in variants.values()] for x in names}
        self._by_header = {
            "run": _table(trained, differing(list(trained.values()))),
            "decoder": _table(variants, {k: x for k, x in columns.items() if len(set(x)) > 1}),
        }

    def added_to(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[list[Any]]:
        """The header and the rows, with the settings of each row's `run` and `decoder`."""
        tables = {header.index(x): y for x, y in self._by_header.items() if x in header}
        yield [*header, *(name for names, _ in tables.values() for name in names)]
        for row in rows:
            own = (cells.get(row[n], [None] * len(names)) for n, (names, cells) in tables.items())
            yield [*row, *(cell for cells in own for cell in cells)]


def _settings(variant: Variant) -> dict[str, Any]:
    fields = variant._asdict() | dict(variant.sampling)
    return {name: x for name, x in fields.items() if name not in ("decoder", "sampling")}


def _table(owners: Iterable[Any], columns: dict[str, list[Any]]) -> tuple[list[str], dict]:
    """The columns' names, and each owner's cells. Numbers stay numbers, for a spreadsheet."""

    def cell(value: Any) -> Any:
        return value if value is None or type(value) in (int, float) else as_text(value)

    return list(columns), {x: [cell(y[n]) for y in columns.values()] for n, x in enumerate(owners)}
