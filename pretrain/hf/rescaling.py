"""What the flags for a length scale or a RoPE scaling change in an architecture."""

import dataclasses
from typing import Any, NamedTuple

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.config.model import SCALING_KEYS
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.rope_scaling import RopeScaling


class Rescaling(NamedTuple):
    """The flags of the same names; `kind` is `--length-scale`. None keeps what the model has."""

    kind: str | None = None
    trained_length: int | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None

    def changes(self, config: dict[str, Any]) -> bool:
        """Whether a model with this config.json would be another."""
        stored = config.get("length_scale", "none")
        return bool(self.trained_length or self.rope_scaling) or self.kind not in (None, stored)

    def of(self, sizes: Architecture, name: object) -> Architecture:
        kind, length = self.kind or sizes.length_scale, self.trained_length or sizes.trained_length
        stretches_length = "original_length" in SCALING_KEYS[self.rope_scaling or "none"]
        if kind == "none" and self.trained_length and not (stretches_length or sizes.cutoff):
            raise UserError("--trained-length has no effect without a --length-scale; give one")
        if kind != "none" and length is None:
            raise _unknown_length(name)
        if self.rope_scaling:
            sizes = self._stretched(sizes, name)
        return dataclasses.replace(sizes, length_scale=kind, trained_length=length)

    def _stretched(self, sizes: Architecture, name: object) -> Architecture:
        """The architecture with this RoPE scaling.

        It replaces the model's own scaling, but for NTK's, which stock models have as a base.
        """
        field = "encoding_options" if sizes.encoding in BUILTIN_ENCODINGS else "builtin_options"
        sections = getattr(sizes, field)
        if "rope" not in sections:
            raise no_rotation(name)
        before = dict(sections["rope"])
        base, old = before.pop("base"), RopeScaling(**before)
        rope: dict[str, Any] = {"base": old.scaled_base(base, sizes.head_size)}
        rope |= {"scaling": self.rope_scaling, "factor": self.rope_factor}
        if "original_length" in SCALING_KEYS[rope["scaling"]]:
            length = self.trained_length or old.original_length or sizes.trained_length
            if length is None:
                raise _unknown_length(name)
            rope["original_length"] = length
        return dataclasses.replace(sizes, **{field: sections | {"rope": rope}})


def _unknown_length(name: object) -> UserError:
    return UserError(
        f"{name} does not say how long its training sequences were; give that as --trained-length"
    )


def no_rotation(name: object) -> UserError:
    return UserError(f"--rope-scaling has no RoPE to stretch in {name}; leave it out")
