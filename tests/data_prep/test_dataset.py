import bisect
import contextlib
import gc
import hashlib
import itertools
import json
import os
import pickle
import resource
import shutil
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.preparation import assembly
from data_prep.prepare import prepare
from data_prep.shards import stored_files
from data_prep.shards.manifest import INDEX_ROW, SPLITS, StoredFile
from tests.data_prep.corpora import save_tokenizer, small_bpe, stream, write_corpus

pytestmark = pytest.mark.quick

SHARE = 0.3
RANDOM = np.random.default_rng(0)
# Lengths around a tar block of 512 bytes, and documents of a single byte.
TEXTS = [
    bytes(RANDOM.integers(1, 128, length).tolist()).decode()
    for length in RANDOM.choice([1, 2, 7, 190, 191, 192, 447, 3000], 200)
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembly, "SHARD_BYTES", 5000)
        return prepare([write_corpus(folder, TEXTS)], folder / "data", validation_share=SHARE)


@pytest.fixture
def copy(dataset, tmp_path):
    return shutil.copytree(dataset.path, tmp_path / "copy")


def is_validation(text, share):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) < share * 2**64


def crc32(block):
    return zlib.crc32(block).to_bytes(4, "little")


def expected(split):
    texts = [text for text in TEXTS if is_validation(text, SHARE) == (split == "validation")]
    documents = [[*text.encode(), 256] for text in texts]
    return np.concatenate(documents), np.repeat(range(len(texts)), list(map(len, documents)))


EXPECTED = {split: expected(split) for split in ("train", "validation")}


@given(split=st.sampled_from(list(EXPECTED)), data=st.data())
def test_any_range_is_that_slice_of_the_documents_end_to_end(dataset, split, data):
    ids, numbers = EXPECTED[split]
    assert dataset.tokens(split) == len(ids)
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()
    position = st.integers(0, len(ids)) | st.sampled_from(edges)
    start, stop = sorted([data.draw(position), data.draw(position)])
    for actual, whole in zip(dataset.read(split, start, stop), (ids, numbers), strict=True):
        np.testing.assert_array_equal(actual, whole[start:stop].astype(np.int64), strict=True)


@given(
    min_length=st.sampled_from([-5, 0, 2, 3, 4, 9, 192, 193, 3001, 3002, 10**30]), data=st.data()
)
def test_a_least_length_gives_the_stream_of_those_documents(dataset, min_length, data):
    every = [[*text.encode(), 256] for text in TEXTS if not is_validation(text, SHARE)]
    kept = [ids for ids in every if len(ids) >= min_length]
    if len(kept) < len(every):
        kept.sort(key=len, reverse=True)
    ids = [id_ for document in kept for id_ in document]
    numbers = [number for number, document in enumerate(kept) for _ in document]
    assert dataset.tokens("train", min_length) == len(ids)
    assert dataset.count("train", min_length) == len(kept)
    start, stop = sorted(data.draw(st.integers(0, len(ids))) for _ in range(2))
    actual = dataset.read("train", start, stop, min_length)
    assert [array.tolist() for array in actual] == [ids[start:stop], numbers[start:stop]]
    with pytest.raises(IndexError):
        dataset.read("train", 0, len(ids) + 1, min_length)


def test_threads_read_at_once(dataset):
    def read(start):
        return dataset.read("train", start, start + 5000, 100 * (start % 2))[0].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, range(64))) == list(map(read, range(64)))


