import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import struct
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import DataError
from data_prep.preparation import tasks
from data_prep.readers import Bad, json_values, locate, multistream, records
from data_prep.sources.inputs import find_files
from tests.data_prep.corpora import TEXTS, json_lines

pytestmark = pytest.mark.quick


def parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(rows, writer):
    table, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with writer(file, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression="zstd")) as out:
        out.write_table(table, 4)
    return file.getvalue()


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


CLEAN = json_lines(TEXTS)
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
GOOD = b'{"text": "fine"}\n'

SAME_DOCUMENTS = {
    "clean.jsonl": CLEAN.encode(),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "concatenated.jsonl": b"".join(json_lines([text]).encode("utf-8-sig") for text in TEXTS),
    "crlf.jsonl": json_lines(TEXTS, end="\r\n").encode(),
    "cr.jsonl": json_lines(TEXTS, end="\r").encode(),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "utf16-big.jsonl": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf16-unmarked.jsonl": CLEAN.encode("utf-16-le"),
    "utf16-big-unmarked.json": json.dumps(RECORDS).encode("utf-16-be"),
    "utf32.jsonl": CLEAN.encode("utf-32"),
    "blank-lines.jsonl": ("\n" + json_lines(TEXTS, end="\n \t\n\n")).encode(),
    "no-last-newline.jsonl": CLEAN[:-1].encode(),
    "UPPER.JSONL": CLEAN.encode(),
    "lines.json": CLEAN.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented-array.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "indented-records.jsonl": "\n".join(json.dumps(r, indent=2) for r in RECORDS).encode(),
    "capital-key.jsonl": json_lines(TEXTS, key="Text").encode(),
    "nan.jsonl": "\n".join(json.dumps({**r, "score": float("nan")}) for r in RECORDS).encode(),
    "packed.jsonl.GZ": gzip.compress(CLEAN.encode("utf-16")),
    "two-members.jsonl.gz": gzip.compress(CLEAN[:9].encode()) + gzip.compress(CLEAN[9:].encode()),
    "packed-without-saying.jsonl": gzip.compress(CLEAN.encode()),
    "unpacked-by-a-browser.jsonl.gz": CLEAN.encode(),
    "part-00000.gz": gzip.compress(CLEAN.encode()),
    "frames.jsonl.zst": zstd.compress(CLEAN[:9].encode()) + zstd.compress(CLEAN[9:].encode()),
    "streams.jsonl.bz2": bz2.compress(CLEAN[:9].encode(), 1) + bz2.compress(CLEAN[9:].encode()),
    "padded.jsonl.xz": bytes(70_000).join(
        lzma.compress(x.encode()) for x in (CLEAN[:9], "", CLEAN[9:], "")
    ),
    "from-tape.jsonl.bz2": bz2.compress(CLEAN.encode()).ljust(10_240, b"\0"),
    "array.json.xz": lzma.compress(json.dumps(RECORDS).encode()),
    "table.parquet": parquet(RECORDS, row_group_size=2),
    "renamed-parquet.jsonl": parquet([{"Text": text.encode()} for text in TEXTS]),
    "table.feather": arrow(RECORDS, pyarrow.ipc.new_file),
    "data-00000.arrow": arrow(RECORDS, pyarrow.ipc.new_stream),
    "samples.tar": tar({f"{n}.json": json.dumps(x) for n, x in enumerate(RECORDS)}),
    "lines.tgz": gzip.compress(tar({"a/._x.jsonl": "litter", "a/x.jsonl": CLEAN})),
}

