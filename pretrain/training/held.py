"""The pieces of the whole model's weights and optimizer state that one rank holds."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from pretrain.checkpoint.pieces import Piece
from pretrain.model.weights import Shard, is_hidden_matrix
from pretrain.parallel import patches

from .optimizer import OptimizerSpec


def held_pieces(
    engine: Any, shards: list[tuple[nn.Parameter, list[Shard]]], optimizer: OptimizerSpec
) -> Iterator[tuple[Piece, Tensor]]:
    """Yield each piece of weight or optimizer state that this rank holds, with a view of it."""
    for parameter, parts in shards:
        names = optimizer.states_of(is_hidden_matrix(parts[0]))
        if fragment := patches.own_fragment(engine, parameter, names):
            start, states = fragment  # from here on, `start` counts from the part at hand
            for part in parts:
                first, stop = max(start, 0), min(start + len(states["weight"]), part.numel())
                for state, values in states.items() if first < stop else ():
                    view = values.detach()[first - start : stop - start]
                    yield Piece(state, part, first, stop - first), view
                start -= part.numel()
