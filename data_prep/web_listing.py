"""The files of a folder on a web server, from the links of its listing.

fsspec's own reader takes sorting links for files, drops names that begin with `http`, and passes
over a subfolder that fails to load.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

from data_prep.folders import is_junk

_TITLE = re.compile(rb"<title>\s*(Index of|Directory listing for) /", re.IGNORECASE)


class WebListing:
    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read
        self._entries = cache(self._find_entries)

    def is_listing(self, url: str) -> bool:
        """Whether the page is one that Apache, nginx or Python made for a folder."""
        return bool(_TITLE.search(self._read(url)))

    def names(self, folder: str) -> list[str]:
        return [entry.rstrip("/") for entry in self._entries(folder.rstrip("/") + "/")]

    def walk(self, folder: str, depth: float) -> Iterator[str]:
        """The URLs of the files that lie at most `depth` levels down."""
        folder = folder.rstrip("/") + "/"
        for entry in self._entries(folder):
            if not entry.endswith("/"):
                yield folder + entry
            elif depth > 1 and not is_junk(entry[:-1]):
                yield from self.walk(folder + entry, depth - 1)

    def _find_entries(self, folder: str) -> list[str]:
        """Links into the folder, relative to it. A subfolder's ends with a slash."""
        links, own = _Links(), urlsplit(urljoin(folder, "."))
        links.feed(self._read(folder).decode(errors="replace"))
        queries: dict[str, set[str]] = {}
        for href in links.found:
            link = urlsplit(urljoin(folder, href))
            is_inside = link.hostname == own.hostname and link.path.startswith(own.path)
            if is_inside and (name := link.path.removeprefix(own.path)):
                queries.setdefault(name, set()).add("" if name.endswith("/") else link.query)
        # A file may have a second link, such as `?download`. A signed one needs its query.
        return [f"{name}?{min(x)}".removesuffix("?") for name, x in sorted(queries.items())]


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.found.append(href)
