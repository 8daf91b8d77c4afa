"""What each built-in encoding is made of. Exports copy this file, so it imports no other."""

from typing import Literal, NamedTuple


class EncodingParts(NamedTuple):
    """The parts of a built-in encoding. Test these fields, not its name."""

    rotation: float = 0.0  # the share of a head's pairs that RoPE turns
    decay: Literal["alibi", "fox"] | None = None
    gate: Literal["qdecay", "gape"] | None = None
    composed: bool = False  # the decay lies over a rotation, and can start near 0 for a retrofit

    @property
    def sections(self) -> list[str]:
        """The sections of the `model` config that it reads."""
        names = ("rope" if self.rotation else None, "decay" if self.composed else None, self.gate)
        return [name for name in names if name]

    @property
    def decays(self) -> bool:
        return bool(self.decay or self.gate)

    def over(self, rotation: float) -> "EncodingParts":
        """The same decay, composed with another rotation."""
        return self._replace(rotation=rotation, composed=self.decay is not None)


_ROTATIONS = {"nope": 0.0, "rope": 1.0, "p-rope": 0.75}
_DECAYS = {
    "alibi": EncodingParts(decay="alibi"),
    "fox": EncodingParts(decay="fox"),
    "alibi+qdecay": EncodingParts(decay="alibi", gate="qdecay"),
    "fox+qdecay": EncodingParts(decay="fox", gate="qdecay"),
}
_AFTER_A_ROTATION = {
    "qdecay": _DECAYS["alibi+qdecay"],
    "gape": EncodingParts(gate="gape"),
} | _DECAYS

BUILTIN_ENCODINGS = {
    **{name: EncodingParts(rotation) for name, rotation in _ROTATIONS.items()},
    **_DECAYS,
    **{
        f"{first}+{second}": parts.over(rotation)
        for first, rotation in _ROTATIONS.items()
        for second, parts in _AFTER_A_ROTATION.items()
    },
}
BUILTIN_NAMES = (
    f"a rotation ({', '.join(_ROTATIONS)}), a decay ({', '.join(_DECAYS)}), "
    "or a rotation with a decay, qdecay or gape, as in rope+qdecay"
)


def parts_of(encoding: str) -> EncodingParts:
    """Which rotation and decay a built-in encoding has. For a user's, every field is empty."""
    return BUILTIN_ENCODINGS.get(encoding, EncodingParts())


def name_of(parts: EncodingParts) -> str:
    return next(name for name, its in BUILTIN_ENCODINGS.items() if its == parts)
