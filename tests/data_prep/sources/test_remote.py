import functools
import gzip
import http.server
import io
import threading
from pathlib import Path
from urllib.parse import quote, urlsplit

import fsspec
import pytest

from data_prep.errors import DataError
from data_prep.prepare import prepare
from data_prep.sources.web_listing import WebListing
from tests.data_prep.corpora import TEXTS, json_lines, texts_of
from tests.data_prep.readers.test_readers import RECORDS, parquet


class Handler(http.server.SimpleHTTPRequestHandler):
    """It knows no ranges, breaks off a file named `cut`, and hangs up on a folder named `down`.

    A listing has two names a page.
    """

    def list_directory(self, path):
        if "down" in self.path:
            return None
        number = int(urlsplit(self.path).query.removeprefix("page=") or 1)
        names = sorted(quote(x.name) + "/" * x.is_dir() for x in Path(path).iterdir())
        names = names[2 * number - 2 : 2 * number]
        # As Apache, Caddy and others write them.
        links = ["?C=N;O=D", "?C=M&amp;O=A", "/", "../", "./", "#top", "mailto:a@b", "/cut.jsonl"]
        links += [f"?page={number + 1}"]  # even after the last
        links += [form.format(x) for x in names for form in ("{}", "./{}?download", "{}#L1")]
        page = f"<title>Index of {self.path}</title>" + "".join(f'<a href="{x}">' for x in links)
        self.send_response(200)
        self.send_header("Content-Length", len(page))
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        return io.BytesIO(page.encode())

    def copyfile(self, source, output):
        output.write(source.read(20 if "cut" in self.path else -1))

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "site" / "corpus"
    folder.mkdir(parents=True)
    (folder / "a b.jsonl.gz").write_bytes(gzip.compress(json_lines(TEXTS).encode()))
    (folder / "b.parquet").write_bytes(parquet(RECORDS[:2]))
    (folder / "sub").mkdir()
    for name in ("sub/http.txt", "_SUCCESS", ".hidden"):
        (folder / name).write_text(name)
    (folder.parent / "broken/down").mkdir(parents=True)
    (folder.parent / "broken/a.txt").write_text("a")
    (folder.parent / "page").mkdir()
    (folder.parent / "page/index.html").write_text("<p>A page.")
    (folder.parent / "cut.jsonl").write_text(json_lines(TEXTS))
    handler = functools.partial(Handler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("corpus/a b.jsonl.gz?signature=x", TEXTS),
        ("corpus/*.parquet", TEXTS[:2]),
        ("corpus/*", TEXTS + TEXTS[:2]),
        ("corpus/**/*.txt", ["sub/http.txt"]),
        ("corpus/", [*TEXTS, *TEXTS[:2], "sub/http.txt"]),
        ("corpus", [*TEXTS, *TEXTS[:2], "sub/http.txt"]),
        ("page", ["<p>A page."]),
    ],
)
def test_a_file_a_glob_and_a_folder_on_a_web_server(site, tmp_path, path, expected):
    assert texts_of(prepare([f"{site}/{path}"], tmp_path / "data").path) == expected


@pytest.mark.parametrize(("path", "cause"), [("typo.jsonl", "404"), ("cut.jsonl", "")])
def test_a_failed_download_is_never_skipped_and_shows_no_secret(site, tmp_path, path, cause):
    url = f"{site.replace('//', '//me:secret@')}/{path}?key=secret"
    with pytest.raises(DataError, match=f"cannot fetch {site}/{path} .*{cause}") as raised:
        prepare([url], tmp_path / "data", skip_bad=True)
    assert "secret" not in str(raised.value)


def test_a_subfolder_that_does_not_load_is_not_passed_over(site, tmp_path):
    with pytest.raises(DataError, match="cannot fetch"):
        prepare([f"{site}/broken/"], tmp_path / "data")


@pytest.mark.parametrize(
    "link",
    [
        '<a href="?sort=name&amp;offset=1"><img></a>',
        '<a href="?n=2"> 2 </a>',
        '<a href="page/2/"><b>Next</b> &raquo;</a>',
        '<a href="page/2/">2</a>',
        '<a href="index2.html">&raquo;</a>',
        '<link rel="next" href="more.html">',
        '<a href="index.php?page=2">last</a>',
    ],
)
def test_the_ways_in_which_a_listing_goes_on(link):
    folder = "http://127.0.0.1/corpus/"
    first = f'<a href="a.txt">a.txt</a> <a href="next">next</a> <a href="?zip">all</a> {link}'
    second = '<a href="/corpus/b.txt">b.txt</a> <a href="/corpus/">1</a>'
    listing = WebListing(lambda url: (first if url == folder else second).encode())
    assert listing.names(folder) == ["a.txt", "b.txt", "next"]


def test_one_page_of_a_listing_is_no_document(site, tmp_path):
    with pytest.raises(DataError, match="one page of a listing"):
        prepare([f"{site}/corpus/?page=2"], tmp_path / "data")


def test_a_listing_that_cannot_be_followed_is_refused():
    listing = WebListing(lambda _: b'<a href="a.txt"></a><a href="javascript:more()">Next</a>')
    with pytest.raises(DataError, match="not all its files can be found"):
        listing.names("http://127.0.0.1/corpus/")


def test_any_other_file_system(tmp_path):
    memory = fsspec.filesystem("memory")
    for name in ("a/1.txt", "a/.hidden", "a/b/2.txt", "3.txt"):
        memory.pipe(f"/{tmp_path.name}/{name}", name.encode())
    urls = [f"memory://{tmp_path.name}/{name}" for name in ("a", "*.txt")]
    assert texts_of(prepare(urls, tmp_path / "data").path) == ["a/1.txt", "a/b/2.txt", "3.txt"]
    with pytest.raises(DataError, match="cannot fetch nothing://x"):
        prepare(["nothing://x"], tmp_path / "other")
