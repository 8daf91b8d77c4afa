"""Muon for the hidden matrices, however the layout has cut them up, and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.checkpoint.pieces import Piece, join

# The defaults of torch.optim.Muon.
MOMENTUM, _COEFFICIENTS, _ITERATIONS, _EPS = 0.95, (3.4445, -4.7750, 2.0315), 5, 1e-7


class Muon(torch.optim.AdamW):
    """Muon on ZeRO's flat slices. Momentum stays in slices; only the updates are put together."""

    def hold(self, weights: Iterable[tuple[Piece, Tensor]], ranks: Any, dtype: torch.dtype) -> None:
        """Record this rank's pieces of the matrices, and the `ranks` that hold the rest of them."""
        self._weights, self._ranks, self._dtype = list(weights), ranks, dtype
        self._rounds: dict[Tensor, list[_Round]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in filter(lambda group: group["hidden"], self.param_groups):
            for flat in group["params"]:
                self._step_matrices(flat, group["lr"], group["weight_decay"])
                flat.grad = None  # so that AdamW passes over it
        super().step()

    def _step_matrices(self, flat: Tensor, lr: float, weight_decay: float) -> None:
        assert flat.grad is not None
        momentum = self.state[flat]["momentum"].lerp_(flat.grad, 1 - MOMENTUM)
        flat.mul_(1 - lr * weight_decay)
        if flat not in self._rounds:
            self._rounds[flat] = _rounds(flat, self._weights, self._ranks)
        for own, sizes, arriving, arriving_sizes in self._rounds[flat]:
            nesterov = [flat.grad[x].lerp(momentum[x], MOMENTUM) for x in own]
            sent = torch.cat([flat[:0], *nesterov]).to(self._dtype)
            parts = self._exchange(sent, sizes, arriving_sizes)
            if arriving:
                values = parts.split([piece.length for piece in arriving])
                whole = parts.new_empty(arriving[0].shard.shape)
                whole = orthogonalised(join(arriving, values.__getitem__, whole))
                parts = torch.cat([piece.of(whole) for piece in arriving])
            updates = self._exchange(parts, arriving_sizes, sizes).split(list(map(len, nesterov)))
            for place, update in zip(own, updates, strict=False):
                flat[place].sub_(update, alpha=lr)

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values, received, sent, self._ranks)
        return result


def orthogonalised(matrix: Tensor) -> Tensor:
    """Orthogonalise by Newton-Schulz, and scale to an AdamW update's size to share its rate.

    torch's Muon always rounds to bfloat16 here, which would make float32 layouts drift apart.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x, (a, b, c) = x / x.norm().clamp(min=_EPS), _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (0.2 * max(matrix.shape) ** 0.5 * (x.T if is_tall else x)).contiguous()


class _Round(NamedTuple):
    """One exchange, in which each rank gets a whole matrix, or in the last perhaps none."""

    own: list[slice]  # of the flat slice, in the order of the ranks that they go to
    sizes: list[int]  # how many values go to each rank
    arriving: list[Piece]
    arriving_sizes: list[int]


def _rounds(flat: Tensor, weights: list[tuple[Piece, Tensor]], ranks: Any) -> list[_Round]:
    """Plan the exchanges that put each matrix together on one rank. All of `ranks` call this."""
    places = {}
    for piece, view in weights:
        start = (view.data_ptr() - flat.data_ptr()) // flat.itemsize
        if 0 <= start < len(flat):
            places[piece] = slice(start, start + piece.length)
    held: list[Any] = [None] * ranks.size()
    dist.all_gather_object(held, list(places), ranks)
    by_name = [{piece.shard.name: piece for piece in pieces} for pieces in held]
    shapes = {piece.shard.name: piece.shard.shape for pieces in held for piece in pieces}
    names = sorted(shapes, key=lambda name: (sorted(shapes[name]), name))  # like work in a round
    names += [""] * (-len(names) % ranks.size())

    rounds = []
    for first in range(0, len(names), ranks.size()):
        leaving = [by_name[ranks.rank()].get(x) for x in names[first : first + ranks.size()]]
        arriving = [pieces.get(names[first + ranks.rank()]) for pieces in by_name]
        own = [places[piece] for piece in leaving if piece]
        rounds.append(_Round(own, _sizes(leaving), list(filter(None, arriving)), _sizes(arriving)))
    return rounds


def _sizes(pieces: list[Piece | None]) -> list[int]:
    return [piece.length if piece else 0 for piece in pieces]
