"""Where a call's tokens lie, and which keys they see. This file is copied into exports."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from decay_attention.block import needs_gradient
from pretrain.model.encoding import Encoded
from pretrain.model.local_mixing import at_places

from .gate_cache import Entries, last_places, taken


class TokenInfo(NamedTuple):
    positions: Tensor  # [batch, new tokens]
    mask: Tensor | None  # [batch, cached and new tokens], False on padding
    new_mask: Tensor | None  # its columns for the new tokens
    doc_ids: Tensor | None = None  # [batch, new tokens], if documents are packed
    starts: Tensor | None = None  # with those: the column where each token's document begins
    in_document: Tensor | None = None  # and how many real tokens of its document lie before it

    def since_document_start(self, clock: Tensor) -> Tensor:
        """The new tokens' clock, from 0 where each document begins."""
        if self.starts is None:
            return clock
        return clock - pad(clock, (1, 0)).gather(2, self.starts[:, None].expand_as(clock))


def token_info(x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any) -> TokenInfo:
    """Work out the new tokens' positions, padding and documents.

    Values only choose between a quick way and a general one, so torch.compile needs none.
    """
    batch, tokens = x.shape[:2]
    cached = 0 if cache is None else cache.get_seq_length()  # a tensor, in a static cache
    columns = torch.arange(tokens, device=x.device) + cached
    on_host = not torch.compiler.is_compiling()
    if mask is not None:
        if on_host or cache is None or not cache.is_compileable:
            _check_mask(mask, batch, cached + tokens, cache is not None and cache.is_compileable)
        mask = None if on_host and mask.all() else mask.bool()
    new_mask = None if mask is None else mask[:, columns]
    may_be_packed = positions is not None and tokens > 1
    if positions is None:
        positions = columns if mask is None else (mask.cumsum(-1)[:, columns] - 1).clamp(min=0)
    info = TokenInfo(positions.expand(batch, tokens), mask, new_mask)
    is_first = cache is None or cache.layers[0].is_empty
    if may_be_packed and (on_host or is_first):
        packed = _with_documents(info)
        if not on_host or packed.doc_ids.any():  # type: ignore[union-attr]
            if not is_first:
                raise ValueError(
                    "position_ids that start again mark packed documents, which cannot follow a "
                    "cache or a prefix; give each document a row of its own"
                )
            return packed
    return info


def _with_documents(info: TokenInfo) -> TokenInfo:
    """Add document ids and starts to `info`.

    A document begins at each real token whose position is not past the last real token's.
    """
    positions = info.positions
    real = torch.ones_like(positions).bool() if info.new_mask is None else info.new_mask
    columns = torch.arange(positions.shape[1], device=positions.device)
    previous = pad(columns.where(real, -1).cummax(-1).values[:, :-1], (1, 0), value=-1)
    restarts = real & (previous >= 0) & (positions <= positions.gather(1, previous.clamp(min=0)))
    starts, before = (columns * restarts).cummax(-1).values, real.cumsum(-1) - real.long()
    return TokenInfo(*info[:3], restarts.cumsum(-1), starts, before - before.gather(1, starts))


def _check_mask(mask: Any, batch: int, tokens: Any, static: bool) -> None:
    shape = list(getattr(mask, "shape", ()))
    fits = len(shape) == 2 and (shape[1] >= tokens if static else shape[1] == tokens)
    if not fits or shape[0] != batch:
        raise ValueError(
            f"attention_mask must be [batch, cached + new tokens] = {[batch, int(tokens)]}; "
            f"got {shape}"
        )


def steady_mask(mask: Tensor, cache: Any) -> Tensor:
    """Widen a static cache's mask, so that a compiled step does not meet a new size each time."""
    width, room = mask.shape[1], max(layer.max_cache_len for layer in cache.layers)
    return pad(mask, (0, (room if width <= room else 1 << width.bit_length()) - width), value=1)


