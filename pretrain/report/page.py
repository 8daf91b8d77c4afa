"""Collect the report's blocks and files. `page.html` lays the blocks out, and escapes all text."""

import base64
import contextlib
import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from data_prep.atomic import atomic_file
from pretrain.runs.evaluations import Variant

from .columns import SettingColumns

MISSING = "missing"
MARK = "*"  # follows a difference whose interval excludes zero
_SCORE = re.compile(r"(×?[-\d.,e+]+)(\*)?( [\[(].*)?")  # a number, any mark, any interval or notes
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


class Page:
    def __init__(self, path: Path, columns: SettingColumns) -> None:
        self.path, self.folder = path, path.with_name(f"{path.stem}-files")
        self._columns = columns
        self._blocks: list[dict[str, Any]] = []
        self._titles: dict[str, str] = {}  # by kind; they wait for something to stand under them
        self._files: dict[str, bytes | Iterable[Sequence[Any]]] = {}

    def section(self, title: str) -> None:
        """Begin a section. Like a heading, it is left out if it stays empty."""
        self._titles = {"section": title}

    def heading(self, title: str) -> None:
        self._titles["heading"] = title

    def note(self, text: str) -> None:
        self._add("note", text=text)

    def warning(self, text: str) -> None:
        self._add("warning", text=f"Take care: {text}")

    @contextlib.contextmanager
    def folded(self, title: str, is_open: bool = False) -> Iterator[None]:
        """Put what is added inside under a title that shows or hides it."""
        outer = self._blocks, self._titles
        self._blocks, self._titles = (inner := list[dict[str, Any]]()), {}
        yield
        self._blocks, self._titles = outer
        if inner:
            self._add("folded", title=title, is_open=is_open, blocks=inner)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Add a table, less its blank rows and columns. The first column names the rows."""
        kept = [n for n in range(1, len(header)) if any(x[n] not in ("", MISSING) for x in rows)]
        if kept:
            shown = (header, *(row for row in rows if any(row[1:])))
            self._add("table", rows=[[row[n] for n in (0, *kept)] for row in shown])

    def coloured(self, pieces: Sequence[tuple[str, float, str]]) -> None:
        """Add shaded text. A piece is its text, its strength from 0 to 1, and its tooltip."""
        self._add("coloured", pieces=pieces)

    def figure(self, name: str, figure: Figure) -> None:
        images = {kind: io.BytesIO() for kind in ("png", "pdf")}
        with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
            for kind, image in images.items():
                figure.savefig(image, format=kind, dpi=130)
                figure.set_layout_engine(None)  # laying it out again would take as long as drawing
        stem = self._stem(name)
        self._files |= {f"{stem}.{kind}": image.getvalue() for kind, image in images.items()}
        png = base64.b64encode(images["png"].getvalue()).decode()
        self._add("figure", name=name, inches=figure.get_figwidth(), png=png)

    def csv(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Add a CSV file. Only `write` reads `rows`, so a long table is never in memory."""
        self._files[f"{self._stem(name)}.csv"] = self._columns.added_to(header, rows)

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
        template = _TEMPLATES.get_template("page.html")
        text = template.render(blocks=self._blocks, missing=MISSING, split_score=_SCORE.fullmatch)
        with atomic_file(self.path) as file:
            file.write(text.encode("utf-8", "replace"))

    def _add(self, kind: str, **fields: Any) -> None:
        number = sum(block["kind"] == "section" for block in self._blocks)
        self._blocks += [{"kind": k, "title": v, "number": number} for k, v in self._titles.items()]
        self._blocks.append({"kind": kind} | fields)
        self._titles = {}

    def _stem(self, name: str) -> str:
        stem = re.sub(r"[^a-z0-9+]+", "-", name.lower()).strip("-")[:80]
        while any(taken.startswith(f"{stem}.") for taken in self._files):
            stem += "-2"
        return stem


def _escape_formula(value: Any) -> Any:
    """Quote a text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str | Variant) and re.match(r"\s*[=+@-]|[\t\r]", str(value))
    return f"'{value}" if is_formula else value
