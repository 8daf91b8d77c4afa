"""A model's whole description, as checkpoints and exports store it. Plain values only."""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.config.model_options import BUILTIN_MIXINGS, ModelOptions

from .builtin_encodings import Gate, builtin_encoding
from .encoding import Encoded, Encoding, Site
from .length_scale import LengthScale
from .local_mixing import Conv, KvShift, LocalMixing
from .reach import Cutoff

_MOST_LOOKBACK = 64  # each ring rank gathers this many tokens from every chunk

UserClasses = Mapping[str, Any]  # by the key that names each: `encoding`, `local_mixing`
Built = TypeVar("Built", bound=nn.Module)


class AttentionParts(NamedTuple):
    """The small parts of a layer's attention, which every rank holds whole, under these names."""

    encoding: Encoding
    local_mixing: LocalMixing | None
    sinks: nn.Parameter | None
    output_gate: Gate | None

    def named_parameters(self, layer: int) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parts' parameters under their names in a checkpoint."""
        for field_name, part in self._asdict().items():
            name = f"model.layers.{layer}.self_attn.{field_name}"
            if isinstance(part, nn.Module):
                yield from part.named_parameters(name)
            elif part is not None:
                yield name, part


@dataclass(frozen=True, kw_only=True)
class Architecture(ModelOptions):
    """A model's sizes and options. A user's class is named here without its file."""

    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    norm_eps: float
    encoding: str  # the name of the user's class if there is one, or else the first layer's
    encoding_options: dict[str, Any]  # arguments of the user's class, or else config sections
    seed: int
    builtin_options: dict[str, Any] = field(default_factory=dict)  # the sections, beside a user's
    layer_encodings: list[str] = field(default_factory=list)  # both patterns repeat
    layer_windows: list[int] = field(default_factory=list)  # 0 is no window
    length_scale: str = "none"
    cutoff: float = 0.0
    protected: int = 0  # a document's first keys, whose exposure is 0
    trained_length: int | None = None  # None if it is not known, as for an import

    @property
    def user_classes(self) -> dict[str, str]:
        """The name of each class of the user's, by its key."""
        builtin = {"encoding": BUILTIN_ENCODINGS, "local_mixing": BUILTIN_MIXINGS}
        return {
            x: getattr(self, x) for x, names in builtin.items() if getattr(self, x) not in names
        }

    @property
    def reads_trained_length(self) -> bool:
        return self.length_scale != "none" or self.cutoff > 0

    @property
    def encodings(self) -> list[str]:
        """The name of each layer's encoding."""
        pattern = self.layer_encodings or [self.encoding]
        return [pattern[layer % len(pattern)] for layer in range(self.layers)]

    @property
    def encoding_label(self) -> str:
        return ",".join(self.layer_encodings) or self.encoding

    def window(self, layer: int) -> int | None:
        pattern = self.layer_windows or [0]
        return pattern[layer % len(pattern)] or None

    def layer_scale(self, layer: int) -> LengthScale | None:
        """Return how a layer scales its queries past the trained length; None if it does not."""
        length, window = self.trained_length, self.window(layer)
        if self.length_scale == "none" or length is None or (window and window <= length):
            return None
        return LengthScale(self.length_scale, length, window)

    def layer_cutoff(self, layer: int) -> Cutoff | None:
        """Return a layer's cutoff of gentle decays. Only QDecay and a user's encoding have one."""
        parts = BUILTIN_ENCODINGS.get(self.encodings[layer])
        if not (self.cutoff and self.trained_length) or (parts and parts.gate != "qdecay"):
            return None
        return Cutoff(self.cutoff, self.trained_length)

    def build_parts(
        self, layer: int, custom: UserClasses, dtype: torch.dtype, rank: int = 0, ranks: int = 1
    ) -> AttentionParts:
        """Build a layer's parts for a tensor-parallel rank. All ranks and exports start alike.

        The encoding and the local mixing are float32, whatever the model's `dtype`.
        """
        zeros = torch.zeros(self.heads, dtype=dtype)
        return AttentionParts(
            self.build_encoding(layer, custom.get("encoding"), rank, ranks),
            self.build_local_mixing(layer, custom.get("local_mixing"), rank, ranks),
            nn.Parameter(zeros.clone()) if self.sinks else None,
            Gate(self.width, zeros).to(dtype) if self.output_gate else None,
        )

    def build_encoding(
        self, layer: int, custom: type[Encoding] | None, rank: int = 0, ranks: int = 1
    ) -> Encoding:
        site, name = self._site(layer, rank, ranks), self.encodings[layer]
        with self._seeded(f"encoding.{layer}"):
            if custom and name == self.encoding:
                encoding = _casting_inputs(custom(site, **self.encoding_options))
            else:
                encoding = builtin_encoding(name, site, self._sections)
        if self.protected:
            encoding.register_forward_hook(functools.partial(_protect_first_keys, self.protected))
        return encoding

    def build_local_mixing(
        self, layer: int, custom: type[LocalMixing] | None, rank: int = 0, ranks: int = 1
    ) -> LocalMixing | None:
        if self.local_mixing == "none":
            return None
        site, options = self._site(layer, rank, ranks), self.local_mixing_options
        with self._seeded(f"local_mixing.{layer}"):
            if custom:
                mixing = _casting_inputs(custom(site, **options))
            else:
                mixing = {"kv_shift": KvShift, "conv": Conv}[self.local_mixing](site, **options)
        window = self.window(layer) or math.inf  # a cache keeps no token outside it
        if mixing.lookback not in range(1, _MOST_LOOKBACK + 1) or mixing.lookback >= window:
            raise ValueError(
                f"its lookback is {mixing.lookback!r}, and must be from 1 to {_MOST_LOOKBACK}, and "
                "below any of model.layer_windows"
            )
        return mixing

    @property
    def _sections(self) -> dict[str, Any]:
        return self.builtin_options if "encoding" in self.user_classes else self.encoding_options

    def _site(self, layer: int, rank: int, ranks: int) -> Site:
        heads, kv_heads = (
            slice(rank * count // ranks, (rank + 1) * count // ranks)
            for count in (self.heads, self.kv_heads)
        )
        sizes = (self.layers, self.width, self.heads, self.kv_heads, self.head_size)
        rope = dict(self._sections.get("rope", {}))
        return Site(layer, *sizes, heads, kv_heads, rope, self.slope_order)

    @contextmanager
    def _seeded(self, name: str) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self.seed_for(name))
            default = torch.get_default_dtype()  # transformers sets it to the model's
            torch.set_default_dtype(torch.float32)
            try:
                yield
            finally:
                torch.set_default_dtype(default)

    def seed_for(self, name: str) -> int:
        """Derive a tensor's seed from its name, so that all layouts and encodings start alike."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}:{name}".encode()).digest()[:7], "big")


def _protect_first_keys(count: int, _: Encoding, inputs: Any, encoded: Encoded) -> Encoded:
    """Give a document's first keys an exposure of 0: a model parks its spare attention there."""
    (q, k, rate, exposure, tick), positions = encoded, inputs[3]
    if rate is not None:
        exposed = (positions[:, None] >= count).expand(k.shape[:3]).float()
        exposure = exposed if exposure is None else exposure * exposed
    return Encoded(q, k, rate, exposure, tick)


def _casting_inputs(part: Built) -> Built:
    """Cast a user's class's inputs to its parameters' dtype, so that it can ignore dtypes."""
    if list(part.parameters()):
        part.register_forward_pre_hook(_in_own_dtype)
    return part


def _in_own_dtype(part: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next(part.parameters()).dtype
    is_index = (isinstance(x, Tensor) and not x.is_floating_point() for x in inputs)
    return tuple(x if keep else x.to(dtype) for x, keep in zip(inputs, is_index, strict=True))
