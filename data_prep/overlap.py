"""Tell from a sample whether two data sets have documents in common."""

import numpy as np

from data_prep.dataset import Dataset

_LENGTHS = 48  # sampled from each data set
_DOCUMENTS = 16  # compared from each end of those that have one length
_TOKENS = 1024  # compared of each document


def may_overlap(first: Dataset, second: Dataset) -> bool:
    """Whether one seems to be the other grown, filtered or reordered. A small overlap goes unseen.

    A copy has its original's length, so only documents of equal length are compared. The sample
    favours long documents, few of which have any one length.
    """
    is_sure = False
    for length in sorted(_sampled_lengths(first) | _sampled_lengths(second), reverse=True):
        ours, theirs = (_ranks(x, length) for x in (first, second))
        if ours and theirs and _contents(first, ours, length) & _contents(second, theirs, length):
            return True
        is_sure |= not (ours and theirs) or max(len(ours), len(theirs)) <= 2 * _DOCUMENTS
    return not is_sure


def _sampled_lengths(dataset: Dataset) -> set[int]:
    ranks = np.geomspace(1, dataset.count("train"), _LENGTHS).astype(int) - 1
    return {dataset.length("train", rank) for rank in ranks.tolist()}


def _ranks(dataset: Dataset, length: int) -> range:
    """The ranks by length of the documents with exactly `length` tokens, in input order."""
    return range(dataset.count("train", length + 1), dataset.count("train", length))


def _contents(dataset: Dataset, ranks: range, length: int) -> set[bytes]:
    start = max(0, (length - _TOKENS) // 2)  # the ends may be boilerplate
    return {
        dataset.read_document("train", rank, start, min(length, start + _TOKENS)).tobytes()
        for rank in {*ranks[:_DOCUMENTS], *ranks[-_DOCUMENTS:]}
    }