def test_a_billion_documents_are_neither_scanned_nor_loaded(tmp_path):
    """The indexes are sparse files: only the rows that a bisection can meet are written."""
    count, long = 10**9, 6 * 10**8  # "abcd" that many times, then "xy"
    small = prepare([write_corpus(tmp_path, ["abcd", "xy"])], tmp_path / "d", validation_share=0)
    first, second = np.fromfile(small.path / "train.index", INDEX_ROW).tolist()

    def row(n):
        return (5 * n, *first[1:]) if n < long else (5 * long + 3 * (n - long), *second[1:])

    met = {count - 1}
    for target, size in itertools.product((long - 3, long - 2, long - 1), (count, long)):
        bisect.bisect(range(size), target, key=lambda n: met.add(n) or n)
        met.update(range(target - 20, target + 20))
    fields = json.loads((small.path / "manifest.json").read_text())
    train = fields["splits"]["train"]
    train.update(documents=count, tokens=row(count)[0])
    blocks, of_shard = count * 40 // 4096, (small.path / "checksums").read_bytes()[8:]
    with (small.path / "checksums").open("wb") as checksums:
        for which, stored in enumerate((train["index"], train["length_index"])):
            stored["size"] = count * 40
            with (small.path / stored["name"]).open("w+b") as file:
                for n in met:
                    os.pwrite(file.fileno(), np.array(row(n), INDEX_ROW).tobytes(), n * 40)
                for block in {n * 40 // 4096 for n in met}:
                    checksums.seek(4 * (which * blocks + block))
                    checksums.write(crc32(os.pread(file.fileno(), 4096, block * 4096)))
        fields["checksums"]["size"] = checksums.seek(8 * blocks) + checksums.write(of_shard)
    (small.path / "manifest.json").write_text(json.dumps(fields))

    tracemalloc.start()
    try:
        huge = Dataset(small.path)
        assert huge.tokens("train", 4) == 5 * long
        across = huge.read("train", 5 * long - 2, 5 * long + 3)
        filtered = huge.read("train", 5 * long - 7, 5 * long, 4)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert across[0].tolist() == [*b"d", 256, *b"xy", 256]
    assert across[1].tolist() == [long - 1] * 2 + [long] * 3
    assert filtered[0].tolist() == [*b"d", 256, *b"abcd", 256]


def test_a_range_outside_the_split_is_an_error(dataset):
    for start, stop in [(-1, 3), (3, 2), (0, dataset.tokens("train") + 1)]:
        with pytest.raises(IndexError):
            dataset.read("train", start, stop)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts open files through /proc")
def test_more_shards_than_open_files(dataset):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert len(dataset.manifest.splits["train"].shards) > 20
    open_files = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files + 5, limits[1]))
    try:
        ids = stream(dataset)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert ids == EXPECTED["train"][0].tolist()


def test_a_copy_is_the_same_data_set(dataset, copy):
    assert Dataset(copy).fingerprint == dataset.fingerprint
    assert stream(Dataset(copy)) == stream(dataset)


def test_it_travels_to_another_process_without_its_index(dataset):
    sent = pickle.dumps(dataset)
    assert len(sent) < dataset.manifest.splits["train"].index.size
    assert stream(pickle.loads(sent)) == stream(dataset)


@pytest.mark.parametrize(
    "name", ["train-000003.tar", "validation.index", "tokenizer/tokenizer.json"]
)
def test_a_cut_off_or_missing_file_is_refused_on_opening(copy, name):
    os.truncate(copy / name, 1024)
    with pytest.raises(DataError, match=f"{name} is cut off"):
        Dataset(copy)
    (copy / name).unlink()
    with pytest.raises(DataError, match=f"{name} is missing"):
        Dataset(copy)


def test_a_shard_cut_off_after_opening_is_not_read_short(copy):
    dataset = Dataset(copy)
    os.truncate(copy / "train-000003.tar", 600)
    with pytest.raises(DataError, match=r"train-000003\.tar is cut off"):
        stream(dataset)


def test_the_checksums_are_as_the_manual_says(dataset):
    patterns = [f"{x}{end}" for x in SPLITS for end in (".index", ".length-index", "-*.tar")]
    files = [path.read_bytes() for x in patterns for path in sorted(dataset.path.glob(x))]
    blocks = [content[n : n + 4096] for content in files for n in range(0, len(content), 4096)]
    assert (dataset.path / "checksums").read_bytes() == b"".join(map(crc32, blocks))


def without_checksums(folder):
    """The data set in the older form, which has no checksums."""
    fields = json.loads((folder / "manifest.json").read_text())
    (folder / fields.pop("checksums")["name"]).unlink()
    (folder / "manifest.json").write_text(json.dumps(fields))


@contextlib.contextmanager
def flipped(path, byte, bit=0):
    sound = path.read_bytes()
    path.write_bytes(sound[:byte] + bytes([sound[byte] ^ 1 << bit]) + sound[byte + 1 :])
    yield
    path.write_bytes(sound)


