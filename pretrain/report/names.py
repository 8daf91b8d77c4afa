"""Name runs by the settings in which they differ."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from pretrain.config.run import default_settings

_ENCODING = "model.encoding"
_FIRST = (_ENCODING, "init_from", "model.", "train.", "")  # the order of the keys in a name
_ALWAYS_NAMED = 3  # keys beside the encoding; any more only where they tell two runs apart


def encoding_of(settings: dict[str, Any]) -> str:
    return ",".join(settings["model.layer_encodings"]) or settings[_ENCODING]


def differing(experiments: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Map each setting that the experiments do not share to their values, as text."""
    stated = list(map(_stated, experiments))
    keys = sorted(
        dict.fromkeys(key for settings in stated for key in settings),
        key=lambda key: next(n for n, start in enumerate(_FIRST) if key.startswith(start)),
    )
    columns = {key: [_text(settings.get(key)) for settings in stated] for key in keys}
    return {key: values for key, values in columns.items() if len(set(values)) > 1}


def names_of(experiments: Sequence[dict[str, Any]]) -> list[str]:
    """Name each experiment by its encoding and the other settings that set it apart."""
    columns = differing(experiments)
    encodings = columns.pop(_ENCODING, None)
    parts = [[x] for x in encodings] if encodings else [[] for _ in experiments]
    for number, (key, values) in enumerate(columns.items()):
        usual = _usual(key, values)
        longer = [
            before + [_part(key, value, values)] * (value != usual and _is_read(key, settings))
            for before, value, settings in zip(parts, values, experiments, strict=True)
        ]
        if number < _ALWAYS_NAMED or len(set(map(tuple, longer))) > len(set(map(tuple, parts))):
            parts = longer
    return [", ".join(x) or encoding_of(y) for x, y in zip(parts, experiments, strict=True)]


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
    if (not default or default == "none") and _text(default) in values:
        return _text(default)
    ((value, count),) = Counter(values).most_common(1)
    return value if count > 2 * len(values) / 3 else None


def _part(key: str, value: str, values: list[str]) -> str:
    if value.startswith("/") and len({PurePath(x).name for x in values}) == len(set(values)):
        value = PurePath(value).name
    if key == "init_from":
        return f"from {value}"
    return f"{key.removeprefix('model.').removeprefix('train.')}={value}"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
