"""Which tiles the CPU backend computes.

The causal triangle is halved, again and again, into diagonal tiles and rectangles in which
every key precedes every query. In a rectangle, keys are sorted by how far they have faded, so each
query needs only the first so many. Queries that need about as many share a tile. A window lowers
the need, and the tiles mask what they still hold beyond it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..block import Block, reach
from .tiles import STRIP, Decay, Tables, Tiles, lead_and_lag, take

_DIAGONAL = 128  # the size of the tiles on it
_SHORT = 1024  # up to so many keys, rectangles cost more than they prune, so there is one such tile
_UNPRUNED = 512  # in a tile no larger, finding the keys to skip costs more than it saves
_VECTOR = 16  # a strip skips keys this many at a time, so that its rows fill whole registers
# Queries share a tile if they have the same grade, √(need / _GRAIN) rounded up. A finer grain
# computes fewer pairs that no query needs, but gathers each key more often.
_GRAIN = 32
_EXPOSURE_EDGES = (1 / 512, 1 / 64, 1 / 8)
_FEW_KEYS = 256  # too few to repay visiting the queries once for each class of exposure
_TALLEST, _WIDEST = 2048, 4096  # larger tiles are cut, so that threads can share them
# What a batch of several tiles may hold: numbers in its q and k, and pairs.
_BATCH_NUMBERS, _BATCH_PAIRS = 1 << 19, 1 << 21
_BATCH_TOKENS = 8192  # on the diagonal; half that if pruned, since its tiles share their starts


def diagonal_tiles(block: Block, tables: Tables, floor: Tensor | None = None) -> Iterator[Tiles]:
    """Yield the batches of tiles on a causal block's diagonal. `floor` is as for `other_tiles`."""
    m, n = tables.m, tables.n
    if not block.causal:
        return
    tokens, width = torch.arange(m, device=tables.q.device), _diagonal(tables)
    whole = m - m % width
    for tiles in (tokens[:whole].view(-1, width), tokens[None, whole:]):
        if not tiles.numel():
            continue
        # A head's rates are alike in every sequence, so its tiles go together.
        rows, columns = (
            x.unflatten(0, (*block.queries.q.shape[:2], -1)).transpose(0, 1).flatten(0, 2)
            for x in _in_every_head(tables, tiles, tiles + (n - m))
        )
        starts = _strip_starts(block, tables, floor, Tiles(rows, columns))
        size = _BATCH_TOKENS * (1 if tables.q.is_cpu else 8) // tiles.shape[1]
        size = max(1, size // 2) if tiles.shape[1] > _UNPRUNED else size
        for *batch, own in zip(*(x.split(size) for x in (rows, columns, starts)), strict=True):
            yield Tiles(batch[0], batch[1], starts=own.amin(0).tolist())


def _strip_starts(block: Block, tables: Tables, floor: Tensor | None, tiles: Tiles) -> Tensor:
    """[tiles, strips]: the first column that any query of a strip needs."""
    rows, columns = tiles[:2]
    tops = torch.arange(0, rows.shape[1], STRIP, device=rows.device)
    if rows.shape[1] <= _UNPRUNED:
        return torch.zeros_like(tops).expand(len(rows), -1)
    # A row needs no column where one of these is below its limit.
    limits = [(tables.key_doc, take(tables.query_doc, rows))]
    if (window := tables.window) is not None:
        limits.append((window.position, take(window.earliest, rows)))
    if (decay := tables.decay) is not None and block.cutoff < math.inf:
        rate = take(decay.rate, rows)
        if decay.exposure is not None:
            rate = rate * take(decay.exposure, columns).amin(1, keepdim=True)
        ceiling = take(decay.query_norm, rows) * _longest_key(tables, decay, columns[:, :1])
        floor = _own_logits(tables, tiles) if floor is None else take(floor, rows)
        horizon = take(decay.query_clock, rows).double() - reach(block, ceiling, floor, rate)
        limits.append((decay.key_clock.double(), horizon))
    first = torch.zeros_like(rows)
    for table, limit in limits:
        if table is not None:
            first = first.maximum(torch.searchsorted(take(table, columns), limit))
    first = pad(first, (0, -rows.shape[1] % STRIP), value=rows.shape[1]).unflatten(1, (-1, STRIP))
    return (first.amin(2) // _VECTOR * _VECTOR).minimum(tops)


def _own_logits(tables: Tables, tiles: Tiles) -> Tensor:
    """Each query's logit for its own key, which bounds its log-sum-exp from below."""
    q, k = take(tables.q, tiles.rows), take(tables.k, tables.shared(tiles.columns))
    logits = q.to(tables.dtype).mul_(k).sum(-1).mul_(tables.scale)
    shown = take(tables.key_mask, tiles.columns)
    return logits if shown is None else logits.masked_fill_(~shown, -math.inf)


def _longest_key(tables: Tables, decay: Decay, columns: Tensor) -> Tensor:
    """The greatest norm in each column's whole head."""
    return decay.key_norm.view(-1, tables.n).amax(1)[columns // tables.n]


def other_tiles(block: Block, tables: Tables, floor: Tensor) -> Iterator[Tiles]:
    """Yield the batches of tiles below the diagonal. No two tiles of a batch share a row.

    `floor` bounds each row's log-sum-exp from below.
    """
    for rectangles in _rectangles(block, tables):
        for columns, need in _needs(block, tables, floor, rectangles):
            need = _within_window(tables, rectangles, columns, need)
            yield from _batches(tables, rectangles, columns, need)


def is_short(tables: Tables) -> bool:
    return tables.n <= _SHORT


def _diagonal(tables: Tables) -> int:
    return _SHORT if is_short(tables) else _DIAGONAL


def _rectangles(block: Block, tables: Tables) -> Iterator[Tiles]:
    """Yield the rectangles of each size, largest first. Their keys run from the nearest back."""
    m, device = tables.m, tables.q.device
    earlier = tables.n - m if block.causal else tables.n
    if earlier:
        columns = torch.arange(earlier - 1, -1, -1, device=device)
        rows, columns = _in_every_head(tables, torch.arange(m, device=device)[None], columns[None])
        yield Tiles(rows, columns, columns[:, :1])
    size = 1 << (m - 1).bit_length() >> 1
    while block.causal and size >= _diagonal(tables):
        corners = torch.arange(size, m, 2 * size, device=device)[:, None]
        steps = torch.arange(size, device=device)
        later = corners + steps[: m - size]
        rows, columns = _in_every_head(
            tables, later.clamp(max=m - 1), corners + earlier - 1 - steps
        )
        yield Tiles(rows, columns, columns[:, :1], (later >= m).repeat(tables.heads, 1))
        size //= 2


def _in_every_head(tables: Tables, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    head = torch.arange(tables.heads, device=rows.device)[:, None, None]
    return (rows + head * tables.m).flatten(0, 1), (columns + head * tables.n).flatten(0, 1)


def _needs(
    block: Block, tables: Tables, floor: Tensor, rectangles: Tiles
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each class of keys, least faded first and filled with −1, and each row's need of it."""
    rows, columns, pivot, idle, *_ = rectangles
    assert pivot is not None
    idle = torch.zeros_like(rows, dtype=torch.bool) if idle is None else idle
    live = torch.ones_like(columns, dtype=torch.bool)
    if tables.key_mask is not None:
        live &= take(tables.key_mask, columns)
    if tables.key_doc is not None:
        # Only the document that spans the corner has tokens on both sides of it.
        doc = tables.key_doc[pivot]
        idle = idle | (take(tables.query_doc, rows) != doc)
        live &= take(tables.key_doc, columns) == doc
    if (window := tables.window) is not None:
        live &= take(window.position, columns) >= window.earliest[rows[:, :1]]

    if (decay := tables.decay) is None or block.cutoff == math.inf:
        _, ordered = _ranked(floor.new_zeros(columns.shape), columns, live)
        yield ordered, live.sum(1, keepdim=True) * ~idle
        return

    lead, lag = lead_and_lag(decay, rectangles)
    if block.tail < math.inf:  # each ceiling would bring a geometric tail of its own
        longest_key = _longest_key(tables, decay, pivot)
    else:
        longest_key = take(decay.key_norm, columns).masked_fill_(~live, 0).amax(1, keepdim=True)
    ceiling = take(decay.query_norm, rows) * longest_key
    row_reach = reach(block, ceiling, take(floor, rows), take(decay.rate, rows))
    exposure = take(decay.exposure, columns)
    # Finite, so that it sorts before the keys that are left out.
    faded = (lag if exposure is None else exposure * lag).nan_to_num_(0)
    for members, least in _exposure_classes(exposure, live):
        # exposure · (lead + lag) ≥ least · lead + faded, so this keeps every key within reach.
        slack = (row_reach - least * lead).nan_to_num_(math.inf, math.inf)
        ranked, ordered = _ranked(faded, columns, members)
        need = torch.searchsorted(ranked, slack, right=True)
        yield ordered, need.clamp_(max=members.sum(1, keepdim=True)).masked_fill_(idle, 0)


def _ranked(faded: Tensor, columns: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Sort `faded` and `columns` by the former. Those not in `members` go last, as inf and −1."""
    if not members.all():
        faded, columns = faded.where(members, math.inf), columns.where(members, -1)
    if (faded[:, 1:] >= faded[:, :-1]).all():  # as they are with no exposure and no padding
        return faded, columns
    ranked, order = faded.sort(stable=True)
    return ranked, columns.gather(1, order)


def _exposure_classes(
    exposure: Tensor | None, live: Tensor
) -> Iterator[tuple[Tensor, Tensor | int]]:
    """Yield classes of keys and their least exposure, so that a landmark keeps no others alive."""
    if exposure is None:
        yield live, 1
        return
    edges = _EXPOSURE_EDGES if exposure.shape[1] > _FEW_KEYS else ()
    classes = torch.bucketize(exposure, exposure.new_tensor(edges))
    for index in range(len(edges) + 1):
        members = live & (classes == index)
        if members.any():
            yield members, exposure.where(members, math.inf).amin(1, keepdim=True)


def _within_window(tables: Tables, rectangles: Tiles, columns: Tensor, need: Tensor) -> Tensor:
    """End each row's `need` at the last of the columns that its window holds."""
    if (window := tables.window) is None:
        return need
    position = window.position[columns].masked_fill(columns < 0, torch.iinfo(torch.long).min)
    latest = position.flip(1).cummax(1).values  # of the last column, of the last two, and so on
    outside = torch.searchsorted(latest, take(window.earliest, rectangles.rows))
    return need.minimum(columns.shape[1] - outside)


def _batches(tables: Tables, rectangles: Tiles, columns: Tensor, need: Tensor) -> Iterator[Tiles]:
    """Cover each row's first `need` columns with tiles, and batch tiles of about one shape."""
    count, height = need.shape
    places = need.flatten().nonzero()[:, 0]
    need = take(need.flatten(), places)
    # A tile takes the rows of one rectangle that have one grade.
    grades = (need / _GRAIN).sqrt_().ceil_().long()
    tiles, order = (grades * count + places // height).sort(stable=True)
    rows, need = take(rectangles.rows.flatten(), take(places, order)), take(need, order)
    tiles, heights = tiles.unique_consecutive(return_counts=True)
    grades, firsts = tiles // count, heights.cumsum(0) - heights

    for grade in grades.unique().flip(0).tolist():
        width = min(_GRAIN * grade**2, columns.shape[1])
        waiting = (grades == grade).nonzero()[:, 0]
        waiting = waiting[heights[waiting].argsort(descending=True, stable=True)]
        while len(waiting):
            steps = torch.arange(int(heights[waiting[0]]), device=rows.device)
            size = _batch_size(tables, len(steps), width)
            batch, waiting = waiting[:size], waiting[size:]
            repeated, rectangle = steps >= heights[batch, None], tiles[batch] % count
            chosen = firsts[batch, None] + steps * ~repeated
            keys = take(columns[:, : int(take(need, chosen).max())], rectangle)
            pivot = take(rectangles.pivot, rectangle)
            yield from _pieces(take(rows, chosen), repeated, keys, pivot)


def _batch_size(tables: Tables, height: int, width: int) -> int:
    size = min(_BATCH_NUMBERS // ((height + width) * tables.d), _BATCH_PAIRS // (height * width))
    return max(1, size if tables.q.is_cpu else 8 * size)


def _pieces(rows: Tensor, repeated: Tensor, columns: Tensor, pivot: Tensor) -> Iterator[Tiles]:
    """Cut a batch that is too tall or too wide into even pieces. Columns of −1 become repeats."""
    down, across = math.ceil(rows.shape[1] / _TALLEST), math.ceil(columns.shape[1] / _WIDEST)
    for keys in columns.tensor_split(across, 1):
        unused = keys < 0 if keys[:, -1].min() < 0 else None
        keys = keys if unused is None else columns[:, :1].where(unused, keys)
        for part in zip(rows.tensor_split(down, 1), repeated.tensor_split(down, 1), strict=True):
            yield Tiles(part[0], keys, pivot, part[1], unused)
