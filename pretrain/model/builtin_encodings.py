"""The built-in encodings. docs/encodings.md has their maths.

Gates and angles are computed in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid, relu, softplus

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS

from .encoding import Encoded, Encoding, Site
from .rope_scaling import RopeScaling


def builtin_encoding(name: str, site: Site, options: dict[str, Any]) -> Encoding:
    """Build the named encoding. `options` has an entry for each of `EncodingParts.sections`."""
    rotation, decay, gate, composed = BUILTIN_ENCODINGS[name]
    base = Rope(site, share=rotation, **options["rope"]) if rotation else Encoding(site)
    if decay:
        plain = Alibi(site) if decay == "alibi" else Fox(site)
        base = Composed(site, base, plain, **options["decay"]) if composed else plain
    return {"qdecay": QDecay, "gape": Gape}[gate](site, base, **options[gate]) if gate else base


class Constant:
    """A float32 tensor that moves to the device it is wanted on.

    A buffer would be rounded when the model is cast, and left uninitialised when transformers
    builds the model on the meta device.
    """

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def on(self, device: torch.device) -> Tensor:
        if self._value.device != device:
            with torch.inference_mode(False):  # autograd may need it later
                self._value = self._value.to(device)
        return self._value


class Rope(Encoding):
    """Rotate the fastest `share` of the pairs. Pair j is columns j and j + head_size / 2.

    `scaling` takes the other keys of `model.rope`.
    """

    def __init__(
        self, site: Site, base: float = 10_000.0, share: float = 1.0, **scaling: Any
    ) -> None:
        super().__init__(site)
        if site.head_size % 2:
            raise ValueError(f"rotation needs an even head size, not {site.head_size}")
        stretch = RopeScaling(**scaling)
        self.base = stretch.scaled_base(base, site.head_size)
        self.amplitude = stretch.amplitude()
        frequencies = stretch.frequencies(base, site.head_size)
        frequencies[int(share * site.head_size / 2) :] = 0
        self._frequencies = Constant(frequencies)

    def frequencies(self, device: torch.device) -> Tensor:
        """Return each pair's radians a token, [head_size / 2], and 0 if it is still. Read-only."""
        return self._frequencies.on(device)

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        angles = positions[:, None, :, None].float() * self.frequencies(q.device)
        cos, sin = angles.cos(), angles.sin()
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude

        def rotate(vectors: Tensor) -> Tensor:
            a, b = vectors.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(vectors.dtype)

        return Encoded(rotate(q), rotate(k))


def alibi_slopes(heads: int, order: str = "standard") -> Tensor:
    power = 1 << (heads.bit_length() - 1)
    k = torch.arange(1, heads + 1, device="cpu").float()
    exponents = torch.where(k <= power, -8 * k / power, -4 * (2 * (k - power) - 1) / power)
    if order == "standard":
        return exponents.exp2()
    logs = exponents.tolist()
    return exponents.exp2()[[logs.index(x) for x in _balanced(sorted(logs))]]


