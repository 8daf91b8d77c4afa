"""Data sets of format version 2 still open. Never make this fixture anew.

It has two chats, a plain text, and a prompt with its completion, under a BPE that has a BOS.
"""

import tarfile
from pathlib import Path

from data_prep.dataset import Dataset
from data_prep.inspection import decoded_documents, verify
from pretrain.data.batches import Mix
from pretrain.data.sources import Source
from pretrain.model.loss import IGNORED

FIXTURE = Path(__file__).parents[2] / "fixtures" / "data-2.tar.xz"


def test_it_keeps_its_fingerprint_and_its_targets(tmp_path):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = Dataset(tmp_path / "data")
    verify(dataset)
    assert dataset.fingerprint == "07cef0ea38787ee7ea3edb32ab450f11cc5afe9f6e69231bff9f1ca65ef0f706"
    answers = [x["answers"] for x in decoded_documents(dataset)]
    assert answers == [
        ["Un.<|end|>", "Deux.<|end|>"],
        ["Plain text.</s>"],
        [" 4</s>"],
        ["Trois.<|end|>"],
    ]
    window = Mix([Source("a", dataset, 1, 0)], 256, 0, {}).read(0)
    assert (window.targets != IGNORED).sum() == dataset.answers("train").targets == 28
