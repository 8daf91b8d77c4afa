"""Lay out a table for a terminal."""

from collections.abc import Collection, Iterator, Sequence


def aligned(rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> Iterator[str]:
    """A line for each row. The columns numbered in `right` are aligned on that side."""
    texts = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        cells = (
            x.rjust(widths[n]) if n in right else x.ljust(widths[n]) for n, x in enumerate(row)
        )
        yield "  ".join(cells).rstrip()