def _balanced(exponents: list[float]) -> list[float]:
    """Deal log₂ slopes, gentlest first, into equal blocks of like work, and those likewise.

    A head's work grows as 1 / slope. Stored models depend on this order, so it must never change.
    """
    count = len(exponents)
    if count == 1:
        return exponents
    parts = next(n for n in range(2, count + 1) if count % n == 0)
    blocks: list[list[float]] = [[] for _ in range(parts)]
    for exponent in exponents:
        unfilled = (block for block in blocks if len(block) < count // parts)
        min(unfilled, key=lambda block: sum(2**-x for x in block)).append(exponent)
    return [x for block in blocks for x in _balanced(block)]


class Alibi(Encoding):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.slopes = Constant(alibi_slopes(site.heads, site.slope_order)[site.own_heads, None])

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        return Encoded(q, k, rate=self.unit_rate(q.device).expand(q.shape[:3]))

    def unit_rate(self, device: torch.device) -> Tensor:
        """Return the rate that QDecay's gate multiplies, [own heads, 1]."""
        return self.slopes.on(device)


class Fox(Encoding):
    """Each token moves the clock by −log f. The gates start at ALiBi's slopes."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        slopes = alibi_slopes(site.heads, site.slope_order)
        self.forget = Gate(site.width, bias=-slopes.expm1().log())

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        tick = -logsigmoid(self.forget(x, self.site.own_heads))
        return Encoded(q, k, rate=torch.ones_like(tick), tick=tick)

    def unit_rate(self, device: torch.device) -> Tensor:
        return torch.ones((), device=device)


class Composed(Encoding):
    """A rotation, then ALiBi or FoX. With a `strength`, each head learns a factor on its rate."""

    def __init__(
        self,
        site: Site,
        rotation: Encoding,
        decay: Alibi | Fox,
        strength: float | None = None,
        gain: float = 1.0,
    ) -> None:
        super().__init__(site)
        self.rotation, self.decay, self.gain = rotation, decay, gain
        self.factor = _new_strength(site, strength, gain) if strength else None

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        q, k, *_ = self.rotation(x, q, k, positions)
        rate = self.unit_rate(q.device).expand(q.shape[:3])
        return Encoded(q, k, rate=rate, tick=self.decay(x, q, k, positions).tick)

    def unit_rate(self, device: torch.device) -> Tensor:
        rate = self.decay.unit_rate(device)
        if self.factor is None:
            return rate
        return rate * _own_strength(self.site, self.factor, self.gain)


def _new_strength(site: Site, start: float, gain: float) -> nn.Parameter:
    """Make each head's γ, for a strength of softplus(gain · γ). The gain sets Adam's pace."""
    return nn.Parameter(torch.full((site.heads,), _softplus_inverse(start) / gain))


def _own_strength(site: Site, parameter: Tensor, gain: float) -> Tensor:
    """Return the strength of each of this rank's heads, [own heads, 1]."""
    return softplus(gain * parameter[site.own_heads, None].float())


def _softplus_inverse(value: float) -> float:
    return value + math.log(-math.expm1(-value))


_SOFTPLUS_ONE = _softplus_inverse(1)
_TINY = torch.finfo(torch.float32).tiny  # a head may learn a strength of 0
_QDECAY_GATES: dict[str, Callable[[Tensor], Tensor]] = {  # each is 1 at 0
    "relu": lambda z: relu(1 + z),
    "sigmoid": lambda z: 2 * z.sigmoid(),
    "softplus": lambda z: softplus(z + _SOFTPLUS_ONE),
}


class QDecay(Encoding):
    """Each query scales the rate of another decay, and starts by leaving it as it is."""

    def __init__(
        self, site: Site, decay: Alibi | Fox | Composed, gate: str = "relu", floor: float = 0.0
    ) -> None:
        super().__init__(site)
        self.decay, self.function, self.floor = decay, gate, floor
        self.gate = Gate(site.width, bias=torch.zeros(site.heads))

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        encoded = self.decay(x, q, k, positions)
        gate = _QDECAY_GATES[self.function](self.gate(x, self.site.own_heads))
        return encoded._replace(rate=gate.clamp(min=self.floor) * encoded.rate)

    def penalised_rate(self, x: Tensor, rate: Tensor) -> Tensor:
        """Return `rate` with a gradient on relu's flat side, so that a query can turn on again."""
        if self.function != "relu":
            return rate
        z = self.gate(x, self.site.own_heads)
        slope = (1 + z <= 0) * self.decay.unit_rate(z.device).detach()
        return rate + slope * (z - z.detach())

    def query_gate(self, rate: Tensor) -> Tensor:
        return rate / self.decay.unit_rate(rate.device).clamp(min=_TINY)


class Gape(Encoding):
    """Queries set a rate and keys shield themselves from it. The gates read q and k unrotated."""

    def __init__(
        self, site: Site, rotation: Encoding, span: int, strength: float, gain: float = 1.0
    ) -> None:
        super().__init__(site)
        self.rotation, self.span, self.gain = rotation, span, gain
        self.gate = Gate(site.head_size, bias=torch.full((site.heads,), _SOFTPLUS_ONE))
        self.landmark = Gate(site.head_size, bias=torch.zeros(site.kv_heads))
        self.strength = _new_strength(site, strength, gain)

    def forward(self, x: Tensor, q: Tensor, k: Tensor, positions: Tensor) -> Encoded:
        rate = self._unit_rate() * softplus(self.gate(q, self.site.own_heads))
        exposure = torch.sigmoid(-self.landmark(k, self.site.own_kv_heads))  # 1 − σ rounds to 0
        return self.rotation(x, q, k, positions)._replace(rate=rate, exposure=exposure)

    def query_gate(self, rate: Tensor) -> Tensor:
        return rate / self._unit_rate().clamp(min=_TINY)

    def _unit_rate(self) -> Tensor:
        """Return the rate that the gate multiplies, Γ / T, as [own heads, 1]."""
        return _own_strength(self.site, self.strength, self.gain) / self.span


class Gate(nn.Module):
    """w_h·x + b_h for each head, in float32, with w zero at the start."""

    def __init__(self, size: int, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(bias), size))
        self.bias = nn.Parameter(bias)

    def forward(self, x: Tensor, heads: slice) -> Tensor:
        """Map [batch, tokens, size] or [batch, heads, tokens, size] to [batch, heads, tokens]."""
        weight, bias = self.weight[heads].float(), self.bias[heads].float()
        with torch.autocast(x.device.type, enabled=False):
            if x.ndim == 4:
                return (x * weight[:, None]).sum(-1) + bias[:, None]
            if x.dtype != torch.bfloat16 or not self.training:
                return linear(x.float(), weight, bias).mT
            if x.stride(0) < x.stride(1):  # tokens lie first, as in the trainer: spare a copy
                return (_Projection.apply(x.transpose(0, 1), weight) + bias).permute(1, 2, 0)
            return (_Projection.apply(x, weight) + bias).mT


