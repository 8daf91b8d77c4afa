"""Count the answers that a sequence length costs, since none is trained on without its prompt."""

from typing import NamedTuple

import numpy as np

from pretrain.errors import UserError

from .sources import Source

_MOST_DOCUMENTS = 1000  # that are read; if more are too long, these stand for them all


class CutAnswers(NamedTuple):
    lost: int  # they begin after the end of the sequence
    shortened: int  # they run past it
    whole: int  # those that documents which are too long still give
    is_exact: bool


def cut_answers(source: Source, split: str, length: int) -> CutAnswers:
    """The answers of the documents that do not fit into `length` tokens."""
    dataset, counts = source.dataset, np.zeros(3)
    too_long = (
        dataset.count(split, max(source.min_length, length + 2)) if dataset.has_answers else 0
    )
    sample = np.linspace(0, too_long - 1, min(too_long, _MOST_DOCUMENTS)).round().astype(int)
    for rank in sample.tolist():
        is_target = dataset.read_targets(split, rank, 0, dataset.length(split, rank))
        if not is_target.all():  # plain text is cut anywhere, and loses nothing
            edges = np.flatnonzero(np.diff(is_target[1:], prepend=False, append=False))
            begins_inside, ends_inside = edges[::2] < length, edges[1::2] <= length
            counts += np.bincount(begins_inside.astype(int) + ends_inside, minlength=3)
    lost, shortened, whole = (round(x * too_long / max(1, len(sample))) for x in counts)
    return CutAnswers(lost, shortened, whole, len(sample) == too_long)


def check_answers_fit(source: Source, length: int) -> None:
    dataset, cut = source.dataset, cut_answers(source, "train", length)
    if not cut.lost or cut.shortened or cut.whole:
        return
    shortest = dataset.length("train", dataset.count("train", source.min_length) - 1)
    if shortest > length + 1 or (cut.is_exact and cut.lost == dataset.answers("train").count):
        raise UserError(
            f"no answer of {dataset.path} fits into {length:,} tokens with its prompt; raise "
            f"train.seq_len (the longest document has {dataset.length('train', 0):,} tokens)"
        )


def cut_answers_notice(source: Source, split: str, length: int) -> str | None:
    cut = cut_answers(source, split, length)
    if not (cut.lost or cut.shortened):
        return None
    about, total = "" if cut.is_exact else "about ", source.dataset.answers(split).count
    return (
        f"{source.name}: of {total:,} answers in its {split} split, {about}{cut.lost:,} are left "
        f"out and {about}{cut.shortened:,} cut short, since with their prompts they exceed "
        f"{length:,} tokens. Raise train.seq_len to keep them."
    )
