"""Of a data set with splits, only `train` is trained on."""

import re
import subprocess

import datasets
import pytest

from data_prep.errors import DataError
from data_prep.prepare import prepare
from data_prep.sources.inputs import find_files
from pretrain.data.downloads import Download, fetch
from tests.data_prep.corpora import texts_of

# A file with a minus before it is to be left out.
FOLDERS = [
    "train.jsonl -test.jsonl -validation.jsonl.gz -README.md",
    "Train.csv -TEST.CSV -dev_matched.csv -notes.txt",
    "-README.md data/train-00000-of-00001-a09b74b3ef9c3b56.parquet "
    "-data/test-00000-of-00001-8c7c51afc6d45980.parquet",
    "train-00000-of-00001.parquet -challenge-00000-of-00001.parquet",
    "en/c4-train.00000-of-01024.json.gz -en/c4-validation.00000-of-00008.json.gz",
    "train/00.jsonl.zst train/01.jsonl.zst -val.jsonl.zst -test.jsonl.zst",
    "wiki.train.raw -wiki.valid.raw -wiki.test.raw",
    "train/pos/1.txt train/test-tube.txt -test/pos/1.txt",
    "split=train/0.parquet -split=test/0.parquet",
    "en/train.jsonl -en/test.jsonl -fr/test.jsonl fr/news.jsonl",
    "training_data/train.tsv -training_data/test.tsv eval-set/train.tsv -eval-set/dev.tsv",
    "books/1.txt books/2.txt books/3.txt train.txt -test.txt",
    # These have no splits, or no `train`.
    "test.jsonl validation.jsonl README.md",
    "train.jsonl books.jsonl README.md",
    "train.py test/test_train.py test/cases.json README.md",
    "train/loop.py test/test_loop.py a.md b.md c.md d.md",
    "src/a.rs src/b.rs src/c.rs configs/train.json test/cases.json",
    "how-to-train-a-dog.txt the-turing-test.txt",
    "constraints.jsonl latest.jsonl test.jsonl",
]


@pytest.mark.parametrize("layout", FOLDERS)
@pytest.mark.parametrize("form", ["{}", "file://{}", "{}/**"])
def test_which_files_are_taken(tmp_path, capsys, layout, form):
    for name in layout.split():
        (path := tmp_path / name.removeprefix("-")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    found = find_files([form.format(tmp_path)], for_training=True)
    kept = {name for name in layout.split() if not name.startswith("-")}
    assert {file.name.partition(f"{tmp_path}/")[2] for file in found} == kept
    assert ("left out" in capsys.readouterr().err) == (len(kept) < len(layout.split()))
    assert len(find_files([form.format(tmp_path)])) == len(layout.split())


def test_a_saved_dataset_dict(tmp_path, capsys):
    names, saved = ("train", "test", "hard"), tmp_path / "saved"
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
    datasets.DatasetDict(splits).save_to_disk(saved)

    def texts(out, *inputs):
        return texts_of(prepare(inputs, tmp_path / out, workers=1).path)

    assert texts("whole", saved) == ["train"]
    assert f"left out {saved}/hard, {saved}/test." in capsys.readouterr().err
    assert texts("named", saved / "test") == ["test"]
    assert texts("both", saved, saved / "test") == ["train", "test"]
    assert f"warning: {saved}/test will be trained on" in capsys.readouterr().err
    fetch(download := Download("corpus", f"file://{saved}", tmp_path, for_training=True))
    assert texts("staged", download.files) == ["train"]


@pytest.mark.parametrize("pattern", ["d/*", "d/*/", "d/*/*.jsonl"])
def test_a_glob_that_the_shell_expanded_is_refused(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    train, test, valid = names = [f"d/{x}/{x}.jsonl" for x in ("train", "test", "valid")]
    for name in [*names, "d/README.md"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")

    def taken(*inputs):
        return [file.name for file in find_files(inputs, for_training=True)]

    expanded = subprocess.check_output(["sh", "-c", f"echo {pattern}"], text=True).split()
    with pytest.raises(DataError, match=re.escape(f"Give '{pattern}' in quotes")):
        taken(*expanded)
    assert taken(pattern) == [train]
    assert taken(pattern, test) == [train, test]
    assert taken(train, valid) == [train, valid]
    assert taken(*names) == names