class _Projection(torch.autograd.Function):
    """x @ weight.T in float32, for a bfloat16 x, of which neither pass makes a float32 copy.

    Each float32 factor is split into bfloat16 terms, whose products are exact in float32.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        terms = _bfloat16_terms(weight, 0)
        ctx.save_for_backward(x, terms)
        products = _float32_product(x.flatten(0, 1), terms.T)
        return products.view(*x.shape[:2], _TERMS, -1).sum(2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        x, terms = ctx.saved_tensors
        d_terms = _bfloat16_terms(d_out.flatten(0, 1), 1)
        d_weight = _float32_product(x.flatten(0, 1).T, d_terms).T.unflatten(0, (_TERMS, -1)).sum(0)
        # Each term meets each in one product, so that the sum is rounded only once.
        each = terms.unflatten(0, (_TERMS, 1, -1)).expand(-1, _TERMS, -1, -1).flatten(0, 2)
        return (d_terms.repeat(1, _TERMS) @ each).view(x.shape), d_weight


_TERMS = 3  # float32 has 24 significant bits, and bfloat16 has 8


def _bfloat16_terms(x: Tensor, dim: int) -> Tensor:
    """Split a float32 tensor into bfloat16 ones that add up to it, joined along `dim`."""
    terms = []
    for _ in range(_TERMS - 1):
        # A mask, since Inductor would skip the rounding of a cast there and back.
        terms.append((x.view(torch.int32) & -(1 << 16)).view(torch.float32))
        x = x - terms[-1]
    return torch.cat([*terms, x], dim).bfloat16()


def _float32_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply bfloat16 matrices, and return the float32 sums without rounding them."""
    if a.is_meta or (a.is_cuda and torch.cuda.get_device_properties(a.device).major >= 8):
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()  # torch has that kernel for no other device