def unmixed_before(unmixed: Tensor, count: int, info: TokenInfo, layer: Any) -> Tensor:
    """`before` for local mixing: a cache layer's last `count` real tokens, or else zeros."""
    if layer is None or layer.is_empty:
        return unmixed.new_zeros(*unmixed.shape[:2], 1, count, unmixed.shape[3])
    layer.check_holds(unmixed=unmixed)
    batch, _, room, _ = layer.unmixed.shape
    if info.mask is None and not (layer.has_gaps or layer.is_compileable):
        return pad(layer.unmixed[:, :, -count:], (0, 0, max(0, count - room), 0))[:, :, None]
    columns = torch.arange(room, device=unmixed.device).expand(batch, 1, room)
    if layer.columns is not None:
        columns = layer.columns
    held = layer.entries()._replace(columns=columns.where(columns < layer.get_seq_length(), -1))
    real = _key_mask(held, info.mask, has_gaps=True)
    assert real is not None
    places, exists = last_places(real, count)
    return at_places(layer.unmixed, places).where(exists[:, None, :, None], 0)[:, :, None]


def new_entries(
    encoded: Encoded, v: Tensor, unmixed: Tensor | None, info: TokenInfo, layer: Any
) -> Entries:
    """What there is to know of the new tokens. Their clock goes on from that of a cache's layer."""
    _, k, rate, exposure, tick = encoded
    if rate is None:
        exposure = tick = None
    if layer is not None:
        layer.check_holds(exposure=exposure, clock=tick, unmixed=unmixed)
    clock = None
    if tick is not None:
        tick = tick if info.new_mask is None else tick * info.new_mask[:, None]
        clock = tick.double().cumsum(-1) + (0 if layer is None or layer.is_empty else layer.now())
    return Entries(k, v, exposure, clock, unmixed)


def seen_keys(
    encoded: Encoded, new: Entries, info: TokenInfo, cache: Any, index: int, may_step: bool
) -> tuple[Entries, dict[str, Any]]:
    """Add the new tokens to a layer's cache, and return all the keys that their queries may see.

    With them come the gates and masks. Those are for `decoding_step` if "bounds" is among them,
    which takes `may_step`, and otherwise for `attention`.
    """
    q, rate, seen, length = encoded.q, encoded.rate, new, None
    layer = None if cache is None else cache.layers[index]
    is_first = layer is None or layer.is_empty
    if layer is not None:
        if rate is not None:
            layer.extend_bounds(new)
        seen, length = cache.update(new, info.new_mask, index)
    seen = seen._replace(unmixed=None)

    others: dict[str, Any] = {"doc_ids": info.doc_ids}
    if layer is None or is_first:
        mask = info.new_mask
    else:
        is_step = may_step and q.shape[2] == 1 and not needs_gradient(q, rate, *seen)
        if is_step:
            others = {"bounds": layer.bounds, "length": length}
        elif length is not None:
            seen = _at_the_end(seen, length)
        mask = _key_mask(seen, info.mask, layer.has_gaps or length is not None)
    gates = {"rate": rate, "exposure": seen.exposure, "clock": seen.clock}
    return seen, gates | {"key_mask": mask} | others


def _at_the_end(held: Entries, length: Tensor) -> Entries:
    """Move a static cache's tokens to its end, where `attention` takes the queries to be."""
    batch, _, room, _ = held.keys.shape
    columns = (torch.arange(room, device=length.device) + length - room).expand(batch, room)
    return Entries(*taken(held, columns.clamp(min=0))[:-1], columns[:, None].clamp(min=-1))


def _key_mask(seen: Entries, mask: Tensor | None, has_gaps: bool) -> Tensor | None:
    if mask is None and (seen.columns is None or not has_gaps):
        return None
    if mask is not None and seen.columns is None:  # a static cache has places beyond the mask
        return pad(mask, (0, seen.keys.shape[2] - mask.shape[1]), value=True)
    assert seen.columns is not None
    columns = seen.columns[:, 0]
    return columns >= 0 if mask is None else (columns >= 0) & mask.gather(1, columns.clamp(min=0))
