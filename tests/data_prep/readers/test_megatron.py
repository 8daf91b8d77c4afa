"""On files that megatron-core's own builder writes."""

import os

import numpy as np
import pytest
import torch

from data_prep.errors import DataError
from data_prep.preparation import tasks
from data_prep.prepare import prepare
from tests.data_prep.corpora import save_tokenizer, small_bpe, stream
from tests.ranks import on_ranks

BOS, EOS = 0, 1
DOCUMENTS = [[[5, 6, EOS]], [[7], [8, EOS, 9, EOS]], [[EOS]], [[BOS, 299]]]


def build(prefix, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in DOCUMENTS:
        for sequence in sequences:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.fixture(params=[np.uint16, np.int32])
def prefix(request, tmp_path):
    (tmp_path / "corpus").mkdir()
    on_ranks(1, build, tmp_path / "corpus" / "web_text_document", request.param)
    return tmp_path / "corpus" / "web_text_document"


def test_each_document_keeps_its_ids_and_has_each_special_token_once(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 4)
    tokenizer = save_tokenizer(small_bpe("<s> $A </s>"), tmp_path)
    for number, name in enumerate([prefix, f"{prefix}.bin", f"{prefix}.idx", prefix.parent]):
        dataset = prepare([name], tmp_path / str(number), tokenizer=tokenizer, validation_share=0)
        assert stream(dataset) == [BOS, 5, 6, EOS, BOS, 7, 8, EOS, 9, EOS, BOS, 299, EOS]
        assert (dataset.count("train"), dataset.manifest.skipped) == (3, {"empty": 1})


def test_the_wrong_tokenizer_and_cut_off_files_are_refused(prefix, tmp_path):
    with pytest.raises(DataError, match="token id 299, outside a vocabulary of 257"):
        prepare([prefix], tmp_path / "data")
    for suffix, size, cause in ((".bin", 8, "shorter than its .idx"), (".idx", 60, "cut off")):
        os.truncate(f"{prefix}{suffix}", size)
        with pytest.raises(DataError, match=cause):
            prepare([prefix], tmp_path / "data")
