"""Local mixing: a layer's q, k and v see those of the tokens just before.

docs/encodings.md has the maths. This file is copied into exports.
"""

import torch
from torch import Tensor, nn

from .builtin_encodings import Gate
from .encoding import Site


class Recent:
    """A layer's q, k or v, at each token and at the few before it."""

    def __init__(
        self,
        now: Tensor,
        before: Tensor | None = None,
        positions: Tensor | None = None,
        real: Tensor | None = None,
    ) -> None:
        """Hold tokens that lie in equal runs, such as the two chunks of a zigzag shard.

        now: [batch, heads, tokens, head_size]
        before: [batch, heads, runs, lookback, head_size], the tokens before each run
        positions: [batch, tokens]; nothing is seen from before a position of 0
        real: [batch, tokens] of a single run, False on the padding to look past
        """
        self.now, self._positions, self._real = now, positions, real
        self._lookback, self._runs = 0, now
        if before is not None:
            self._lookback = before.shape[3]
            self._runs = torch.cat([before, now.unflatten(2, (before.shape[2], -1))], 3)

    def to(self, dtype: torch.dtype) -> "Recent":
        cast = Recent(self.now.to(dtype), None, self._positions, self._real)
        if self._lookback:
            cast._lookback, cast._runs = self._lookback, self._runs.to(dtype)
        return cast

    def back(self, n: int) -> Tensor:
        """Return the vector `n` tokens before each token; zeros before its document."""
        if n == 0:
            return self.now
        if not 0 < n <= self._lookback:
            raise ValueError(
                f"back({n}) is outside the {self._lookback} tokens that are kept; set `lookback` "
                "to the most that you need, and for q, `mixes_queries`"
            )
        if self._real is None:
            earlier = self._runs[:, :, :, self._lookback - n : -n].flatten(2, 3)
        else:
            counts = nn.functional.pad(self._real, (self._lookback, 0), value=True).cumsum(-1)
            places = torch.searchsorted(counts, counts[:, self._lookback :] - n)
            earlier = at_places(self._runs[:, :, 0], places)
        if self._positions is None:
            return earlier
        return earlier.where((self._positions >= n)[:, None, :, None], 0)


def at_places(vectors: Tensor, places: Tensor) -> Tensor:
    """Pick [batch, any] tokens out of [batch, heads, tokens, size]."""
    # Not take_along_dim, which torch.compile would compile anew for each length.
    _, heads, _, size = vectors.shape
    return vectors.gather(2, places[:, None, :, None].expand(-1, heads, -1, size))


class LocalMixing(nn.Module):
    """The base of local mixings. A subclass takes its options as keywords after `site`."""

    lookback = 1  # the most tokens that `back` goes back
    mixes_queries = True  # if `q.back` is never called, False saves its messages and its cache

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, x: Tensor, q: Recent, k: Recent, v: Recent) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new q, k and v. Work token by token, and reach earlier ones only by `back`.

        x: [batch, tokens, width], the layer's normed input
        q.now, q.back(n): [batch, own heads, tokens, head_size]
        k and v likewise, with own kv heads
        """
        return q.now, k.now, v.now


def remembered(mixing: LocalMixing, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """The projections that later tokens look back at."""
    return [q, k, v] if mixing.mixes_queries else [k, v]


def mixed(
    mixing: LocalMixing,
    x: Tensor,
    projections: tuple[Tensor, Tensor, Tensor],
    before: Tensor,
    positions: Tensor | None,
    real: Tensor | None = None,
) -> list[Tensor]:
    """Return the mixed q, k and v. `before` is as for `Recent`, with all `remembered` heads."""
    q, k, v = projections
    looked_at = remembered(mixing, q, k, v)
    parts = zip(looked_at, before.split([y.shape[1] for y in looked_at], 1), strict=True)
    recent = [Recent(now, earlier, positions, real) for now, earlier in parts]
    return [
        y.to(v.dtype) for y in mixing(x, *([] if mixing.mixes_queries else [Recent(q)]), *recent)
    ]


class KvShift(LocalMixing):
    """Each key and value moves towards the previous token's, by a share that a gate sets.

    The share is a sigmoid, which starts at a half. With `identity` it is a tanh, which starts at 0.
    """

    mixes_queries = False

    def __init__(self, site: Site, identity: bool = False) -> None:
        super().__init__(site)
        self.share = torch.tanh if _is_on(identity) else torch.sigmoid
        self.key_gate = Gate(site.width, bias=torch.zeros(site.kv_heads))
        self.value_gate = Gate(site.width, bias=torch.zeros(site.kv_heads))

    def forward(self, x: Tensor, q: Recent, k: Recent, v: Recent) -> tuple[Tensor, Tensor, Tensor]:
        def shifted(vectors: Recent, gate: Gate) -> Tensor:
            share = self.share(gate(x, self.site.own_kv_heads))[..., None]
            return vectors.now + share * (vectors.back(1) - vectors.now)

        return q.now, shifted(k, self.key_gate), shifted(v, self.value_gate)


class Conv(LocalMixing):
    """q, k and v each gain a depthwise causal convolution of themselves.

    Its weights start as those of `nn.Conv1d` do, or with `identity` at 0.
    """

    lookback = 3

    def __init__(self, site: Site, identity: bool = False) -> None:
        super().__init__(site)
        taps = self.lookback + 1
        bound = 0.0 if _is_on(identity) else taps**-0.5
        self.q_taps, self.k_taps, self.v_taps = (
            nn.Parameter(torch.empty(taps, heads, site.head_size).uniform_(-bound, bound))
            for heads in (site.heads, site.kv_heads, site.kv_heads)
        )

    def forward(self, x: Tensor, q: Recent, k: Recent, v: Recent) -> tuple[Tensor, Tensor, Tensor]:
        def convolved(vectors: Recent, taps: Tensor, heads: slice) -> Tensor:
            total = vectors.now.float()
            for n, tap in enumerate(taps[:, heads, None].float().unbind()):
                total = total.addcmul(tap, vectors.back(n))
            return total

        heads, kv_heads = self.site.own_heads, self.site.own_kv_heads
        return (
            convolved(q, self.q_taps, heads),
            convolved(k, self.k_taps, kv_heads),
            convolved(v, self.v_taps, kv_heads),
        )


def _is_on(identity: object) -> bool:
    if not isinstance(identity, bool):  # options have no declared type, so `no` is a string
        raise ValueError(f"its option identity is {identity!r}; write true or false")
    return identity
