"""What a prepared data set holds, for people to read."""

from collections.abc import Iterator

from data_prep.dataset import Dataset
from data_prep.inspection import counts
from pretrain.tables import aligned

_COUNTED = ("documents", "tokens", "shards")


def describe_counts(dataset: Dataset) -> Iterator[str]:
    total = counts(dataset)
    yield str(dataset.path)
    splits = {**total["splits"], "total": total}.items()
    rows = [[name, *(f"{row[x]:,}" for x in _COUNTED)] for name, row in splits]
    yield from aligned([["", *_COUNTED], *rows], right=(1, 2, 3))
    if dataset.has_answers:
        yield (
            f"{total['answers']:,} answers; the loss counts {total['targets']:,} tokens "
            f"({total['targets'] / total['stored_tokens']:.1%}), and no prompt"
        )
    reasons = ", ".join(f"{reason}: {n:,}" for reason, n in total["skipped_by_reason"].items())
    skipped = f"{total['skipped']:,} ({reasons})" if reasons else "0"
    yield f"read {total['read']:,}, skipped {skipped}"
    bos = "none" if dataset.bos_id is None else dataset.bos_id
    yield f"vocabulary {dataset.vocab_size:,}, BOS {bos}, EOS {dataset.eos_id}"


def describe_lengths(dataset: Dataset) -> Iterator[str]:
    total, rows = counts(dataset), [["length in tokens", "documents", "share of the tokens"]]
    for row in total["lengths"]:
        span, share = f"{row['from']:,} to {row['to']:,}", row["tokens"] / total["tokens"]
        rows.append([span, f"{row['documents']:,}", f"{share:6.1%} {'#' * round(40 * share)}"])
    yield from aligned(rows, right=(0, 1))
    shares = (f"{int(length) // 1024}K {x:.1%}" for length, x in total["share_over"].items())
    yield f"tokens in documents over {', '.join(shares)}"