REFUSALS = {
    "broken.jsonl": (GOOD + b'\n{"text": "cut\n' + GOOD, "line 3: broken JSON"),
    "broken-first.jsonl": (b'{"text": \n' + GOOD, "line 1: broken JSON"),
    "broken.json": (b'[\n{"text": "a"},\n{"text" "b"}\n]', "line 3: broken JSON"),
    "comma.jsonl": (GOOD + b'{"text": "a",}\n', 'line 2: broken JSON .*near .*"a",}'),
    "part-00001": (b'{"body": "a"}\n{"body": "b"}\n', "line 1: .*--text-key"),
    "not-downloaded.jsonl.gz": (b"", "line 1: .*cut off"),
    "deep.jsonl": (GOOD + b"[" * 100_000, "line 2: broken JSON"),
    "missing.jsonl": (GOOD + b'{"body": "a"}\n', "line 2: .*it has 'body'.*--text-key"),
    "missing.json": (b'[{"text": "a"}, {}]', "line 1: .*no field 'text'"),
    "ambiguous.jsonl": (b'{"Text": "a", "TEXT": "b"}\n', "line 1: .*'Text', 'TEXT'"),
    "null.jsonl": (GOOD + b'{"text": null}\n', "line 2: the field 'text' is null"),
    "number.jsonl": (GOOD + b'{"text": 7}\n', "line 2: the field 'text' is a number"),
    "string.jsonl": (GOOD + b'"text"\n', "line 2: the record is a string"),
    "half-pair.jsonl": (GOOD + b'{"text": "\\ud83d"}\n', "line 2: .*surrogate"),
    "latin.txt": ("fine\ncafé\n".encode("latin-1"), "line 2: not valid UTF-8 .*column 4"),
    "odd-length.txt": ("text".encode("utf-16")[:-1], "not valid utf-16"),
    "program": (b"\x7fELF\x02\x01\0\0", "binary file"),
    "uint16-ids": (struct.pack("<3H", 40, 3000, 20000), "line 1: .*binary file"),
    "int32-ids": (struct.pack("<3i", ord("{"), 3000, 20000), "line 1: .*binary file"),
    "big-endian-ids.csv": (struct.pack(">3H", 40, 3000, 20000), "line 1: .*binary file"),
    "unmarked.txt": ("text".encode("utf-16-le"), "line 1: .*without a byte order mark"),
    "half-pair.txt": ("a\n\ud83db".encode("utf-16", "surrogatepass"), "line 2: .*column 1"),
    "cut.json": (b'[{"text": "a"},\n{"text": "b"}', "line 2: broken JSON"),
    "cut.parquet": (parquet(RECORDS)[:-9], "not a whole Parquet file"),
    "cut.arrow": (arrow(RECORDS, pyarrow.ipc.new_stream)[:-30], "not a whole Arrow file"),
    "zeroed.arrow": (arrow(RECORDS, pyarrow.ipc.new_stream) + bytes(99), "not a whole Arrow file"),
    "zeroed.jsonl.zst": (zstd.compress(GOOD) + bytes(99), "zeros where a stream should begin"),
    "cut.jsonl.zst": (zstd.compress(GOOD)[:-3], "cut off"),
    "cut.jsonl.xz": (lzma.compress(GOOD)[:-3], "cut off"),
    "cut.jsonl.bz2": (bz2.compress(GOOD)[:-3], "cut off"),
    "cut-between-members.tar": (tar({"a.txt": "a", "b.txt": "b"})[:1024], "cut off"),
    "null.parquet": (parquet([{"text": "a"}, {"text": None}]), "row 2: .*null"),
    "other-column.parquet": (parquet([{"body": "a"}]), "it has 'body'.*--text-key"),
    "bad-member.tar": (tar({"x.jsonl": GOOD.decode() + "{"}), "x.jsonl, line 2: broken JSON"),
    "part-0.gz": (gzip.compress(b'{"text": "cut\n' + 2 * GOOD), "line 1: broken JSON"),
    "other-column.csv": (b"type,content\ntext,Hello\nimage,a cat\n", "it has 'type', 'content'"),
    "no-header.csv": (b"1,a\n2,b\n", "line 1: the header needs one column 'text'"),
    "unquoted.csv": (b"id,text\n1,a\n2,b, c\n", "line 3: the row has 3 fields"),
    "open-quote.csv": (b'id,text\n1,"a\nb"\n2,"c\n3,d\n', "line 4: broken CSV"),
    "book.pdf": (b"%PDF-1.7", "is a PDF document"),
    "alone.bin": (b"", "is a binary file"),
    "bad-checksum.jsonl.gz": (gzip.compress(GOOD)[:-8] + bytes(8), "line 2: .*damaged"),
}


