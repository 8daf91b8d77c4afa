"""The `model` section of the config."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, create_model, model_validator

from .encoding_parts import EncodingParts, parts_of
from .model_options import BUILTIN_MIXINGS, USER_KEYS, ModelOptions, has_stock_options
from .section import Count, NonNegative, Positive, Section
from .whole_numbers import Tokens

SCALING_KEYS = {  # the keys of `model.rope` that each scaling reads
    "none": (),
    "linear": ("factor",),
    "ntk": ("factor",),
    "yarn": ("factor", "original_length", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "llama3": ("factor", "original_length", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "original_length", "attention_factor", "pair_factors"),
}


class RopeConfig(Section):
    base: Annotated[float, Field(gt=1)] = 10_000.0
    """The base of the rotary frequencies."""
    scaling: Literal["none", "linear", "ntk", "yarn", "llama3", "longrope"] = "none"
    """How to stretch the frequencies to a longer context."""
    factor: Annotated[float, Field(ge=1, le=1e9)] = 1.0
    """How many times longer the context is."""
    original_length: Annotated[Tokens, Field(ge=2)] | None = None
    """The context before scaling; `yarn`, `llama3` and `longrope` need it."""
    attention_factor: Positive | None = None
    """Multiplies q and k under `yarn` and `longrope`. Default: from `factor`."""
    beta_fast: Positive = 32.0
    """`yarn` leaves alone the pairs that turn more often than this in `original_length`."""
    beta_slow: Positive = 1.0
    """`yarn` slows by all of `factor` the pairs that turn less often than this."""
    truncate: bool = True
    """`yarn` rounds both limits outwards to whole pairs."""
    low_freq_factor: Positive = 1.0
    """`llama3` slows by all of `factor` the pairs that turn less often than this."""
    high_freq_factor: Positive = 4.0
    """`llama3` leaves alone the pairs that turn more often than this in `original_length`."""
    pair_factors: list[Positive] = []
    """`longrope` slows each pair by its own factor, fastest pair first."""

    @model_validator(mode="after")
    def _suit_the_scaling(self) -> Self:
        keys = SCALING_KEYS[self.scaling]
        for name, field in RopeConfig.model_fields.items():
            if name not in ("base", "scaling", *keys) and getattr(self, name) != field.default:
                readers = " or ".join(x for x, its in SCALING_KEYS.items() if name in its)
                default = "null" if field.default is None else field.default
                raise ValueError(
                    f"model.rope.{name} has no effect with model.rope.scaling={self.scaling}; "
                    f"choose {readers}, or set it to {default}"
                )
        if "original_length" in keys and self.original_length is None:
            raise ValueError(
                f"model.rope.scaling={self.scaling} needs model.rope.original_length, "
                "the context that the model was first trained on"
            )
        if self.beta_fast < self.beta_slow:
            raise ValueError("model.rope.beta_fast must not be below model.rope.beta_slow")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("model.rope.high_freq_factor must be above model.rope.low_freq_factor")
        return self


class QDecayConfig(Section):
    gate: Literal["relu", "sigmoid", "softplus"] = "relu"
    """The gate function. Only `relu` can turn the decay fully off."""
    floor: NonNegative = 0.0
    """The gate never falls below this; for ablations."""
    cutoff: NonNegative | None = None
    """Past T, a decay of fewer nats than this over T is off. Default: 4 after a reach penalty."""

    @model_validator(mode="after")
    def _cutoff_has_a_use(self) -> Self:
        if self.cutoff and self.floor:
            raise ValueError(
                "model.qdecay.floor lets no decay be cut off; set it or model.qdecay.cutoff to 0"
            )
        return self


class GapeConfig(Section):
    span: Annotated[Tokens, Field(ge=1)] | None = None
    """T in GAPE's formula, stored with the model. Default: `train.seq_len`."""
    strength: Positive = 16.0
    """Γ at the start. Default in a retrofit: 0.001."""
    gain: Positive = 1.0
    """Γ = softplus(gain · γ), so it moves this many times as fast. Default in a retrofit: 100."""


class DecayStrengthConfig(Section):
    protected: Annotated[Tokens, Field(ge=0, lt=1 << 31)] = 0
    """How many of a document's first keys no decay applies to. Default in a retrofit: 4."""
    strength: Positive | None = None
    """In `rope+qdecay` and its kin, a learned factor on the rate starts here. Retrofits set it."""
    gain: Positive = 1.0
    """That factor is softplus(gain · γ). Default in a retrofit: 100."""

    @model_validator(mode="after")
    def _gain_has_a_use(self) -> Self:
        if self.gain != 1 and self.strength is None:
            raise ValueError("model.decay.gain needs a model.decay.strength; give one")
        return self


ENCODING_SECTIONS = ("rope", "decay", "qdecay", "gape")
LengthScaleKind = Literal["none", "length", "reach"]
TrainedLength = Annotated[Tokens, Field(ge=2, le=1 << 40)]

if TYPE_CHECKING:

    class _Options(Section, ModelOptions): ...  # type: ignore[misc]

else:
    _Options = create_model(
        "_Options",
        __base__=Section,
        **{
            x.name: (x.type, Field(x.default_factory(), **x.metadata))
            for x in dataclasses.fields(ModelOptions)
        },
    )


