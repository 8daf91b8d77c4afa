"""The keys whose default or preset value has changed, and what older stored configs mean by them.

To change a default, or a value in a preset, add a row. Stored configs are then read as they were
meant (`implied_settings`), and a resumed run keeps its own value unless the user states another.
"""

from typing import Any, NamedTuple


class EarlierDefault(NamedTuple):
    value: Any
    """What a stored config that lacks the key means.

    If `null` has changed its meaning, give the old rule here, as a function of the values of
    `depends_on`. New configs must then store something other than `null`, such as `auto`.
    """
    depends_on: tuple[str, ...] = ()
    """The keys that the value has to suit. A resume that changes one does not keep the value."""


EARLIER_DEFAULTS = {
    "model.slope_order": EarlierDefault("standard"),
    "parallel.zero": EarlierDefault(
        lambda stages, _: 1 if stages > 1 else 2, ("parallel.pipeline", "parallel.tensor")
    ),
    "train.dtype": EarlierDefault("float32"),
}