def records_of(path, text_key="text", advance=lambda _: None):
    for task in tasks.plan_tasks(find_files([path]), text_key):
        yield from tasks.read_task(task, text_key, None, advance)


def read(folder, name, content, text_key="text"):
    (folder / name).write_bytes(content)
    found = list(records_of(folder / name, text_key))
    for stream, record in found:
        if isinstance(record, Bad):
            raise DataError(locate(record, stream).message(stream.name))
    return [record for _, record in found]


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_files_as_people_save_them_give_the_same_documents(tmp_path, monkeypatch, name):
    assert read(tmp_path, name, SAME_DOCUMENTS[name]) == TEXTS
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 1)
    assert read(tmp_path, name, SAME_DOCUMENTS[name]) == TEXTS


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSALS[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["\n\n a\r\nb\rc\u2028é🙂 \n\n", '{"name": 1}\n', "[1] a", ""])
def test_a_text_file_is_one_unaltered_document(tmp_path, text, encoding):
    assert read(tmp_path, "book.txt", text.encode(encoding)) == [text]
    assert read(tmp_path, "book.txt.gz", gzip.compress(text.encode(encoding))) == [text]


def test_the_exact_key_wins(tmp_path):
    record = b'{"Body": "a", "body": "b", "text": "c"}'
    assert read(tmp_path, "a.jsonl", record, text_key="body") == ["b"]


def test_a_cut_off_gzip_file_names_the_line_where_it_ends(tmp_path):
    stored = gzip.compress(GOOD * 1000, compresslevel=0)
    cut = stored[: stored.index(GOOD) + 700 * len(GOOD) + 5]
    with pytest.raises(DataError, match=r"cut\.jsonl\.gz, line 701: .*cut off"):
        read(tmp_path, "cut.jsonl.gz", cut)


COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
THIRDS = [[f"document {n}" for n in range(first, first + 400)] for first in (0, 400, 800)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damage_where_a_later_stream_begins_is_counted(tmp_path, suffix):
    first, second, third = (COMPRESSORS[suffix](json_lines(x).encode()) for x in THIRDS)
    path, every = tmp_path / f"a.jsonl.{suffix}", sum(THIRDS, [])  # noqa: RUF017
    assert read(tmp_path, path.name, first + second + third) == every
    rests = [second[:n] + bytes([second[n] ^ 0x80]) + second[n + 1 :] + third for n in range(3)]
    rests += [bytes(n) + second[n:] + third for n in (1, 4, 40)] + [second[:1], b"\n"]
    if suffix in ("zst", "bz2"):  # in the others, zeros between streams are padding
        rests.append(bytes(len(second)) + third)
    for rest in rests:
        path.write_bytes(first + rest)
        *texts, bad = (record for _, record in records_of(path))
        assert (texts, bad.number) == (THIRDS[0], 401)
        assert bad.reason in ("damaged", "cut_off")


@given(
    parts=st.lists(st.tuples(st.text("ab\n", max_size=300), st.integers(0, 3)), min_size=1),
    suffix=st.sampled_from(["zst", "bz2", "xz"]),
    size=st.integers(1, 200),
)
def test_streams_end_to_end_are_read_in_pieces_of_any_size(tmp_path_factory, parts, suffix, size):
    compress = partial(lzma.compress, preset=0) if suffix == "xz" else COMPRESSORS[suffix]
    content = b"".join(compress(x.encode()) + bytes(4 * n * (suffix == "xz")) for x, n in parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multistream, "_READ_BYTES", size)
        found = read(tmp_path_factory.mktemp("streams"), f"a.txt.{suffix}", content)
    assert found == ["".join(text for text, _ in parts)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "line\n" * 30),
        ("a.jsonl", json_lines(["x" * 101])),
        ("a.json", json_lines(["x" * 101])),
        ("array.json", json.dumps([{"text": "x" * 101}])),
        ("a.csv", 'text\n"' + "x\n" * 60),
    ],
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    with pytest.raises(DataError, match="limit of 100 characters"):
        read(tmp_path, name, content.encode())


