"""The ring: queries stay, and each hop brings them another rank's keys."""

from torch import Tensor

from ..block import Block, Chunks, Gradients, Keys, Partial, Segments, Upstream, cut, working_dtype
from .method import Method
from .routes import Direct, KeyGradients, Relay
from .zigzag import hop_chunks, hop_tokens


class Ring(Method):
    @staticmethod
    def blocks(length: int, rank: int, size: int) -> list[Chunks]:
        return [hop_chunks(length, rank, size, hop) for hop in range(size)]

    def forward(self, own: Block, *_: object) -> tuple[Partial, Tensor]:
        dtype, route = working_dtype(own.queries.q), self._route(own)  # sums are not rounded
        total, pairs = self.backend.forward(self._own_block(own), None, dtype)
        for hop, keys in route.visitors():
            block, rows = self._hop_block(own, hop, keys)
            pairs = pairs + self.backend.forward(block, cut(total, rows), dtype)[1]
        return total, pairs

    def backward(self, own: Block, upstream: Upstream, *_: object) -> Gradients:
        dtype, route = working_dtype(own.queries.q), self._route(own)
        total = self.backend.backward(self._own_block(own), upstream, None, dtype)
        for hop, keys, of_keys in route.gradients(KeyGradients(*total[3:])):
            block, rows = self._hop_block(own, hop, keys)
            sums = Gradients._make([*cut(total, rows)[:3], *of_keys])
            self.backend.backward(block, cut(upstream, rows), sums, dtype)
        return total

    def _route(self, own: Block) -> Relay | Direct:
        keys, window = own.keys, _fixed_window(own)
        return Relay(keys, self.group) if window is None else Direct(keys, self.group, window)

    def _own_block(self, own: Block) -> Block:
        chunks = hop_chunks(own.keys.k.shape[2], self.group.rank(), self.group.size(), 0)
        return own._replace(segments=self.segments(0), chunks=chunks)

    def _hop_block(self, own: Block, hop: int, keys: Keys) -> tuple[Block, slice]:
        """A hop's block, and which of the rank's queries it has."""
        length, rank = own.keys.k.shape[2], self.group.rank()
        rows, columns = hop_tokens(length, rank, hop)
        if segments := self.segments(hop):
            segments = _with_last_keys(segments, len(range(length)[columns]), keys.k.shape[2])
        chunks = hop_chunks(length, rank, self.group.size(), hop, _fixed_window(own))
        block = own._replace(queries=cut(own.queries, rows), keys=keys, causal=False)
        return block._replace(segments=segments, chunks=chunks), rows


def _fixed_window(own: Block) -> int | None:
    """The window, if it tells which keys to send. Padding brings in others, unknown to the host."""
    return own.window if own.keys.mask is None else None


def _with_last_keys(segments: Segments, length: int, kept: int) -> Segments:
    """Cut segments of `length` keys a row down to the last `kept`, which a window reaches."""
    if kept == length or not segments.longest_query:
        return segments
    offsets = segments.key_offsets
    offsets = (offsets % length - (length - kept)).clamp_(min=0).add_(offsets // length, alpha=kept)
    return segments._replace(key_offsets=offsets, longest_key=min(segments.longest_key, kept))
