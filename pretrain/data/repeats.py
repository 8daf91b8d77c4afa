"""Keep `--change` and `init_from` from training again on documents while others are unseen."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.overlap import may_overlap
from pretrain.checkpoint.phases import Phase, Positions, stream_parts
from pretrain.config import Config
from pretrain.errors import UserError

from .batches import Mix, position_of, windows_of
from .sources import Source

_Lengths = tuple[int, int | None]  # a min_length and a max_length


def with_own_shuffles(config: Config, sources: Sequence[Source], origin: Positions) -> Positions:
    """Add a first position for each stream that joins a trained run, with a seed of its own.

    Under the run's seed, a slightly grown corpus would come in the very order that was trained on.
    """
    joining = [x for x in sources if origin and x.weight and not _was_read(origin, x.stream)]
    starts = {}
    for source in joining:
        seed = zlib.crc32(f"{config.seed}:{source.stream}".encode())
        starts[source.stream] = windows_of(source, config.train.seq_len, seed).start._asdict()
    return origin | starts


def check_repeats(config: Config, mix: Mix, phases: Sequence[Phase]) -> list[str]:
    """Return why `mix` after `phases` may repeat documents early; raise unless that is allowed."""
    reasons = [
        f"{source.name} begins a new epoch, since {windows.new_epoch_reason}"
        for source, windows in zip(mix.sources, mix.windows, strict=True)
        if windows.new_epoch_reason
    ]
    reasons += _overlaps(mix, phases) if mix.origin else ()
    _refuse(config, reasons)
    return reasons


def check_planned_repeats(config: Config, parent: Config) -> None:
    """Refuse the repeats that configs alone show, before a run waits for its parent."""
    ours, theirs = (
        {
            (x.path, (x.min_length, x.max_length)): name
            for name, x in run.data.named_sources().items()
            if x.weight
        }
        for run in (config, parent)
    )
    reasons = [
        reason
        for (path, lengths), name in ours.items()
        for read_path, read in theirs
        if read_path == path and (path, lengths) not in theirs
        for reason in _other_lengths(name, lengths, read)
    ]
    if config.init.data_position:
        _refuse(config, list(dict.fromkeys(reasons)))


def _other_lengths(name: str, now: _Lengths, before: _Lengths) -> Iterator[str]:
    """The reason why a source repeats its own data set, unless the ranges share no length."""
    if max(now[0], before[0]) <= min(now[1] or math.inf, before[1] or math.inf):
        yield f"{name} was read with another {'max' if now[0] == before[0] else 'min'}_length"


def _refuse(config: Config, reasons: list[str]) -> None:
    if reasons and not config.data.allow_repeats:
        raise UserError(
            f"documents would come again before their epoch is over: {'; '.join(reasons)}. "
            "Leave the data as it was, and prepare only new documents as a further source; "
            "or accept the repeats, with data.allow_repeats=true"
        )


def _overlaps(mix: Mix, phases: Sequence[Phase]) -> Iterator[str]:
    """A reason for each source that enters the mix with documents that another stream has given."""
    last = {x.stream for x in phases[-1].sources.values() if x.weight}
    entering = [source for source in mix.sources if source.stream not in last]
    present = {source.stream: source.dataset for source in mix.sources}
    paths = {x.fingerprint: x.path for phase in phases for x in phase.sources.values()}
    for stream in [x for x in mix.origin if entering and _was_read(mix.origin, x)]:
        fingerprint, least, most = stream_parts(stream)
        old = present.get(stream) or _open(paths.get(fingerprint), fingerprint)
        for source in entering:
            if stream in present and _was_read(mix.origin, source.stream):
                continue  # both just go on
            if source.dataset.fingerprint == fingerprint:
                if not position_of(mix.origin[stream]).is_epoch_start:
                    lengths = source.min_length, source.max_length
                    yield from _other_lengths(source.name, lengths, (least, most))
            elif old and may_overlap(old, source.dataset):
                yield f"{source.name} seems to have documents of {old.path}, which was trained on"
            elif not old and stream in last:
                yield (
                    f"{source.name} may have documents of the data set that it replaces, which is "
                    f"no longer in {paths[fingerprint]} to compare"
                )


def _was_read(positions: Positions, stream: str) -> bool:
    at = position_of(positions[stream]) if stream in positions else None
    return at is not None and (at.epoch > 0 or not at.is_epoch_start)


def _open(path: str | None, fingerprint: str) -> Dataset | None:
    with contextlib.suppress(DataError):
        if path and (dataset := Dataset(path)).fingerprint == fingerprint:
            return dataset
    return None
