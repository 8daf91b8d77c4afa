"""What a prepared data set holds, for people and scripts."""

import itertools
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any

from tokenizers import Tokenizer

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.pool import ProgressCallback, run_jobs, usable_cores
from data_prep.shards.manifest import SPLITS, StoredFile

LONG = (4096, 16_384, 65_536)


def counts(dataset: Dataset) -> dict[str, Any]:
    """A data set's statistics. `stored_tokens` counts the added BOS and EOS; `tokens` does not."""
    manifest = dataset.manifest
    added = len(manifest.tokenizer.prefix_ids) + 1
    splits = {
        name: {
            "documents": split.documents,
            "tokens": split.tokens - added * split.documents,
            "stored_tokens": split.tokens,
            "shards": len(split.shards),
            **_answer_counts(dataset, name),
        }
        for name, split in manifest.splits.items()
    }
    return {
        **{key: sum(split[key] for split in splits.values()) for key in splits["train"]},
        "read": manifest.read,
        "skipped": sum(manifest.skipped.values()),
        "skipped_by_reason": manifest.skipped,
        "splits": splits,
        "lengths": _histogram(dataset),
        "share_over": {
            str(n): _at_least(dataset, n + 1)[1] / _at_least(dataset, 1)[1] for n in LONG
        },
        "vocab_size": dataset.vocab_size,
        "bos_id": dataset.bos_id,
        "eos_id": dataset.eos_id,
        "fingerprint": dataset.fingerprint,
    }


def verify(dataset: Dataset) -> None:
    """Raises `DataError` unless every file has the hash that the manifest gives."""

    def is_intact(file: StoredFile, advance: ProgressCallback) -> bool:
        found = StoredFile.describe(dataset.path, file.name)
        advance(file.size)
        return found == file

    files = dataset.manifest.files()
    jobs = [partial(is_intact, file) for file in files]
    results = run_jobs(jobs, usable_cores(), "verify", sum(file.size for file in files))
    if damaged := [file.name for file, intact in zip(files, results, strict=True) if not intact]:
        raise DataError(
            f"{dataset.path}: {len(damaged)} of {len(files)} files fail their checksum "
            f"({', '.join(damaged[:5])}). Copy or prepare the data set again."
        )


def decoded_documents(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Each document's `text` and `tokens` in input order, without the special tokens we added.

    A data set with answers also gives `targets`, a 0 or 1 for each token, `eos_is_target`, and
    `answers`, the text of each run of targets.
    """
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_dir / "tokenizer.json"))
    decode, targets = partial(tokenizer.decode, skip_special_tokens=False), dataset.targets()
    for ids in dataset.documents():
        tokens = ids.tolist()
        document = {"text": decode(tokens), "tokens": tokens}
        if dataset.has_answers:
            flags = next(targets).tolist()
            runs = itertools.groupby(
                zip([*tokens, dataset.eos_id], flags, strict=True), itemgetter(1)
            )
            document["targets"], document["eos_is_target"] = [*map(int, flags[:-1])], flags[-1]
            document["answers"] = [decode([id_ for id_, _ in run]) for flag, run in runs if flag]
        yield document


def _answer_counts(dataset: Dataset, split: str) -> dict[str, int]:
    answers = dataset.answers(split)
    return {"answers": answers.count, "targets": answers.targets} if dataset.has_answers else {}


def _histogram(dataset: Dataset) -> list[dict[str, int]]:
    """Documents and tokens by length, in powers of two from the shortest to the longest."""
    rows: list[dict[str, int]] = []
    low, (documents, tokens) = 1, _at_least(dataset, 1)
    while documents:
        longer, their_tokens = _at_least(dataset, 2 * low)
        if rows or documents > longer:
            amounts = {"documents": documents - longer, "tokens": tokens - their_tokens}
            rows.append({"from": low, "to": 2 * low - 1} | amounts)
        low, documents, tokens = 2 * low, longer, their_tokens
    return rows


def _at_least(dataset: Dataset, length: int) -> tuple[int, int]:
    """How many documents have `length` tokens of text or more, and how many tokens they hold."""
    added = len(dataset.manifest.tokenizer.prefix_ids) + 1
    documents = sum(dataset.count(split, length + added) for split in SPLITS)
    return documents, sum(
        dataset.tokens(split, length + added) for split in SPLITS
    ) - added * documents
