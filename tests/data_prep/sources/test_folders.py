"""Folders as `datasets` and pyarrow write them, against what those read back."""

import json
import shutil

import datasets
import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from data_prep.errors import DataError
from data_prep.readers import Bad
from data_prep.sources.inputs import find_files
from tests.data_prep.readers.test_readers import records_of

TEXTS = ["one", "two", "three", "four"]


def texts_in(name):
    return [record for _, record in records_of(name)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Saved over an older version with more splits and files, and mapped since."""
    folder = tmp_path_factory.mktemp("datasets") / "saved"
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=rows, old=rows).save_to_disk(
        folder, num_shards={"train": 3, "old": 1}
    )
    splits = datasets.DatasetDict(test=rows.select([0]), train=rows)
    splits.save_to_disk(folder, num_shards={"train": 2, "test": 1})
    train = datasets.load_from_disk(folder)["train"]
    train.map(lambda row: {"text": row["text"].upper()}).filter(lambda row: row["text"] > "P")
    (folder / "README.md").write_text("About this data set.")
    assert len(list(folder.glob("train/*.arrow"))) == 7
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


@pytest.fixture(params=["path", "url"])
def place(request, saved):
    return str(saved) if request.param == "path" else f"file://{saved}"


def test_a_saved_folder_gives_what_load_from_disk_does(saved, place, capsys):
    splits = datasets.load_from_disk(saved)
    test, train = (list(splits[name]["text"]) for name in ("test", "train"))
    assert (test, train) == (TEXTS[:1], TEXTS)
    assert texts_in(place) == test + train
    assert f"Left out {place}/README.md and " in capsys.readouterr().err
    assert texts_in(f"{place}/**/*.arrow") == texts_in(f"{place}/**") == test + train
    assert texts_in(f"{place}/train/") == texts_in(f"{place}/train/*") == train


def test_what_is_asked_for_by_name_is_read(saved, capsys):
    assert texts_in(saved / "README.md") == texts_in(f"{saved}/*.md") == ["About this data set."]
    assert len(find_files([f"{saved}/train/cache-*"])) == 2
    assert not capsys.readouterr().err
    assert len(find_files(sorted(saved.glob("train/*.arrow")))) == 7
    assert "looks like a cache" in capsys.readouterr().err


def test_a_part_that_is_missing_or_unreadable_is_named(saved, place):
    state = saved / "train/state.json"
    (state.parent / json.loads(state.read_text())["_data_files"][1]["filename"]).unlink()
    with pytest.raises(DataError, match=r"train/state\.json lists data-00001-of-00002\.arrow, wh"):
        find_files([place])
    state.write_text("[]")
    with pytest.raises(DataError, match=r"train/state\.json is damaged"):
        find_files([place])
    shutil.rmtree(state.parent)
    with pytest.raises(DataError, match=r"dataset_dict\.json lists train, which is missing"):
        find_files([place])


def test_the_cache_of_load_dataset(tmp_path):
    rows = datasets.Dataset.from_generator(
        lambda: ({"text": text} for text in TEXTS), cache_dir=str(tmp_path)
    )
    rows.map(lambda row: {"text": row["text"].upper()})
    (cache,) = tmp_path.rglob("cache-*.arrow")
    assert texts_in(cache.parent) == TEXTS


def test_a_parquet_folder_gives_what_pyarrow_does(tmp_path):
    table, parts = pyarrow.table({"text": TEXTS, "year": [1, 1, 2, 2]}), []
    pyarrow.parquet.write_to_dataset(table, tmp_path, ["year"], metadata_collector=parts)
    schema = table.select(["text"]).schema
    pyarrow.parquet.write_metadata(schema, tmp_path / "_metadata", parts)
    pyarrow.parquet.write_metadata(schema, tmp_path / "_common_metadata")
    shutil.copytree(tmp_path / "year=1", tmp_path / "_temporary/0")
    (tmp_path / "_committed_42").write_text('{"added": []}')
    assert pyarrow.parquet.read_table(tmp_path)["text"].to_pylist() == TEXTS
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    for place in (tmp_path, f"memory://{tmp_path.name}"):
        for end in ("", "/**", "/**/*.parquet"):
            assert texts_in(f"{place}{end}") == TEXTS
    (bad,) = texts_in(tmp_path / "_metadata")
    assert isinstance(bad, Bad) and "only describes other Parquet files" in bad.problem


def test_files_that_only_look_like_a_tools_are_documents(tmp_path):
    names = ["__init__.py", "_index.md", "cache-notes.txt", "dataset_info.json", "x/state.json"]
    (tmp_path / "x").mkdir()
    for name in names:
        (tmp_path / name).write_text(json.dumps({"text": name}))
    assert texts_in(tmp_path) == names