def readings(dataset):
    """Each way to read. One that meets damage must fail, and any other must not notice it."""
    for split, least in itertools.product(SPLITS, (0, 192)):
        yield lambda x=split, n=least: (dataset.count(x, n), dataset.tokens(x, n))
        for first in range(0, 16_000, 4000):
            yield lambda x=split, n=least, at=first: np.stack(
                dataset.read(x, at, at + 9, n)
            ).tolist()
        yield lambda x=split, n=least: dataset.read(x, 0, dataset.tokens(x, n), n)[0].tolist()
    for rank in range(0, 130, 13):
        yield lambda n=rank: dataset.read_document(
            "train", n, 1, dataset.length("train", n)
        ).tolist()
        yield lambda n=rank: dataset.document_start("train", n)
    yield lambda: [ids.tolist() for x in SPLITS for ids in dataset.longest_first(x)]
    yield lambda: [ids.tolist() for ids in dataset.documents()]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_flipped_bit_is_never_read_and_its_file_is_named(dataset, copy, is_old):
    if is_old:
        without_checksums(copy)
    sound, random = [read() for read in readings(dataset)], np.random.default_rng(0)
    names = ["train.index", "train.length-index"] * 6 + ["validation.index", "train-000003.tar"]
    names += ["validation-000001.tar", "tokenizer/tokenizer.json", *["checksums"] * (not is_old)]
    for name in names:
        errors, size = [], (copy / name).stat().st_size
        # A shard's last block may hold only padding, and then nothing reads it or its checksum.
        byte = random.integers({".tar": 4096, "": 8}.get(Path(name).suffix, size))
        with flipped(copy / name, byte, int(random.integers(8))):
            try:
                for read, expected in zip(readings(Dataset(copy)), sound, strict=True):
                    try:
                        assert read() == expected
                    except DataError as error:
                        errors.append(str(error))
            except DataError as error:
                errors.append(str(error))
        assert errors
        assert all(x.startswith(f"{copy / name} fails its checksum") for x in errors)


@pytest.fixture
def hashed(monkeypatch):
    """The files that are hashed whole, where every file counts as large."""
    names, describe = [], StoredFile.describe
    monkeypatch.setattr(stored_files, "SMALL_FILE", 0)
    monkeypatch.setattr(StoredFile, "describe", lambda *x: names.append(x[1]) or describe(*x))
    return names


def test_a_large_old_data_set_is_read_without_hashing_it(dataset, copy, hashed):
    without_checksums(copy)
    assert [x() for x in readings(Dataset(copy))] == [x() for x in readings(dataset)]
    assert hashed == ["tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"]


@pytest.mark.parametrize("name", ["train.index", "train.length-index"])
@pytest.mark.parametrize("field", INDEX_ROW.names)
def test_a_large_old_index_is_checked_against_itself_and_the_shards(copy, hashed, name, field):
    without_checksums(copy)
    for bit in (0, 9, 40, 63):
        byte = 70 * INDEX_ROW.itemsize + INDEX_ROW.fields[field][1] + bit // 8
        with flipped(copy / name, byte, bit % 8), pytest.raises(DataError, match=f"/{name} "):
            old = Dataset(copy)
            stream(old), list(old.longest_first("train"))


def test_a_large_old_shard_is_hashed_once_it_looks_wrong(tmp_path, hashed):
    """Token 0 ends each document, and fills the first: zeros alone prove nothing."""
    tokenizer = save_tokenizer(small_bpe(), tmp_path, eos_token="<s>") + "/tokenizer.json"
    corpus = write_corpus(tmp_path, ["<s>" * 5000, "z" * 20_000])
    made = prepare([corpus], tmp_path / "data", tokenizer=tokenizer, validation_share=0)
    without_checksums(made.path)
    assert not Dataset(made.path).read("train", 0, 5001)[0].any()

    shard = made.path / "train-000000.tar"
    with flipped(shard, 40_001, 7), pytest.raises(DataError, match=r"0\.tar fails its checksum"):
        Dataset(made.path).read("train", 9000, 25_000)
    shard.write_bytes(shard.read_bytes()[:30_000].ljust(shard.stat().st_size, b"\0"))
    with pytest.raises(DataError, match=r"0\.tar fails its checksum"):
        Dataset(made.path).read("train", 20_000, 20_010)


def test_a_manifest_that_cannot_be_used_is_refused(copy):
    manifest = copy / "manifest.json"
    fields = json.loads(manifest.read_text())
    causes = {
        json.dumps({**fields, "format_version": 3}): "version 3, newer",
        json.dumps(fields)[:100]: "is damaged",
        '{"name": "a web app"}': "not written by `pretrain prepare`",
    }
    for content, cause in causes.items():
        manifest.write_text(content)
        with pytest.raises(DataError, match=cause):
            Dataset(copy)
    manifest.unlink()
    with pytest.raises(DataError, match="has no manifest"):
        Dataset(copy)
    with pytest.raises(DataError, match="does not exist"):
        Dataset(copy / "typo")


def test_an_open_data_set_holds_no_file_and_a_closed_one_no_memory(copy):
    def counts():
        maps = Path("/proc/self/maps").read_text().count(str(copy))
        return len(list(Path("/proc/self/fd").iterdir())), maps

    gc.collect()
    files, _ = counts()
    opened = [Dataset(copy) for _ in range(3)]
    assert stream(opened[0]) == stream(opened[2]) != []
    assert counts() == (files, 15)
    opened.clear()
    assert counts() == (files, 0)


def test_a_limit_on_open_files_is_not_called_damage(dataset):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(DataError, match=r"Too many open files\. The data is not at fault"):
            dataset.read("train", 0, 10)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
