"""Test the rules that an encoding or a local mixing must keep, in float32 and on random inputs."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decay_attention import zigzag_split

from .architecture import Architecture, UserClasses
from .encoding import Encoded
from .local_mixing import mixed, remembered

BY_TOKEN = {
    "encoding": "use only a token's own x, q, k and position; for a running sum, return `tick`",
    "local_mixing": "use only a token's own x, and `now` and `back` of its q, k and v",
}
BY_HEAD = "make parameters for all heads, and index them with site.own_heads or own_kv_heads"
_BATCH, _TOKENS = 2, 24
_TOLERANCE = 1e-4

Results = dict[str, Tensor | None]  # each [batch, heads, tokens, ...]


class DiffersError(Exception):
    """A part broke a rule. The message says which result of which layer changed, and when."""


class TokenInputs(NamedTuple):
    """All that a part may know of each token, as [batch, heads or 1, tokens, ...]."""

    x: Tensor
    positions: Tensor
    # [batch, heads, tokens, lookback + 1, head_size]: the vectors before a token, and then its own.
    q: Tensor
    k: Tensor
    v: Tensor

    @classmethod
    def random(cls, sizes: Architecture, lookback: int, seed: int = 0) -> "TokenInputs":
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        x = draw(_BATCH, 1, _TOKENS, sizes.width)
        q, k, v = (
            draw(_BATCH, heads, _TOKENS, lookback + 1, sizes.head_size)
            for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        )
        # The second row goes on in a new document.
        positions = torch.stack([torch.arange(_TOKENS), (torch.arange(_TOKENS) + 9) % 20])
        return cls(x, positions[:, None], q, k, v)

    def of_rank(self, rank: int, ranks: int) -> "TokenInputs":
        return TokenInputs(self.x, self.positions, *(y.chunk(ranks, 1)[rank] for y in self[2:]))


def results_of(key: str, part: Any, inputs: TokenInputs) -> Results:
    """Run the encoding or the local mixing, as `key` says, on copies of the inputs."""
    x, positions = inputs.x[:, 0].clone(), inputs.positions[:, 0]
    q, k, v = (y[:, :, :, -1].clone() for y in inputs[2:])
    if key == "encoding":
        encoded = Encoded(*part(x, q, k, positions))
        return encoded._asdict() | {"auxiliary_loss": part.auxiliary_loss(x.float(), encoded)}
    before = torch.cat(remembered(part, *inputs[2:]), 1)[:, :, :, :-1]  # a run for each token
    return dict(zip("qkv", mixed(part, x, (q, k, v), before, positions), strict=True))


class Rules:
    """Tests of a part, to run under no_grad. Each says what it showed, or raises `DiffersError`."""

    def __init__(self, sizes: Architecture, key: str, custom: UserClasses) -> None:
        """Prepare to test the part that `key` names: `encoding` or `local_mixing`."""
        self.sizes, self._key, self._custom = sizes, key, custom.get(key)
        self._lookback = max(getattr(part, "lookback", 0) for _, part in self.parts())
        self._inputs = TokenInputs.random(sizes, self._lookback)

    def causality(self) -> str:
        earlier = slice(_TOKENS // 2)
        others = TokenInputs.random(self.sizes, self._lookback, seed=1)
        changed = TokenInputs._make(2 * y for y in others)._replace(
            positions=others.positions + 100
        )
        for new, kept in zip(changed, self._inputs, strict=True):
            new[0, :, earlier] = kept[0, :, earlier]
        for layer, part in self.parts():
            both = (results_of(self._key, part, changed), self.whole_sequence(part))
            found, expected = (_indexed(y, (slice(1), slice(None), earlier)) for y in both)
            compare(found, expected, layer, "when later tokens and other sequences change")
        return "no token's output depends on a later one"

    def ring(self) -> str:
        for rank in range(2):
            self._on_tokens(zigzag_split(torch.arange(_TOKENS), rank, 2, 0), "on a zigzag shard")
        return "zigzag shards give what the whole sequence does"

    def cache(self) -> str:
        for tokens in torch.arange(_TOKENS).tensor_split([_TOKENS - 2, _TOKENS - 1]):
            self._on_tokens(tokens, "when tokens come a few at a time")
        return "a prompt and then single tokens give what the whole sequence does"

    def heads(self) -> str:
        count = self.sizes.kv_heads
        ranks = next((n for n in range(2, count + 1) if count % n == 0), 1)
        for layer, whole in self.parts():
            expected = self.whole_sequence(whole)
            for rank in range(ranks):
                own, inputs = self._part(layer, rank, ranks), self._inputs.of_rank(rank, ranks)
                shares = {
                    name: y if y is None else y.chunk(ranks, 1)[rank]
                    for name, y in expected.items()
                }
                found = results_of(self._key, own, inputs)
                compare(found, shares, layer, f"on rank {rank} of {ranks}")
        if ranks == 1:
            return "a model with one key/value head is never split"
        return f"{ranks} ranks give what one does"

    def _on_tokens(self, tokens: Tensor, when: str) -> None:
        index = (slice(None), slice(None), tokens)
        for layer, part in self.parts():
            found = results_of(self._key, part, TokenInputs._make(y[index] for y in self._inputs))
            compare(found, _indexed(self.whole_sequence(part), index), layer, when)

    def whole_sequence(self, part: Any) -> Results:
        return results_of(self._key, part, self._inputs)

    def parts(self) -> Iterator[tuple[int, Any]]:
        return ((layer, self._part(layer)) for layer in range(self.sizes.layers))

    def _part(self, layer: int, rank: int = 0, ranks: int = 1) -> Any:
        """Build a layer's part with noisy parameters, since a gate at zero would hide faults."""
        build = getattr(self.sizes, f"build_{self._key}")
        part = build(layer, self._custom, rank, ranks)
        generator = torch.Generator().manual_seed(layer)
        for parameter in part.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            inputs = parameter.shape[-1] if parameter.ndim > 1 else 1
            parameter.data.add_(0.3 * noise / inputs**0.5)
        return part.eval()


def _indexed(results: Results, index: tuple[slice | Tensor, ...]) -> Results:
    return {name: x if x is None else x[index] for name, x in results.items()}


def compare(found: Results, expected: Results, layer: int, when: str) -> None:
    for name, theirs in expected.items():
        if not _agree(found[name], theirs):
            raise DiffersError(f"`{name}` of layer {layer} changes {when}")


def _agree(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    # Moving a parameter may take it out of its domain, and then both are NaN.
    limit = _TOLERANCE * theirs.nan_to_num(0, 0, 0).abs().max().item()
    close = functools.partial(torch.allclose, rtol=0, atol=limit, equal_nan=True)
    return ours.shape == theirs.shape and close(ours.double(), theirs.double())
