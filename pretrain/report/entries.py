"""The rows of the tables of scores: each group, once for each way in which it was evaluated."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pretrain.runs.evaluations import Variant

from .history import Key
from .runs import Group


class Entry(NamedTuple):
    group: Group
    variants: tuple[Variant, ...]  # several differ only in the RoPE factor, from length to length

    @property
    def label(self) -> str:
        """How it was evaluated. Greedy decoding goes without saying."""
        first, *others = self.variants
        if first.decoder == "greedy":
            first = first._replace(decoder="")
        if not others:
            return str(first)
        span = f"{first.scaling} to x{others[-1].rope_factor:.12g}"
        return str(first).replace(first.scaling, span)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.group.name, self.label)))

    def key(self, task: str, length: int | None) -> Key:
        keys = [Key(task, length, variant) for variant in self.variants]
        return next(filter(self.group.was_asked, keys), keys[0])


def keys_of(groups: Sequence[Group]) -> list[Key]:
    """The keys of all the groups' last results, sorted."""
    found = {key for group in groups for run in group.runs for key in run.results}
    return sorted(found, key=lambda key: (key.task, key.length or 0, _order(key.variant)))


def entries_of(groups: Sequence[Group], keys: Sequence[Key]) -> list[Entry]:
    """The rows for these keys. A group that has none of them gets one row too."""
    entries = []
    for group in groups:
        families: dict[Variant, list[Key]] = defaultdict(list)
        for key in sorted(filter(group.was_asked, keys), key=lambda key: _order(key.variant)):
            families[key.variant._replace(rope_factor=None)].append(key)
        for own in families.values():
            variants = tuple(dict.fromkeys(key.variant for key in own))
            fits_one_row = len({(key.task, key.length) for key in own}) == len(own)
            rows = [variants] if fits_one_row else [(x,) for x in variants]
            entries += [Entry(group, x) for x in rows]
        if not families:
            entries.append(Entry(group, (Variant(),)))
    return entries


def _order(variant: Variant) -> tuple[bool, str, float]:
    family = variant._replace(rope_factor=1)
    return variant != Variant(), str(family), variant.rope_factor or 0
