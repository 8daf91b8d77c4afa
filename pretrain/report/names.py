"""Name runs by the settings in which they differ."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from pretrain.checkpoint.phases import Phase, StoredSource
from pretrain.config.run import default_settings

UNTIL = "until step "  # begins the key of a value that `--change` replaced
_ENCODING, _SOURCES = "model.encoding", "data.sources."
_FIRST = (_ENCODING, "init_from", UNTIL, "model.", "train.", "")  # the order of a name's keys
_ALWAYS_NAMED = 3  # keys beside the encoding; any more only where they tell two runs apart


def encoding_of(settings: dict[str, Any]) -> str:
    return ",".join(settings["model.layer_encodings"]) or settings[_ENCODING]


def earlier_settings(phases: Sequence[Phase]) -> dict[str, Any]:
    """The values that `--change` replaced, under keys such as `until step 100: train.seq_len`."""
    earlier = {}
    for before, after in itertools.pairwise(phases):
        old, new = _batch_settings(before), _batch_settings(after)
        changed = {key: value for key, value in old.items() if value != new.get(key)}
        changed |= {key: 0.0 for key in new if key.endswith(".weight") and key not in old}
        for key, value in changed.items():
            shown = value.path if isinstance(value, StoredSource) else value
            earlier[f"{UNTIL}{after.steps_before}: {key}"] = shown
    return earlier


def differing(experiments: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Map each setting that the experiments do not share to their values."""
    stated = list(map(_stated, experiments))
    keys = sorted(
        dict.fromkeys(key for settings in stated for key in settings),
        key=lambda key: next(n for n, start in enumerate(_FIRST) if key.startswith(start)),
    )
    columns = {key: [settings.get(key) for settings in stated] for key in keys}
    return {key: values for key, values in columns.items() if len(set(map(as_text, values))) > 1}


def names_of(experiments: Sequence[dict[str, Any]]) -> list[str]:
    """Name each experiment by its encoding and the other settings that set it apart."""
    columns = {key: short_texts(values) for key, values in differing(experiments).items()}
    encodings = columns.pop(_ENCODING, None)
    parts = [[x] for x in encodings] if encodings else [[] for _ in experiments]
    for number, (key, values) in enumerate(columns.items()):
        usual = _usual(key, values)
        longer = [
            before + [_part(key, value)] * (value != usual and _is_read(key, settings))
            for before, value, settings in zip(parts, values, experiments, strict=True)
        ]
        is_wanted = number < _ALWAYS_NAMED and not key.startswith(_SOURCES)  # each has many keys
        if is_wanted or len(set(map(tuple, longer))) > len(set(map(tuple, parts))):
            parts = longer
    return [", ".join(x) or encoding_of(y) for x, y in zip(parts, experiments, strict=True)]


def as_text(value: Any, depth: int = 0) -> str:
    """Spell a value as an override is typed. With a `depth`, paths keep so many last parts."""
    if isinstance(value, list | tuple):
        return f"[{','.join(as_text(x, depth) for x in value)}]"
    if isinstance(value, str) and value.startswith("/"):
        return str(PurePath(*PurePath(value).parts[-depth:]))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def short_texts(values: Sequence[Any]) -> list[str]:
    """Spell the values with only as much of each path as tells them apart."""
    count = len(set(map(as_text, values)))
    attempts = ([as_text(x, depth) for x in values] for depth in itertools.count(1))
    return next(texts for texts in attempts if len(set(texts)) >= count)


def _batch_settings(phase: Phase) -> dict[str, Any]:
    settings: dict[str, Any] = {"train.seq_len": phase.seq_len, "data.packing": phase.packing}
    settings["train.global_batch"] = phase.global_batch
    for name, source in phase.sources.items():
        # These compare by fingerprint alone, so a data set that has only moved is no change.
        settings[f"{_SOURCES}{name}.path"] = StoredSource(source.fingerprint, 0, 0, source.path)
        for field in ("weight", "min_length", "max_length"):
            settings[f"{_SOURCES}{name}.{field}"] = getattr(source, field)
    return settings


def _stated(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without the seed, and without what only follows from others."""
    stated = settings | {_ENCODING: encoding_of(settings)}
    if stated["model.gape.span"] == stated["train.seq_len"]:
        stated["model.gape.span"] = None
    if stated["model.length_scale"] == "auto":  # plain RoPE's, which is scored as the others are
        stated["model.length_scale"] = "reach"
    return {k: v for k, v in stated.items() if k not in ("seed", "model.layer_encodings")}


def _is_read(key: str, settings: dict[str, Any]) -> bool:
    """Whether the run uses this setting. A gate's mean nothing to a run without that gate."""
    gates = (x for x in ("gape", "qdecay") if key.startswith(f"model.{x}."))
    return all(gate in encoding_of(settings) for gate in gates)


def _usual(key: str, values: list[str]) -> str | None:
    """What a name leaves unsaid: a feature that is off, or the value of a clear majority."""
    default = default_settings().get(key)
    if (not default or default == "none") and as_text(default) in values:
        return as_text(default)
    ((value, count),) = Counter(values).most_common(1)
    return value if count > 2 * len(values) / 3 else None


def _part(key: str, value: str) -> str:
    if key == "init_from":
        return f"from {value}"
    until, _, key = key.rpartition(": ")
    short = key.removeprefix("model.").removeprefix("train.").removeprefix(_SOURCES)
    return f"{short}={value} {until}".rstrip()
