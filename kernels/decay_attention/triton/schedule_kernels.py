"""The kernels that build a schedule, in the order in which schedule.py launches them.

An argument that a call lacks is None, and its branches are compiled away.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: N803, N806

import triton
import triton.language as tl

from .tables import (
    CEILING,
    CLOCK,
    CLOCK_REST,
    DELTA,
    DISTANCE,
    FIRST,
    GATE,
    GRAIN,
    INDICES,
    KEY_SCALARS,
    LEAST_FIRST,
    LEAST_SHOWN,
    LEAST_STOP,
    LEAST_TOKEN,
    LOG2_E,
    LSE,
    MOST_FIRST,
    MOST_STOP,
    MOST_TOKEN,
    NEAREST_CLOCK,
    QUERY_SCALARS,
    SHOWN,
    STOP,
    STRIP,
    SUMMARIES,
    TOKEN,
    WIDEST_GATE,
    load_scalars,
    load_vectors,
    place,
    row_cutoffs,
    scalars_at,
    store_vectors,
)

INF = tl.constexpr(float("inf"))
CHUNK = tl.constexpr(128)  # tokens or slots of one program
_SCAN = tl.constexpr(2048)  # tokens or chunks that a program reads at once
# How many tiles `runs_kernel` pairs at once.
OWN_TILES, _OTHER_TILES = tl.constexpr(16), tl.constexpr(64)

# Never specialised, so that a new length or window compiles nothing.
_SIZES = ["m", "n", "offset", "window", "group", "classes", "shortest", "chunks", "steps"]
_jit = triton.jit(do_not_specialize=[*_SIZES, "undecayed"])


@triton.jit
def _chunk(length):
    """This program's tokens, with −1 past the end."""
    tokens = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    return tl.where(tokens < length, tokens, -1)


@triton.jit
def _shown(Mask, batch, keys):
    if Mask is not None:
        keys = tl.where(load_scalars(Mask, batch, 0, keys, 0) != 0, keys, -1)
    return keys