class ModelConfig(_Options):  # type: ignore[misc]
    """`ModelOptions`, and the keys that are checked or derived on the way to an `Architecture`."""

    encoding: str = "alibi+qdecay"
    """A built-in encoding, or your own as `my_file.py:MyEncoding`."""
    # Not the default of `ModelOptions`, which is what an export that lacks the key means.
    slope_order: Literal["standard", "balanced"] = "balanced"
    """Which head gets which of ALiBi's slopes. `balanced` evens out ranks that split the heads."""
    layer_encodings: list[str] = []
    """A pattern that repeats over the layers, in place of `encoding`: `[nope, rope, rope]`."""
    layer_windows: list[Annotated[Tokens, Field(ge=0, lt=1 << 31)]] = []
    """Such a pattern of sliding windows, in keys. 0 is no window."""
    length_scale: Literal[LengthScaleKind, "auto"] = "none"
    """Sharpen queries past the trained length. `auto` is `reach`, but exports RoPE without it."""
    trained_length: TrainedLength | None = None
    """T in the length scale and the cutoff. Default: the longest `train.seq_len` trained at."""
    layers: Count = 2
    """Transformer layers."""
    width: Count = 128
    """The size of the residual stream."""
    heads: Count = 4
    """Query heads."""
    kv_heads: Count | None = None
    """Key/value heads. Default: `heads`."""
    head_size: Count | None = None
    """Default: `width / heads`."""
    mlp_width: Count | None = None
    """SwiGLU's inner size. Default: 8/3 of `width`, rounded up to a multiple of 192."""
    norm_eps: Positive = 1e-5
    """RMSNorm's epsilon."""
    rope: RopeConfig = RopeConfig()
    decay: DecayStrengthConfig = DecayStrengthConfig()
    qdecay: QDecayConfig = QDecayConfig()
    gape: GapeConfig = Field(default_factory=GapeConfig)
    encoding_options: dict[str, Any] = {}
    """Keyword arguments for your own encoding."""

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(
                f"model.width ({self.width}) is not a multiple of model.heads ({self.heads}); "
                "change one, or set model.head_size"
            )
        self.head_size = self.head_size or self.width // self.heads
        self.kv_heads = self.kv_heads or self.heads
        self.mlp_width = self.mlp_width or -(-8 * self.width // (3 * 192)) * 192
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        for name in ("layer_encodings", "layer_windows"):
            if (length := len(getattr(self, name))) and self.layers % length:
                raise ValueError(
                    f"model.{name} has {length} entries, and model.layers ({self.layers}) is not "
                    "a multiple of that; change either"
                )
        if self.layer_encodings and not self.encoding_file:
            self.encoding = self.layer_encodings[0]
        if self.local_mixing not in BUILTIN_MIXINGS and "local_mixing" not in self.user_classes:
            raise ValueError(
                f"model.local_mixing is {self.local_mixing!r}; choose "
                f"{', '.join(BUILTIN_MIXINGS)}, or your own as my_file.py:MyMixing"
            )
        if self.local_mixing == "none" and self.local_mixing_options:
            raise ValueError("model.local_mixing_options needs a model.local_mixing; give one")
        # Plain RoPE stays `auto`: it is scored with the scale, but exports as a stock model.
        is_stock = self.pattern == ["rope"] and has_stock_options(self)
        if self.length_scale == "auto" and not is_stock:
            self.length_scale = "reach"
        pairs, given = self.head_size // 2, len(self.rope.pair_factors)
        if self.rope.scaling == "longrope" and given != pairs:
            raise ValueError(
                f"model.rope.pair_factors has {given} numbers; give one for each of a head's "
                f"{pairs} pairs"
            )
        return self

    @property
    def user_classes(self) -> dict[str, tuple[Path, str]]:
        """The file and the name of each class of the user's, by its key."""
        named = {key: split_class(getattr(self, key)) for key in USER_KEYS}
        return {key: (file, name) for key, (file, name) in named.items() if file}

    @property
    def encoding_file(self) -> Path | None:
        return split_class(self.encoding)[0]

    @property
    def encoding_name(self) -> str:
        return split_class(self.encoding)[1]

    @property
    def pattern(self) -> list[str]:
        """The shortest pattern of the layers' encodings. A user's is named by its class."""
        return shortest_pattern(self.layer_encodings) or [self.encoding_name]

    @property
    def parts(self) -> list[EncodingParts]:
        """The parts of each built-in encoding in the pattern."""
        own = self.encoding_name if self.encoding_file else None
        return [parts_of(name) for name in self.pattern if name != own]

    @property
    def may_decay(self) -> bool:
        return bool(self.encoding_file) or any(x.decays for x in self.parts)

    @property
    def takes_cutoff(self) -> bool:
        has_qdecay = any(x.gate == "qdecay" for x in self.parts)
        return bool(self.encoding_file) or (has_qdecay and not self.qdecay.floor)

    @property
    def sections(self) -> list[str]:
        """The sections of `model` that the encodings read. A user's encoding reads `rope`."""
        read = {name for parts in self.parts for name in parts.sections}
        return [x for x in ENCODING_SECTIONS if x in read or (x == "rope" and self.encoding_file)]


Entry = TypeVar("Entry")


def shortest_pattern(entries: list[Entry]) -> list[Entry]:
    """The shortest list that repeats to `entries`."""
    count = len(entries)
    periods = (n for n in range(1, count) if entries == entries[:n] * (count // n))
    return entries[: next(periods, count)]


def split_class(value: str) -> tuple[Path | None, str]:
    """The file and the class of `file.py:Class`. A built-in one has a name and no file."""
    file, _, name = value.rpartition(":")
    return (Path(os.path.expanduser(file)), name) if file else (None, value)
