"""The files of a folder on a web server, from the links of its listing.

fsspec's own reader takes sorting links for files, drops names that begin with `http`, and passes
over a subfolder that fails to load.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from data_prep.errors import DataError
from data_prep.sources.folders import is_junk

_TITLE = re.compile(rb"<title>\s*(Index of|Directory listing for) /", re.IGNORECASE)
_NEXT = re.compile(r"\W*(next( page)?|(show|load) more)\W*", re.IGNORECASE)
_PAGE_TEXT = re.compile(r"\d+|[>»›→]+|\W*(more|older|last)\W*", re.IGNORECASE)
_PAGE_PATH = re.compile(r"/(page|index)[/_-]?\d+(\.html?|\.php)?", re.IGNORECASE)
_PAGE_KEY = re.compile(
    r"(^|[&;])(p|pg|[\w-]*(page|offset|marker|cursor|token|after)\w*|start|skip|from)=",
    re.IGNORECASE,
)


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
        own = urlsplit(urljoin(folder, "."))
        queries: dict[str, set[str]] = {}
        for link in map(urlsplit, self._links_of_all_pages(folder)):
            is_inside = link.hostname == own.hostname and link.path.startswith(own.path)
            if is_inside and (name := link.path.removeprefix(own.path)):
                queries.setdefault(name, set()).add("" if name.endswith("/") else link.query)
        # A file may have a second link, such as `?download`. A signed one needs its query.
        return [f"{name}?{min(x)}".removesuffix("?") for name, x in sorted(queries.items())]

    def _links_of_all_pages(self, folder: str) -> set[str]:
        """Where a listing's pages link to, apart from each other."""
        own, pages, found = urlsplit(folder), [folder], set[str]()
        contents: set[frozenset[str]] = set()
        for page in pages:
            parser = _Links(page)
            parser.feed(self._read(page).decode(errors="replace"))
            turns = [link.url for link in parser.found if link.turns_page(folder)]
            links = {link.url for link in parser.found}.difference(turns)
            found |= links
            # Past its end, a server may give an empty page or the last one, and still link on.
            if (content := frozenset(urlsplit(x).path for x in links)) not in contents:
                contents.add(content)
                pages += dict.fromkeys(url for url in turns if url not in pages)
            if any(urlsplit(url).hostname != own.hostname for url in turns):
                raise DataError(
                    f"the listing of {own.hostname}{own.path} goes on at another host or in a "
                    "script, so not all its files can be found. Name the files' URLs."
                )
        return found.difference(pages)


class _Link(NamedTuple):
    url: str
    is_next: bool  # by its `rel`
    text: str = ""

    def turns_page(self, folder: str) -> bool:
        """Whether it leads to another page of the folder's listing."""
        link, text = urlsplit(self.url), self.text.strip()
        path = unquote(link.path).rstrip("/")
        if self.is_next or (_NEXT.fullmatch(text) and not path.endswith(f"/{text.rstrip('/')}")):
            return True
        own = urlsplit(folder)
        own_path, has_page_text = unquote(own.path).rstrip("/"), _PAGE_TEXT.fullmatch(text)
        is_same = re.sub(r"/index\.\w+$", "", path) == own_path
        by_query = is_same and link.query and (has_page_text or _PAGE_KEY.search(link.query))
        by_path = has_page_text and _PAGE_PATH.fullmatch(path.removeprefix(own_path))
        return bool(link.hostname == own.hostname and (by_query or by_path))


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[_Link] = []
        self._page, self._is_in_link = page, False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        href, is_next = dict(attrs).get("href"), "next" in (dict(attrs).get("rel") or "").split()
        if href and (tag == "a" or (tag == "link" and is_next)):
            self.found.append(_Link(urldefrag(urljoin(self._page, href)).url, is_next))
            self._is_in_link = tag == "a"

    def handle_data(self, data: str) -> None:
        if self._is_in_link:
            self.found[-1] = self.found[-1]._replace(text=self.found[-1].text + data)

    def handle_endtag(self, tag: str) -> None:
        self._is_in_link &= tag != "a"