@triton.jit
def _dots(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def _class(level, classes):
    """Clamp `level` to a class. Any class gives the right result, so a NaN gets the first."""
    return tl.where(level > 0, tl.minimum(level, classes - 1), 0).to(tl.uint8)


@_jit
def measure_keys_kernel(K, Exposure, Mask, Chunks, Class, n, classes, D: tl.constexpr):
    """Each chunk's longest key and sum of exposures, and each key's class."""
    batch, head, row = place()
    keys = _chunk(n)
    k = load_vectors(K, batch, head, _shown(Mask, batch, keys), D)
    Chunks += (row * tl.num_programs(0) + tl.program_id(0)) * 2
    tl.store(Chunks, tl.sqrt(tl.max(_dots(k, k))))
    if Exposure is not None:
        exposure = load_scalars(Exposure, batch, head, keys, 0.0)
        tl.store(Chunks + 1, tl.sum(exposure))
        if Class is not None:  # exposures down to 0.75, 0.5, 0.28, 0.13, 0.04, 0.008, 0.0008
            halvings = -tl.log2(tl.minimum(tl.maximum(exposure, 1e-30), 1.0))
            tl.store(Class + row * n + keys, _class(2 * tl.log2(1 + halvings), classes), keys >= 0)


@_jit
def measure_queries_kernel(
    Q, K, Rate, QueryClock, KeyClock, Mask, Floor, Chunks, Ceiling, Reach, Class,
    scale, cutoff, tail, m, n, offset, group, classes, undecayed, shortest, chunks, window,
    D: tl.constexpr, EXPOSED: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Each query's ceiling, reach and class. ../README.md has the bound and its proof."""
    batch, head, row = place()
    queries = _chunk(m)
    longest_key, exposures = 0.0, 0.0
    for start in range(0, chunks, _SCAN):
        chunk = start + tl.arange(0, _SCAN)
        pointers = Chunks + (row // group * chunks + chunk) * 2
        longest_key = tl.maximum(longest_key, tl.max(tl.load(pointers, chunk < chunks, 0.0)))
        if EXPOSED:
            exposures += tl.sum(tl.load(pointers + 1, chunk < chunks, 0.0))
    q = load_vectors(Q, batch, head, queries, D)
    ceiling = tl.abs(scale) * tl.sqrt(_dots(q, q)) * longest_key
    tl.store(Ceiling + row * m + queries, ceiling, queries >= 0)

    if Reach is not None:
        if Floor is not None:
            floor = load_scalars(Floor, batch, head, queries, 0.0)
        else:  # the row's diagonal entry
            own = _shown(Mask, batch, tl.where(queries >= 0, queries + offset, -1))
            diagonal = scale * _dots(q, load_vectors(K, batch, head // group, own, D))
            floor = tl.where(own >= 0, diagonal, -INF)
        rate = tl.abs(load_scalars(Rate, batch, head, queries, 1.0))  # −0.0 must give +inf
        reach = (ceiling - floor + row_cutoffs(rate, cutoff, tail)) / rate
        reach = tl.where(reach == reach, reach, INF)  # a NaN prunes nothing
        tl.store(Reach + row * m + queries, reach, queries >= 0)

        if Class is not None:  # by the number of keys within reach, roughly, in steps of √2
            span = reach * (n / exposures) if EXPOSED else reach
            last = tl.load(scalars_at(KeyClock, batch, head, n - 1))
            tick = (last - tl.load(scalars_at(KeyClock, batch, head, 0))).to(tl.float32) / n
            if not CAUSAL:
                span -= (load_scalars(QueryClock, batch, head, queries, 0) - last).to(tl.float32)
            span /= tick
            if window is not None:
                span = tl.minimum(span, window)
            level = tl.ceil(2 * tl.log2(tl.maximum(span / shortest, 1.0)))
            if undecayed >= 0:
                level = tl.where(level < undecayed, level, undecayed - 1)
                level = tl.where(rate == 0, undecayed, level)
            tl.store(Class + row * m + queries, _class(level, classes), queries >= 0)


@_jit
def sort_kernel(Class, Order, Bounds, n, slots):
    """A counting sort, one program a class. Each class starts on a tile and keeps its order."""
    _, _, row = place()
    own, classes = tl.program_id(0), tl.num_programs(0)
    Class += row * n
    Order += row * slots
    below = 0
    for start in range(0, n, _SCAN):
        tokens = start + tl.arange(0, _SCAN)
        below += tl.sum((tl.load(Class + tokens, tokens < n, 255).to(tl.int32) < own).to(tl.int32))
    # A spare tile for each class lets it find its place without the others' sizes.
    first = (below // GRAIN + own) * GRAIN
    end = first
    for start in range(0, n, _SCAN):
        tokens = start + tl.arange(0, _SCAN)
        member = (tl.load(Class + tokens, tokens < n, 255).to(tl.int32) == own).to(tl.int32)
        tl.store(Order + end + tl.cumsum(member, 0) - 1, tokens, member != 0)
        end += tl.sum(member)
    following = ((below + end - first) // GRAIN + own + 1) * GRAIN
    following = tl.where(own == classes - 1, slots, following)
    for start in range(end, following, GRAIN):
        unused = start + tl.arange(0, GRAIN)
        tl.store(Order + unused, -1, unused < following)
    tl.store(Bounds + (row * classes + own) * 2, first)
    tl.store(Bounds + (row * classes + own) * 2 + 1, end)


@triton.jit
def _slots(Order, row, length):
    """This program's slots, and their tokens."""
    where = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    if Order is not None:
        return where, tl.load(Order + row * tl.num_programs(0) * CHUNK + where)
    else:
        return where, _chunk(length)


@triton.jit
def _search(Sorted, batch, length, steps, values, INCLUDED: tl.constexpr):
    """How many tokens' documents or positions are less than each of `values`, or equal too."""
    count = tl.zeros(values.shape, tl.int32)
    for step in range(steps):
        trial = count + (1 << (steps - 1 - step))
        found = tl.load(scalars_at(Sorted, batch, 0, tl.minimum(trial, length) - 1))
        before = found <= values if INCLUDED else found < values
        count = tl.where(before & (trial <= length), trial, count)
    return count


@triton.jit
def _summarise(Summary, row, FIELD: tl.constexpr, values, counted):
    strips = tl.program_id(0) * (CHUNK // STRIP) + tl.arange(0, CHUNK // STRIP)
    values = tl.where(counted, values.to(tl.float64), -INF).reshape(CHUNK // STRIP, STRIP)
    Summary += (row * SUMMARIES + FIELD) * tl.num_programs(0) * (CHUNK // STRIP)
    tl.store(Summary + strips, tl.max(values, 1))


@triton.jit
def _write_indices(Indices, Summary, row, where, token, shown, first, stop):
    slots = tl.num_programs(0) * CHUNK
    Indices += row * INDICES * slots + where
    stop = tl.where(shown >= 0, stop, 0)
    tl.store(Indices + TOKEN * slots, token)
    tl.store(Indices + SHOWN * slots, shown)
    tl.store(Indices + FIRST * slots, first)
    tl.store(Indices + STOP * slots, stop)
    used, sees = token >= 0, first < stop
    _summarise(Summary, row, LEAST_SHOWN, -shown, True)
    _summarise(Summary, row, LEAST_TOKEN, -token, shown >= 0)
    _summarise(Summary, row, MOST_TOKEN, token, shown >= 0)
    _summarise(Summary, row, LEAST_FIRST, -first, sees)
    _summarise(Summary, row, MOST_FIRST, first, used)
    _summarise(Summary, row, LEAST_STOP, -stop, used)
    _summarise(Summary, row, MOST_STOP, stop, sees)
    return sees


@triton.jit
def _write_clock(Scalars, Clock, KeyClock, batch, head, token):
    """Store the clock since the block's first key, which keeps it small. Return it in float64."""
    origin = tl.load(scalars_at(KeyClock, batch, head, 0))
    clock = (load_scalars(Clock, batch, head, token, 0) - origin).to(tl.float64)
    clock = tl.where(token >= 0, clock, 0.0)
    coarse, slots = clock.to(tl.float32), tl.num_programs(0) * CHUNK
    tl.store(Scalars + CLOCK * slots, coarse)
    tl.store(Scalars + CLOCK_REST * slots, (clock - coarse.to(tl.float64)).to(tl.float32))
    return clock


@_jit
def query_tables_kernel(
    Q, DOut, Out, Rate, QueryClock, KeyClock, QueryDoc, KeyDoc, QueryPosition, KeyPosition,
    Lse, Distance, Ceiling, Reach, Order, Indices, Scalars, Summary, SortedQ, SortedDOut,
    m, n, offset, window, steps, D: tl.constexpr,
):  # fmt: skip
    batch, head, row = place()
    slots = tl.num_programs(0) * CHUNK
    where, token = _slots(Order, row, m)
    first = tl.zeros([CHUNK], tl.int32)
    if QueryDoc is not None:
        first = _search(KeyDoc, batch, n, steps, load_scalars(QueryDoc, batch, 0, token, 0), False)
    if window is not None:
        behind = load_scalars(QueryPosition, batch, 0, token, 0) - window
        first = tl.maximum(first, _search(KeyPosition, batch, n, steps, behind, True))
    stop = tl.minimum(token + offset + 1, n)
    sees = _write_indices(Indices, Summary, row, where, token, token, first, stop)

    Scalars += row * QUERY_SCALARS * slots + where
    if Rate is not None:
        tl.store(Scalars + GATE * slots, load_scalars(Rate, batch, head, token, 0.0) * LOG2_E)
        clock = _write_clock(Scalars, QueryClock, KeyClock, batch, head, token)
        if Reach is not None:
            _summarise(Summary, row, NEAREST_CLOCK, -clock, sees)
            _summarise(Summary, row, WIDEST_GATE, tl.load(Reach + row * m + token, sees, 0.0), sees)

    if DOut is None:
        ceiling = tl.load(Ceiling + row * m + token, token >= 0, -INF)
        tl.store(Scalars + CEILING * slots, ceiling * LOG2_E)
    else:
        d_out = load_vectors(DOut, batch, head, token, D)
        tl.store(Scalars + DELTA * slots, _dots(d_out, load_vectors(Out, batch, head, token, D)))
        tl.store(Scalars + LSE * slots, load_scalars(Lse, batch, head, token, INF) * LOG2_E)
        if Distance is not None:
            tl.store(Scalars + DISTANCE * slots, load_scalars(Distance, batch, head, token, 0.0))
        if Order is not None:
            q = load_vectors(Q, batch, head, token, D)
            store_vectors(SortedQ, batch, head, where, q, D, False)
            store_vectors(SortedDOut, batch, head, where, d_out, D, False)


@_jit
def key_tables_kernel(
    K, V, Exposure, KeyClock, QueryDoc, KeyDoc, Mask, QueryPosition, KeyPosition,
    Order, Indices, Scalars, Summary, SortedK, SortedV,
    m, n, offset, window, steps, group, D: tl.constexpr,
):  # fmt: skip
    batch, head, row = place()
    slots = tl.num_programs(0) * CHUNK
    where, token = _slots(Order, row // group, n)
    stop = tl.zeros([CHUNK], tl.int32) + m
    if KeyDoc is not None:
        stop = _search(QueryDoc, batch, m, steps, load_scalars(KeyDoc, batch, 0, token, 0), True)
    if window is not None:
        ahead = load_scalars(KeyPosition, batch, 0, token, 0) + window
        stop = tl.minimum(stop, _search(QueryPosition, batch, m, steps, ahead, False))
    shown, first = _shown(Mask, batch, token), tl.maximum(token - offset, 0)
    sees = _write_indices(Indices, Summary, row, where, token, shown, first, stop)

    if KeyClock is not None:
        Scalars += row * KEY_SCALARS * slots + where
        exposure = tl.full([CHUNK], 1.0, tl.float32)
        if Exposure is not None:
            exposure = load_scalars(Exposure, batch, head // group, token, 0.0)
        tl.store(Scalars + GATE * slots, exposure)
        clock = _write_clock(Scalars, KeyClock, KeyClock, batch, head, token)
        _summarise(Summary, row, NEAREST_CLOCK, clock, sees)
        _summarise(Summary, row, WIDEST_GATE, -exposure, sees)

    if Order is not None:  # noqa: SIM102  (a compile-time test, then a run-time one)
        if head % group == 0:
            k = load_vectors(K, batch, head // group, shown, D)
            store_vectors(SortedK, batch, head // group, where, k, D, False)
            v = load_vectors(V, batch, head // group, shown, D)
            store_vectors(SortedV, batch, head // group, where, v, D, False)


@triton.jit
def _most(Summary, FIELD: tl.constexpr, slots, tiles, inside, TILE: tl.constexpr):
    """A summary's field over whole tiles."""
    strips = tiles[:, None] * (TILE // STRIP) + tl.arange(0, TILE // STRIP)[None, :]
    return tl.max(tl.load(Summary + FIELD * (slots // STRIP) + strips, inside[:, None], -INF), 1)


@_jit
def runs_kernel(
    Own, Other, Bounds, Runs, Pairs, own_slots, other_slots, group, classes,
    OWN: tl.constexpr, OTHER: tl.constexpr, PRUNED: tl.constexpr, OWN_QUERIES: tl.constexpr,
):  # fmt: skip
    """For each own tile and each class of the other side, the tiles a ≤ b ≤ c ≤ d.

    Those from a to d are visited. The inner ones, from b to c, need no mask.
    """
    _, _, row = place()
    Own += row * SUMMARIES * (own_slots // STRIP)
    Other += row * SUMMARIES * (other_slots // STRIP)
    own = tl.program_id(0) * OWN_TILES + tl.arange(0, OWN_TILES)
    exists = own < own_slots // OWN
    some_start = -_most(Own, LEAST_FIRST, own_slots, own, exists, OWN)[:, None]
    all_start = _most(Own, MOST_FIRST, own_slots, own, exists, OWN)[:, None]
    some_stop = -_most(Own, LEAST_STOP, own_slots, own, exists, OWN)[:, None]
    all_stop = _most(Own, MOST_STOP, own_slots, own, exists, OWN)[:, None]
    if PRUNED:
        own_clock = _most(Own, NEAREST_CLOCK, own_slots, own, exists, OWN)[:, None]
        own_gate = _most(Own, WIDEST_GATE, own_slots, own, exists, OWN)[:, None]

    visits = tl.zeros([OWN_TILES], tl.int32)
    for other_class in range(classes):
        begin, end = 0, other_slots // OTHER
        if Bounds is not None:
            bounds = Bounds + (row // group * classes + other_class) * 2
            begin, end = tl.load(bounds) // OTHER, tl.cdiv(tl.load(bounds + 1), OTHER)
        a, d = tl.zeros([OWN_TILES], tl.int32) + end, tl.zeros([OWN_TILES], tl.int32)
        b, c, inner_tiles = a, d, d
        for start in range(begin, end, _OTHER_TILES):
            other = start + tl.arange(0, _OTHER_TILES)
            inside = other < end
            least_shown = -_most(Other, LEAST_SHOWN, other_slots, other, inside, OTHER)[None, :]
            least = -_most(Other, LEAST_TOKEN, other_slots, other, inside, OTHER)[None, :]
            most = _most(Other, MOST_TOKEN, other_slots, other, inside, OTHER)[None, :]
            needed = (most >= some_start) & (least < all_stop)
            if PRUNED:
                clock = _most(Other, NEAREST_CLOCK, other_slots, other, inside, OTHER)[None, :]
                gate = _most(Other, WIDEST_GATE, other_slots, other, inside, OTHER)[None, :]
                # The least exposure times the least time between the tiles; both are negated.
                distance = (gate if OWN_QUERIES else own_gate) * (own_clock + clock)
                needed &= ~(distance > (own_gate if OWN_QUERIES else gate))
            inner = (least_shown >= all_start) & (most < some_stop) & inside[None, :]
            a = tl.minimum(a, tl.min(tl.where(needed, other[None, :], end), 1))
            d = tl.maximum(d, tl.max(tl.where(needed, other[None, :] + 1, 0), 1))
            b = tl.minimum(b, tl.min(tl.where(inner, other[None, :], end), 1))
            c = tl.maximum(c, tl.max(tl.where(inner, other[None, :] + 1, 0), 1))
            inner_tiles += tl.sum(inner.to(tl.int32), 1)
        c = tl.where(inner_tiles == c - b, c, b)  # padding may break the inner run; then drop it
        d = tl.maximum(d, a)
        b = tl.minimum(tl.maximum(b, a), d)
        c = tl.minimum(tl.maximum(c, b), d)
        run = Runs + ((row * (own_slots // OWN) + own) * classes + other_class) * 4
        tl.store(run, a, exists)
        tl.store(run + 1, b, exists)
        tl.store(run + 2, c, exists)
        tl.store(run + 3, d, exists)
        visits += d - a
    tl.store(Pairs + row * (own_slots // OWN) + own, visits.to(tl.int64) * (OWN * OTHER), exists)
