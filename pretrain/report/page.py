"""The page and its files. Every text from outside is escaped here, and nowhere else."""

import base64
import contextlib
import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from data_prep.atomic import atomic_file

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Long-context report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: .5rem }
h2 { border-bottom: 1px solid #ddd; margin-top: 2rem }
body, summary { overflow-wrap: break-word }
nav { display: flex; flex-wrap: wrap; gap: 0 1rem }
summary { cursor: pointer; padding: .3rem 0 }
figure { display: inline-block; vertical-align: top; margin: .5rem 0; max-width: 100%; overflow-x: auto }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto; margin: 1rem 0 }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #e4e4e4; text-align: left; vertical-align: top; white-space: pre-wrap }
th { vertical-align: bottom }
tr > :first-child { position: sticky; left: 0; background: #fff; padding-left: 0; min-width: 8.5rem; overflow-wrap: anywhere }
td.score { white-space: nowrap } small { color: #666; display: block }
.missing, .note { color: #666 } .missing { font-style: italic }
@media (max-width: 40rem) { body { margin-top: 1rem } table { font-size: 13px } }
.text { font: 13px/1.7 monospace; white-space: pre-wrap; overflow-wrap: anywhere; border: 1px solid #ddd; padding: .7rem }
</style>
<h1>Long-context report</h1>
"""  # noqa: E501
MISSING = "missing"
_SCORE = re.compile(r"(×?[-\d.,e+]+)( [\[(].*)?")  # a number, and any interval or count of seeds


class Page:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.with_name(f"{path.stem}-files")
        self._parts: list[str] = []
        self._sections: list[str] = []
        self._titles: dict[str, str] = {}  # by tag; they wait for something to stand under them
        self._files: dict[str, bytes | Iterable[Sequence[Any]]] = {}

    def section(self, title: str) -> None:
        """Like a heading, it is left out if it stays empty."""
        self._titles = {"h2": title}

    def heading(self, title: str) -> None:
        self._titles["h3"] = title

    def note(self, text: str) -> None:
        self._add(f'<p class="note">{escape(text)}</p>')

    @contextlib.contextmanager
    def folded(self, title: str, is_open: bool = False) -> Iterator[None]:
        """What is added inside is shown or hidden by a click on the title."""
        outer, titles = self._parts, self._titles
        self._parts, self._titles = [], {}
        yield
        inner, self._parts, self._titles = self._parts, outer, titles
        if inner:
            summary = f"<summary>{escape(title)}</summary>"
            self._add(f"<details{' open' * is_open}>{summary}{''.join(inner)}</details>")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """The first column names the rows. Blank rows, and columns with no value, are left out."""

        def cell(text: str) -> str:
            if parts := _SCORE.fullmatch(text):
                more = f"<small>{escape(parts[2])}</small>" if parts[2] else ""
                return f"<td class=score>{escape(parts[1])}{more}</td>"
            return f"<td{' class=missing' * (text == MISSING)}>{escape(text)}</td>"

        kept = [n for n in range(1, len(header)) if any(x[n] not in ("", MISSING) for x in rows)]
        if kept:
            lines = ["".join(f"<th>{escape(header[n])}</th>" for n in (0, *kept))]
            lines += ["".join(cell(x[n]) for n in (0, *kept)) for x in rows if any(x[1:])]
            self._add(f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>")

    def coloured(self, pieces: Sequence[tuple[str, float, str]]) -> None:
        """Each is a text, a strength from 0 to 1, and what hovering shows."""
        spans = (
            f'<span style="background:rgb(230 120 0/{0.8 * strength:.2f})" title="{escape(title)}">'
            f"{escape(text)}</span>"
            for text, strength, title in pieces
        )
        self._add(f'<div class="text">{"".join(spans)}</div>')

    def figure(self, name: str, figure: Figure) -> None:
        images = {kind: io.BytesIO() for kind in ("png", "pdf")}
        with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
            for kind, image in images.items():
                figure.savefig(image, format=kind, dpi=130)
                figure.set_layout_engine(None)  # laying it out again would take as long as drawing
        stem = self._stem(name)
        self._files |= {f"{stem}.{kind}": image.getvalue() for kind, image in images.items()}
        data = base64.b64encode(images["png"].getvalue()).decode()
        # A figure shrinks with the page while its text can be read, and then scrolls.
        width, least = (round(n * figure.get_figwidth()) for n in (90, 50))
        self._add(
            f'<figure><img alt="{escape(name)}" width="{width}" style="min-width:{least}px" '
            f'src="data:image/png;base64,{data}"></figure>'
        )

    def csv(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """`rows` is read only by `write`, so a long table is never in memory."""
        self._files[f"{self._stem(name)}.csv"] = itertools.chain([header], rows)

    def write(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        listing = self.folder / ".written"  # so that an older report's files go, and no others
        for name in listing.read_text().split() if listing.exists() else ():
            (self.folder / Path(name).name).unlink(missing_ok=True)
        listing.write_text("\n".join(self._files))
        for name, content in self._files.items():
            path = self.folder / name
            if isinstance(content, bytes):
                path.write_bytes(content)
                continue
            with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as table:
                csv.writer(table).writerows(map(_escape_formula, row) for row in content)
        links = (f'<a href="#s{n}">{escape(title)}</a>' for n, title in enumerate(self._sections))
        text = "\n".join([_HEAD, f"<nav>{''.join(links)}</nav>", *self._parts, "</html>\n"])
        with atomic_file(self.path) as file:
            file.write(text.encode("utf-8", "replace"))

    def _add(self, part: str) -> None:
        if "h2" in self._titles:
            self._parts.append(f'<h2 id="s{len(self._sections)}">{escape(self._titles["h2"])}</h2>')
            self._sections.append(self._titles["h2"])
        if "h3" in self._titles:
            self._parts.append(f"<h3>{escape(self._titles['h3'])}</h3>")
        self._parts.append(part)
        self._titles = {}

    def _stem(self, name: str) -> str:
        stem = re.sub(r"[^a-z0-9+]+", "-", name.lower()).strip("-")[:80]
        while any(taken.startswith(f"{stem}.") for taken in self._files):
            stem += "-2"
        return stem


def _escape_formula(value: Any) -> Any:
    """A spreadsheet would run a text that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value) else value