def test_progress_adds_up_to_the_size_on_disk(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(GOOD * 5000, compresslevel=0))
    steps = []
    list(records_of(path, "text", steps.append))
    assert max(steps) <= sum(steps) == path.stat().st_size


def test_folders_are_walked_in_order_and_each_file_is_read_once(tmp_path):
    for name in ["b.txt", "a/2.txt", "a/1.txt", "c.txt", ".git/config", "a/__pycache__/x.pyc"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link.txt").symlink_to("b.txt")
    (tmp_path / "mirror").symlink_to("a")
    (tmp_path / "a/loop").symlink_to("..")
    files = find_files([tmp_path / "c.txt", tmp_path])
    assert [Path(file.location).read_text() for file in files] == [
        "c.txt",
        "a/1.txt",
        "a/2.txt",
        "b.txt",
    ]


def test_inputs_that_are_no_files_are_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "fifo")
    causes = {
        "*.txt": "matches no file",
        "empty": "no files",
        "link": "broken link",
        "fifo": "a pipe",
        "typo": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            find_files([tmp_path / name])


def test_globs_and_a_folder_that_datasets_saved(tmp_path):
    names = ["a/1.jsonl", "a/b/2.jsonl", "a/3.txt", "[x].txt", "c/0.arrow", "c/state.json"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    files = find_files([f"{tmp_path}/**/*.jsonl", tmp_path / "[x].txt", tmp_path / "c"])
    assert [file.location for file in files] == [f"{tmp_path}/{names[n]}" for n in (0, 1, 3, 4)]


def test_a_nested_key(tmp_path):
    rows = [{"page": {"Parts": [{"body": text}]}} for text in TEXTS]
    files = {"a.json": json.dumps(rows).encode(), "a.parquet": parquet(rows)}
    for name, content in files.items():
        assert read(tmp_path, name, content, "page.parts.0.body") == TEXTS
    assert read(tmp_path, "b.jsonl", b'{"a": {"b": "path"}, "a.b": "name"}', "a.b") == ["name"]


@given(
    texts=st.lists(st.text('a ,;|\t"\r\n\u2028é', min_size=1, max_size=9), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    suffix=st.sampled_from([".csv", ".TSV"]),
    title=st.sampled_from(["", "sep=;\n", "My corpus\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_that_csv_writes(tmp_path_factory, texts, delimiter, suffix, title, encoding):
    if (delimiter, suffix) == ("\t", ".TSV"):  # or each line could pass for a row with no quoting
        texts = [text.replace("\t", "a") for text in texts]
    table = io.StringIO(newline="")
    csv.writer(table, delimiter=delimiter).writerows([("id", "Text "), *enumerate(texts), ("", "")])
    content = (title + table.getvalue()).encode(encoding)
    assert read(tmp_path_factory.mktemp("table"), "table" + suffix, content) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ['"whole"', "plain", '"Hello," he said'],
        ['"It began', "Middle row.", 'It ended."'],
        ['"Whole quote"', "plain"],
    ],
)
def test_in_a_tsv_without_quoting_a_quote_is_text(tmp_path, texts):
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read(tmp_path, "raw.tsv", content.encode()) == texts


def test_spaces_after_the_commas(tmp_path):
    assert read(tmp_path, "a.csv", b'id, text\n1, "a, b"\n') == ["a, b"]


def test_files_in_a_tar_that_only_begin_alike_are_all_read(tmp_path):
    members = {
        "wiki.LICENSE.txt": "a",
        "wiki.train.jsonl": json_lines("b"),
        "1.1.md": "c",
        "1.2.txt": "d",
    }
    assert read(tmp_path, "a.tar", tar(members)) == list("abcd")


@given(
    texts=st.lists(st.text(max_size=30), max_size=6),
    chunk=st.integers(1, 40),
    indent=st.none() | st.just(1),
)
def test_an_array_is_read_through_a_window_of_any_size(tmp_path_factory, texts, chunk, indent):
    rows = [{"n": -12.5e10, "ok": False, "text": text} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "CHUNK", chunk)
        content = json.dumps(rows, indent=indent).encode()
        assert read(tmp_path_factory.mktemp("array"), "a.json", content) == texts


def test_a_webdataset_sample_is_its_text_member(tmp_path):
    first = tar({"0.cls": "3", "0.json": "{}", "0.txt": "zero", "./docs/a.md": "file"})
    assert read(tmp_path, "joined.tar", first + tar({"1.txt": "one"})) == ["zero", "file", "one"]


def test_reading_goes_on_after_a_bad_record(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    lines = [b"{", b"x" * 350, b'{"text": "\xff"}', b"{}"]
    stored = gzip.compress(GOOD + b"".join(x + b"\n" + GOOD for x in lines) + b'{"te', 0)
    (tmp_path / "a.jsonl.gz").write_bytes(stored[:-8])
    (tmp_path / "b.csv").write_bytes(b'text,id\n"a" b,1\nfine,2\n')
    found = [x.reason if isinstance(x, Bad) else x for _, x in records_of(tmp_path)]
    assert " ".join(found).replace("fine", "+") == (
        "+ broken_json + over_limit + not_unicode + no_text + cut_off broken_csv +"
    )


@pytest.mark.parametrize("task_bytes", [1, 1 << 22])
@pytest.mark.parametrize("damage", [b"x\0", b"\0x", b"{\0", b"\xff\xfe", b"\x1f\x8b"])
@pytest.mark.parametrize("start", [bytes(512), b"\0x", b"x\0", b"\0\0x"], ids=len)
def test_a_damaged_line_costs_no_other_line_however_the_file_is_split(
    tmp_path, monkeypatch, start, damage, task_bytes
):
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", task_bytes)
    (tmp_path / "a.jsonl").write_bytes(start + GOOD + (damage + b"\n" + GOOD) * 200)
    found = [None if isinstance(x, Bad) else x for _, x in records_of(tmp_path)]
    assert found == [None] + [None, "fine"] * 200


def bomb(name):
    """Some 300 MB of one record, or 4 GB, in a small file."""
    if name.endswith(".zst"):
        opening = {"jsonl": b'{"text": "', "json": b'[{"text": "', "csv": b'text\n"', "txt": b""}
        start = opening[name.split(".")[1]]
        return zstd.compress(start) + zstd.compress(b"a" * (1 << 24)) * 256
    rows = [{"text": "fine"}, {"text": "a" * 300_000_000}]
    if name.endswith(".arrow"):
        return arrow(rows, pyarrow.ipc.new_stream)
    return parquet(rows, compression="zstd", use_dictionary=False, write_statistics=False)


@pytest.mark.parametrize(
    "name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst", "a.txt.zst", "a.parquet", "a.arrow"]
)
def test_a_huge_record_in_a_small_file_is_refused_in_little_memory(tmp_path, name):
    (tmp_path / name).write_bytes(bomb(name))
    script = (
        "import resource, sys; from pretrain.cli.main import main; code = main(sys.argv[1:]);"
        "print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", script, "prepare", tmp_path / name, "--out", tmp_path / "out"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    code, kilobytes = map(int, result.stdout.split())
    assert (code, "longer than the limit" in result.stderr) == (2, True)
    assert kilobytes < 300_000
