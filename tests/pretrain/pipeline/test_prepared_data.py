"""`submit` takes a data set as made from its `inputs` only if it can tell that it was."""

import dataclasses
import lzma

import pytest

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.prepare import prepare
from pretrain.errors import UserError
from pretrain.pipeline.stages import Machines, plan_stages
from pretrain.runs.loading import load_config
from tests.data_prep.corpora import TEXTS, digit_triples, json_lines, save_tokenizer, write_corpus
from tests.data_prep.tokenization.test_loading import begin_as_released


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels(*keys):
    config = load_config("tiny", ["run_dir=run", "tracking.uri=off", *keys])
    return [stage.label for stage in plan_stages(config, Machines())]


@pytest.mark.parametrize("key", ["data.tokenizer=./typo", "data.inputs=typo.jsonl"])
def test_what_cannot_be_checked_is_refused(tmp_path, key):
    prepare([write_corpus(tmp_path, TEXTS)], "data", workers=1)
    keys = ["data.path=data", "data.inputs=corpus.jsonl"]
    assert labels(*keys)[0] == "train"
    with pytest.raises(DataError, match=r"typo\S* does not exist.* remove its `inputs`"):
        labels(*keys, key)
    assert labels(*keys, key, "data.inputs=[]")[0] == "train"


def test_what_may_be_cut_short_only_opens(tmp_path):
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress(json_lines(TEXTS).encode()))
    dataset = prepare(["a.jsonl.xz"], "data", workers=1)
    dataclasses.replace(dataset.manifest, checksums=None).save(dataset.path)
    with pytest.raises(DataError, match=r"may lack the later streams.* remove its `inputs`"):
        labels("data.path=data", "data.inputs=a.jsonl.xz")
    assert labels("data.path=data")[0] == "train"
    assert Dataset("data").fingerprint == dataset.fingerprint


def test_wrong_ids_spread_to_another_source_only_if_asked(tmp_path, monkeypatch):
    name = save_tokenizer(digit_triples(), tmp_path, tokenizer_class="GPT2Tokenizer")
    begin_as_released(monkeypatch, [write_corpus(tmp_path, ["1987"])], "old", name).finish(1)
    keys = [f"data.tokenizer={name}", "data.sources.old.path=old", "data.sources.new.path=new"]
    keys += ["data.sources.new.inputs=corpus.jsonl"]
    with pytest.raises(DataError, match="differs in its tokenizer"):
        labels(*keys, "data.sources.old.inputs=corpus.jsonl")
    with pytest.raises(UserError, match=r"set data\.tokenizer=\S+/old/tokenizer"):
        labels(*keys)
    assert labels(*keys, "data.tokenizer=old/tokenizer")[0] == "prepare-new"
