"""Files behind fsspec URLs. A task downloads one file at a time, and reads the local copy."""

import contextlib
import glob
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from data_prep.errors import DataError, TransientError
from data_prep.sources.folders import Folders, glob_root
from data_prep.sources.web_listing import WebListing

# The keys under which the various file systems report a file's version.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "Last-Modified", "mtime")
# Outside the web a `?` is also a glob's, and a query that only picks a version is no secret.
_QUERY = re.compile(r"\?(?!(versionid|generation)=[^&]*$)[\w.-]+=.*", re.IGNORECASE | re.DOTALL)
# People paste passwords as they are, so one may have a slash. A port is not one.
_LOGIN = re.compile(r"(?<=://)[^/:\[]*:([^/]*@|(?!\d+/)[^@]*@([^/]*@)?)")


def is_url(name: str) -> bool:
    return bool(re.match(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", name, re.IGNORECASE))


def shown(url: str) -> str:
    """The URL without its password or signed query, so that it is safe to print."""
    if not is_url(url):
        return url
    links = re.split(r"::(?=[a-z][\w+.-]*:(?::|//))", url, flags=re.IGNORECASE)  # fsspec's chain
    return "::".join(map(_shown_link, links))


def _shown_link(url: str) -> str:
    url = _LOGIN.sub("", _QUERY.sub("", url))
    # Elsewhere a name with no password is no token: Azure puts the container there.
    return re.sub(r"://[^/]*@", "://", url).partition("?")[0] if _is_web(url) else url


def find(url: str) -> list[tuple[str, int, str]]:
    """The URL, size and version of each file that `url` names. It may be a folder or a glob."""
    with _explaining_fetch_errors(url):
        return _find_on_the_web(url) if _is_web(url) else _find_in_file_system(url)


def download(url: str, size: int, target: Path) -> None:
    """Copy `url` to `target`, and check it against `size` unless that is 0, for unknown."""
    with target.open("wb") as copy, _explaining_fetch_errors(url):
        fs, path = _locate(url)
        options = {"block_size": 0} if _is_web(url) else {}  # stream: ranges may be unsupported
        with fs.open(path, "rb", **options) as source:
            shutil.copyfileobj(source, copy, 1 << 23)
        if size and copy.tell() != size:
            raise EOFError(f"{copy.tell():,} of its {size:,} bytes came")


def _find_in_file_system(url: str) -> list[tuple[str, int, str]]:
    fs, path = _locate(url)
    is_glob = glob.has_magic(path)
    if not (is_glob or fs.isdir(path)):
        return [_entry(url, fs.info(path))]
    base = url.removesuffix("/").removesuffix(path.rstrip("/"))

    def url_of(name: str) -> str:
        return base + name if base != url.removesuffix("/") else fs.unstrip_protocol(name)

    def list_names(folder: str) -> Iterator[str]:
        return (PurePosixPath(name).name for name in fs.ls(folder, detail=False))

    found = (fs.glob if is_glob else fs.find)(path, detail=True)
    files = sorted(x for x, info in found.items() if info["type"] == "file" and not x.endswith("/"))
    folders = Folders(list_names, fs.cat_file, lambda name: shown(url_of(name)))
    return [
        _entry(url_of(name), fs.info(name) if found[name]["size"] is None else found[name])
        for name in folders.select(glob_root(path) if is_glob else path, files, is_glob)
    ]


def _find_on_the_web(url: str) -> list[tuple[str, int, str]]:
    from fsspec.utils import glob_translate

    def read(page: str) -> bytes:
        return _locate(page)[0].cat_file(page)

    listing, is_glob = WebListing(read), "*" in shown(url)
    if not (is_glob or url.endswith("/")):
        info = _locate(url)[0].info(url)
        if shown(url).endswith("/") and info.get("mimetype") == "text/html":
            raise DataError(
                f"{shown(url)} with a query is one page of a listing. Leave the query out."
            )
        # A server redirects a folder's name to the same with a slash, and so it may any page's.
        if "?" in url or not (info.get("url", "").endswith("/") and listing.is_listing(url)):
            return [_entry(url, info)]
    root = glob_root(url, "*") if is_glob else url
    depth = url[len(root) :].count("/") if is_glob and "**" not in url else math.inf
    pattern = glob_translate(url[len(root) + 1 :]) if is_glob else ""
    files = sorted(x for x in listing.walk(root, depth) if re.match(pattern, x[len(root) + 1 :]))
    selected = Folders(listing.names, read, shown).select(root, files, is_glob)
    return [_entry(file, _locate(file)[0].info(file)) for file in selected]


def _locate(url: str) -> tuple[Any, str]:
    import fsspec

    if _is_web(url):
        import aiohttp

        # By default, a download may take five minutes in all and ignores the proxy settings.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)
        options = {"timeout": timeout, "trust_env": True}
        return fsspec.filesystem("http", client_kwargs=options, encoded="%" in url), url
    return fsspec.url_to_fs(url)


def _entry(url: str, info: dict[str, Any]) -> tuple[str, int, str]:
    return url, info["size"] or 0, str(next((info[x] for x in _VERSION_KEYS if info.get(x)), ""))


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


@contextlib.contextmanager
def _explaining_fetch_errors(url: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = error.__cause__ or error
        text = "not found" if isinstance(cause, FileNotFoundError) else str(cause)
        text = re.sub(r",? ?(url=)?\S*://\S*", "", text).partition("\n")[0] or type(cause).__name__
        hidden = set(re.findall(r"\w+", url)) - set(re.findall(r"\w+", shown(url)))
        text = re.sub(r"\w+", lambda word: "***" if word[0] in hidden else word[0], text)
        permanent = isinstance(
            cause, FileNotFoundError | PermissionError | ImportError | ValueError
        )
        permanent |= getattr(cause, "status", None) in (401, 403, 404)
        raise (DataError if permanent else TransientError)(
            f"cannot fetch {shown(url)} ({text}). Check the URL, and run again."
        ) from None
