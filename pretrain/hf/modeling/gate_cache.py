"""Cache layers that hold the keys' gates and running bounds too. This file is copied into exports.

They take the place of the empty layers in transformers' `DynamicCache` or `StaticCache`, so that
whatever `generate` does to the cache (reorder, crop, repeat) is done to the gates as well.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from decay_attention.decoding import key_bounds

_STOCK = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)
_SPARE_TOKENS = 256


class Entries(NamedTuple):
    """What a layer knows of some tokens. Each tensor is [batch, heads or 1, tokens, ...]."""

    keys: Tensor
    values: Tensor
    exposure: Tensor | None = None
    clock: Tensor | None = None
    unmixed: Tensor | None = None  # for local mixing. Any token's, since `crop` may end anywhere
    columns: Tensor | None = None  # in a window: its column of attention_mask, or −1 for no token

    @property
    def device(self) -> torch.device:
        """The keys' device. Read by transformers' offloading cache."""
        return self.keys.device

    def map(self, change: Callable[..., Tensor], *others: "Entries") -> "Entries":
        fields = zip(self, *others, strict=True)
        return Entries._make(x[0] if x[0] is None else change(*x) for x in fields)


def install_gated_layers(cache: Any, windows: Sequence[int | None]) -> None:
    """Give a cache our layers, unless it has them. `windows` has an entry for each layer."""
    if not hasattr(cache, "layers"):
        raise _unusable(type(cache).__name__)
    for index, window in enumerate(windows):
        if index == len(cache.layers):
            cache.layers.append(DynamicLayer())
        stock = cache.layers[index]
        if hasattr(stock, "entries"):  # perhaps from another export's copy of this file
            continue
        if type(stock) not in _STOCK:
            raise _unusable(f"{type(cache).__name__} of {type(stock).__name__}")
        layer: Any
        if type(stock) is DynamicLayer and stock.get_seq_length():  # as prefix tuning makes
            layer, held = GrowingLayer(), Entries(stock.keys, stock.values)
            layer.extend_bounds(held)
            layer.update(held, None)
        elif not torch.compiler.is_compiling() and stock.get_seq_length():
            raise _foreign()
        elif stock.is_compileable and window:
            layer = StaticWindowLayer(window, stock.max_cache_len)
        elif stock.is_compileable:
            layer = FixedLayer(stock.max_cache_len)
        elif window and stock.is_sliding:
            layer = WindowLayer(window, getattr(stock, "record_past", False))
        else:
            layer = GrowingLayer()
        cache.layers[index] = layer


def check_length(cache: Any, cache_position: Tensor | None) -> None:
    """New tokens always go at the end, which must be the same in every layer."""
    length, *others = (int(layer.get_seq_length()) for layer in cache.layers)
    if set(others) - {length}:
        raise ValueError("a failed call or crop has changed only some layers; use a new cache")
    if cache_position is not None and cache_position[0] != length:
        raise ValueError(
            f"cache_position must go on from the cache's {length} tokens; to overwrite some, "
            "call its reset() or crop() first"
        )


def _foreign() -> ValueError:
    return ValueError(
        "this cache was filled by another model, or rebuilt from keys and values, so it lacks "
        "this model's gates; pass the cache that this model returned, or an empty one"
    )


def _unusable(kind: str) -> ValueError:
    return ValueError(
        f"a {kind} cannot hold this model's decay; use a DynamicCache or a StaticCache"
    )


class _GatedLayer(DynamicLayer):
    """A cache layer with gates. `append` adds tokens, and returns all that their queries see."""

    length: Tensor | None = None  # how many of those are filled, if not all
    bounds: Tensor | None = None  # `key_bounds` of all tokens that it has held, if they decay
    has_gaps = False  # whether any of `columns` may be −1

    def __init__(self) -> None:
        super().__init__()
        self.exposure: Any = None
        self.clock: Any = None
        self.unmixed: Any = None
        self.columns: Any = None
        self.is_empty = True  # known on the host, unlike a static layer's length

    def entries(self) -> Entries:
        return Entries(*(getattr(self, name) for name in Entries._fields))

    def store(self, entries: Entries) -> None:
        self.keys, self.values, self.exposure, self.clock, self.unmixed, self.columns = entries

    def check_holds(self, **new: Tensor | None) -> None:
        """Refuse new tokens that have other fields of `Entries` than those held."""
        if not self.is_empty and any((getattr(self, x) is None) != (new[x] is None) for x in new):
            raise _foreign()

    def now(self) -> Tensor:
        """The last token's clock, which the next ones carry on."""
        return self.clock[:, :, -1:]

    def extend_bounds(self, new: Entries) -> None:
        self.bounds = key_bounds(new.keys, new.exposure, self.bounds)

    def lazy_initialization(self, *_: Any) -> None:
        """Do nothing: only the first tokens tell which gates there are."""

    def append(self, new: Entries, mask: Tensor | None) -> Entries:
        raise NotImplementedError

    def update(self, new: Any, mask: Any, *_: Any, **__: Any) -> Any:
        """Append the `new` entries, and return all that their queries may see, with `length`.

        `Cache.update`, which offloads, passes on two arguments and returns two results.
        """
        if isinstance(new, Tensor):
            raise ValueError("this cache belongs to a model with a decay; use an empty one")
        seen = self.append(new, mask)
        self.device, self.is_initialized, self.is_empty = new.keys.device, True, False
        return seen, self.length

    def change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        self.store(self.entries().map(change))
        self.bounds = None if self.bounds is None else change(self.bounds)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.change_rows(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.change_rows(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.change_rows(lambda x: x[indices])

    def cropped_tokens(self, amount: int) -> int:
        """Count the tokens that `crop` removes, with no read of the length if that is none."""
        if amount == 0 and not _stock_crop(1, 0):  # `generate` calls crop(0) at every step
            return 0
        return _stock_crop(int(self.get_seq_length()), amount)

    def reset(self) -> None:
        self.store(Entries(None, None))  # type: ignore[arg-type]
        self.is_initialized, self.is_empty, self.bounds = False, True, None


class GrowingLayer(_GatedLayer):
    """Its tensors are views of longer ones, so that a new token does not copy the cache."""

    room: Entries | None = None

    def append(self, new: Entries, mask: Tensor | None) -> Entries:
        held = self.entries()
        if self.is_empty:
            entries = new
        elif torch.compiler.is_compiling() or torch.is_grad_enabled():  # autograd may keep them
            entries = held.map(_joined, new)
        else:
            start = held.keys.shape[2]
            end = start + new.keys.shape[2]
            if self.room is None or not all(map(_has_room, held, self.room, repeat(end))):
                self.room = held.map(lambda x: _lengthened(x, end + max(_SPARE_TOKENS, end // 16)))
            self.room.map(lambda room, x: room[:, :, start:end].copy_(x), new)
            entries = self.room.map(lambda x: x[:, :, :end])
        self.store(entries)
        return entries

    def change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        super().change_rows(change)
        self.room = None

    def crop(self, amount: int) -> None:
        end = self.get_seq_length() - self.cropped_tokens(amount)
        self.store(self.entries().map(lambda x: x[:, :, :end]))
        if not end:
            self.reset()

    def offload(self) -> None:
        super().offload()
        self.room = None

    def reset(self) -> None:
        super().reset()
        self.room = None


class WindowLayer(_GatedLayer):
    """Keeps the tokens that the next query's window holds. Padding takes up none of it."""

    is_sliding = True

    def __init__(self, window: int, record_past: bool = False) -> None:
        super().__init__()
        self.sliding_window, self.record_past = window, record_past
        self.cumulative_length: Any = 0
        self.trimmed_at = 0  # the length when tokens were last dropped

    def activate_past_recording(self, **_: Any) -> None:
        """From here on nothing is dropped until `crop`, which undoes a draft's tokens."""
        self.record_past = True

    def append(self, new: Entries, mask: Tensor | None) -> Entries:
        new = _numbered(new, self.cumulative_length, mask)
        self.has_gaps = self.has_gaps or mask is not None
        seen = new if self.is_empty else self.entries().map(_joined, new)
        self.keep(seen, new.keys.shape[2])
        return seen

    def keep(self, entries: Entries, added: int) -> None:
        self.cumulative_length += added
        kept = max(1, self.sliding_window - 1)
        if not (self.record_past and added > 0) and entries.keys.shape[2] > kept:
            self.trimmed_at = self.cumulative_length
            if self.has_gaps:
                entries = _last_tokens(entries, kept)
            else:
                entries = entries.map(lambda x: x[:, :, -kept:])
                if added != 1:  # a view would keep a long prompt's memory
                    entries = entries.map(torch.clone)
        self.store(entries)

    def crop(self, amount: int) -> None:
        removed = self.cropped_tokens(amount)
        if self.cumulative_length - removed < self.trimmed_at:
            raise ValueError(
                f"a layer has dropped the keys outside its window of {self.sliding_window}, so "
                "this cache cannot be cropped; pass DynamicCache(), with no config, to keep all"
            )
        if removed == self.cumulative_length:
            self.reset()
        else:
            end = self.entries().keys.shape[2] - removed
            self.keep(self.entries().map(lambda x: x[:, :, :end]), -removed)

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def reset(self) -> None:
        super().reset()
        self.cumulative_length, self.trimmed_at, self.has_gaps = 0, 0, False


class FixedLayer(_GatedLayer):
    """Its tensors keep their sizes and addresses, as a CUDA graph needs."""

    is_compileable = True

    def __init__(self, max_cache_len: int) -> None:
        super().__init__()
        self.max_cache_len = max_cache_len
        self.cumulative_length: Any = 0  # a tensor once there are tokens

    def allocate(self, model: Entries) -> None:
        """Allocate zeros for `max_cache_len` tokens, otherwise shaped like `model`."""
        tokens = self.max_cache_len
        self.store(
            model.map(lambda x: _fixed_in_place(x.new_zeros(*x.shape[:2], tokens, *x.shape[3:])))
        )
        self.cumulative_length = _fixed_in_place(model.keys.new_zeros((), dtype=torch.long))
        self.batch_size = self.max_batch_size = len(model.keys)  # in transformers 5, and in 4

    def now(self) -> Tensor:
        return self.clock.index_select(2, self.cumulative_length[None] - 1)

    def extend_bounds(self, new: Entries) -> None:
        bounds = key_bounds(new.keys, new.exposure, None if self.is_empty else self.bounds)
        self.bounds = _fixed_in_place(bounds) if self.bounds is None else self.bounds.copy_(bounds)

    def append(self, new: Entries, mask: Tensor | None) -> Entries:
        if not self.is_initialized:
            self.allocate(new)
        tokens = new.keys.shape[2]
        places = torch.arange(tokens, device=new.keys.device) + self.cumulative_length
        self.entries().map(lambda held, x: held.index_copy_(2, places, x.to(held.dtype)), new)
        self.cumulative_length.add_(tokens)
        self.length = None if self.is_empty else self.cumulative_length
        return new if self.is_empty else self.entries()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.change_rows(lambda x: x.copy_(x.index_select(0, beam_idx.to(x.device))))

    def crop(self, amount: int) -> None:
        if removed := self.cropped_tokens(amount):
            self.cumulative_length -= removed
            self.is_empty = not self.cumulative_length

    def get_seq_length(self) -> Any:
        return 0 if self.is_empty else self.cumulative_length

    def get_max_length(self) -> int:
        return self.max_cache_len

    get_max_cache_shape = get_max_length  # its name in transformers 4

    def reset(self) -> None:
        self.entries().map(torch.zero_)
        self.cumulative_length *= 0
        self.is_empty = True


class StaticWindowLayer(FixedLayer):
    """`WindowLayer`, with tensors of one size."""

    is_sliding, is_croppable, has_gaps = True, False, True

    def __init__(self, window: int, max_cache_len: int) -> None:
        super().__init__(min(window, max_cache_len))
        self.holds_window = window <= max_cache_len

    def now(self) -> Tensor:
        return self.clock[:, :, -1:]

    def append(self, new: Entries, mask: Tensor | None) -> Entries:
        may_overflow = not (self.holds_window or torch.compiler.is_compiling())
        if may_overflow and self.cumulative_length + new.keys.shape[2] > self.max_cache_len:
            raise ValueError(f"the cache holds {self.max_cache_len} tokens; raise max_cache_len")
        new = _numbered(new, self.cumulative_length, mask)
        if not self.is_initialized:
            self.allocate(new)
        seen = new if self.is_empty else self.entries().map(_joined, new)
        self.entries().map(Tensor.copy_, _last_tokens(seen, self.max_cache_len))
        self.cumulative_length.add_(new.keys.shape[2])
        return seen

    def crop(self, amount: int) -> None:
        if self.cropped_tokens(amount):
            raise ValueError("a static cache with a window cannot be cropped; use DynamicCache()")


@functools.lru_cache(maxsize=16)
def _stock_crop(held: int, amount: int) -> int:
    """How many of `held` tokens transformers' own `crop` removes. Its versions differ on that."""
    stock = DynamicLayer()
    stock.update(*[torch.empty(1, 1, held, 1, device="meta")] * 2)
    stock.crop(amount)
    return held - stock.get_seq_length()


def _fixed_in_place(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(x)
    return x


def _numbered(new: Entries, start: Any, mask: Tensor | None) -> Entries:
    batch, _, tokens, _ = new.keys.shape
    columns = (torch.arange(tokens, device=new.keys.device) + start).expand(batch, 1, tokens)
    return Entries(*new[:-1], columns if mask is None else columns.where(mask[:, None], -1))


def _last_tokens(entries: Entries, count: int) -> Entries:
    """Each row's last `count` real tokens. A row with fewer has gaps before them."""
    assert entries.columns is not None
    places, exists = last_places(entries.columns[:, 0] >= 0, count)
    kept = taken(entries, places)
    assert kept.columns is not None
    return Entries(*kept[:-1], kept.columns.where(exists[:, None], -1))


def last_places(real: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Where each row's last `count` Trues lie, and whether it has them. Both are [batch, count]."""
    ranks = real.cumsum(-1)
    wanted = ranks[:, -1:] + torch.arange(1 - count, 1, device=ranks.device)
    return torch.searchsorted(ranks, wanted), wanted > 0


def taken(entries: Entries, tokens: Tensor) -> Entries:
    """Gather each row's entries at `tokens`, which is [batch, any]."""

    def take(x: Tensor) -> Tensor:  # not `gather`, which copies a number at a time
        batch, heads, n = x.shape[:3]
        firsts = n * torch.arange(batch * heads, device=x.device).view(batch, heads, 1)
        rows = x.flatten(0, 2).index_select(0, (firsts + tokens[:, None]).flatten())
        return rows.unflatten(0, (batch, heads, -1))

    return entries.map(take)


def _joined(held: Tensor, new: Tensor) -> Tensor:
    return torch.cat([held, new], 2)


def _lengthened(x: Tensor, tokens: int) -> Tensor:
    room = x.new_empty(*x.shape[:2], tokens, *x.shape[3:])
    room[:, :, : x.shape[2]] = x
    return room


def _has_room(x: Tensor | None, room: Tensor | None, end: int) -> bool:
    """Whether `x` is the start of `room`, and can grow to `end` there. Anyone may replace `x`."""
    if x is None or room is None:
        return x is room
    writable = torch.is_inference_mode_enabled() or not room.is_inference()
    same = (x.data_ptr(), x.shape[:2], x.stride()) == (
        room.data_ptr(),
        room.shape[:2],
        room.stride(),
    )
    return writable and same and end <= room.shape[2]
