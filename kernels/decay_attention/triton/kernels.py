"""The attention kernels: one forward pass, one backward pass for queries and one for keys.

A program holds one tile of its own side and streams runs of the other side's tiles past it, so
every result has one writer and the same bits on every run. It gathers its own tile by token, and
scatters its results back; with ADD, it merges them into what is there. Logits are in base 2.
tables.py describes the arguments.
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
    INDICES,
    KEY_SCALARS,
    LN_2,
    LOG2_E,
    LSE,
    NO_PEAK,
    QUERY_SCALARS,
    SHOWN,
    STOP,
    TOKEN,
    field,
    load_scalars,
    load_vectors,
    padded,
    place,
    store_scalars,
    store_vectors,
)

# The forward pass's loops. Edge tiles need a mask, and inner ones do not. Those get a leaner loop
# if the peak may stay as it is, and a leaner one still if all their queries have a rate of 0.
_EDGES, _INNER, _BOUNDED, _UNDECAYED = map(tl.constexpr, range(4))

# Never specialised, so that a new length compiles nothing.
_jit = triton.jit(do_not_specialize=["length", "group", "classes", "undecayed"])


@triton.constexpr_function
def _headroom(dtype):
    """How far, in base 2, a weight may exceed 1 with no overflow in `dtype` or in its sums."""
    return 15 if dtype == tl.float16 else 60


@triton.constexpr_function
def _undecayed_loops(decay, exposed, split_clock):
    """1 if a kernel has the loop for a rate of 0, which needs a bias of rate · distance, or 0."""
    return int(decay and not exposed and not split_clock)


@triton.jit
def _all_zero(rate):
    return tl.max(tl.where(rate == 0, 0, 1)) == 0


@triton.jit
def _run(Runs, EDGE: tl.constexpr):
    """The first tile, the number of tiles, and a gap to jump: edge tiles lie around inner ones."""
    a, b, c, d = tl.load(Runs), tl.load(Runs + 1), tl.load(Runs + 2), tl.load(Runs + 3)
    if EDGE:
        return a, (b - a) + (d - c), b, c - b
    else:
        return b, c - b, c, c - c


@triton.jit
def _start(tile, gap_start, gap, ROWS: tl.constexpr, EDGE: tl.constexpr):
    if EDGE:
        tile += tl.where(tile >= gap_start, gap, 0)
    return tl.multiple_of(tile * ROWS, ROWS)


@triton.jit
def _stream(
    X, batch, head, start, length,
    ROWS: tl.constexpr, D: tl.constexpr, EDGE: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A tile of the other side's vectors, with zeros past their end."""
    if TMA:
        return X.load([batch.to(tl.int32), head.to(tl.int32), start, 0]).reshape(ROWS, padded(D))
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(D))[None, :]
        pointers = X[0] + batch * X[1] + head * X[2] + start.to(tl.int64) * X[3]
        pointers += rows * X[3] + columns
        if padded(D) != D:
            return tl.load(pointers, (rows < length - start) & (columns < D), 0.0)
        elif EDGE:
            return tl.load(pointers, rows < length - start, 0.0)
        else:
            return tl.load(pointers)


@triton.jit
def _window(Indices, slots, own):
    """The first token that each own slot sees, and how many."""
    first = field(Indices, FIRST, slots, own)
    return first, tl.maximum(field(Indices, STOP, slots, own) - first, 0).to(tl.uint32)


@triton.jit
def _hide(logits, first, count, Indices, slots, others):
    # Unsigned, so that one comparison tests both ends.
    after = (field(Indices, SHOWN, slots, others)[None, :] - first[:, None]).to(tl.uint32)
    return tl.where(after < count[:, None], logits, float("-inf"))


@triton.jit
def _since(clock, rest, Scalars, slots, others, SPLIT_CLOCK: tl.constexpr):
    """Own clock minus the other side's."""
    difference = clock[:, None] - field(Scalars, CLOCK, slots, others)[None, :]
    if SPLIT_CLOCK:
        difference += rest[:, None] - field(Scalars, CLOCK_REST, slots, others)[None, :]
    return difference


@triton.jit
def _gates(Scalars, slots, own):
    """Rate or exposure, and the clock's two parts."""
    clock, rest = field(Scalars, CLOCK, slots, own), field(Scalars, CLOCK_REST, slots, own)
    return field(Scalars, GATE, slots, own), clock, rest


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")  # float32 inputs are not cut to tf32


@_jit
def forward_kernel(
    Q, K, V, Out, Lse, Distance,
    Indices, Scalars, slots, KeyIndices, KeyScalars, key_slots, Runs, Pairs,
    scale, length, group, classes, undecayed,
    D: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, DECAY: tl.constexpr,
    EXPOSED: tl.constexpr, SPLIT_CLOCK: tl.constexpr, TMA: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    batch, head, row = place()
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest rows start first
    own, run = tile * OWN + tl.arange(0, OWN), row * tl.num_programs(0) + tile
    if ADD:  # noqa: SIM102  (a compile-time test, then a run-time one)
        if tl.load(Pairs + run) == 0:
            return
    Indices += row * INDICES * slots
    Scalars += row * QUERY_SCALARS * slots
    KeyIndices += row * INDICES * key_slots
    KeyScalars += row * KEY_SCALARS * key_slots
    kv_head, token = head // group, field(Indices, TOKEN, slots, own)
    q = load_vectors(Q, batch, head, token, D)
    first, count = _window(Indices, slots, own)
    if DECAY:
        rate, clock, rest = _gates(Scalars, slots, own)

    # The softmax so far is out / total, with weights exp2(logit − peak).
    out = tl.zeros([OWN, padded(D)], tl.float32)
    peak = tl.where(token >= 0, NO_PEAK, 0.0)  # an unused slot's logits are 0
    total, total_distance = tl.zeros([OWN], tl.float32), tl.zeros([OWN], tl.float32)
    if ADD:
        peak = tl.maximum(peak, load_scalars(Lse, batch, head, token, 0.0) * LOG2_E)

    for LOOP in tl.static_range(3 + _undecayed_loops(DECAY, EXPOSED, SPLIT_CLOCK)):
        if LOOP == _INNER:
            # If no logit can pass the peak by much, the peak may stay where the edges left it.
            # That spares each tile its maximum, and the rescaling of the output.
            excess = field(Scalars, CEILING, slots, own) - peak
            bounded = tl.max(tl.where(excess <= _headroom(q.dtype), 0, 1)) == 0
            inner = tl.where(bounded, _BOUNDED, _INNER)
            if _undecayed_loops(DECAY, EXPOSED, SPLIT_CLOCK):
                inner = tl.where(bounded & (undecayed >= 0) & _all_zero(rate), _UNDECAYED, inner)
        taken = True if LOOP == _EDGES else inner == LOOP
        for key_class in range(tl.where(taken, classes, 0)):
            bounds = Runs + (run * classes + key_class) * 4
            begin, tiles, gap_start, gap = _run(bounds, LOOP == _EDGES)
            for step in range(tiles):
                start = _start(begin + step, gap_start, gap, OTHER, LOOP == _EDGES)
                others = start + tl.arange(0, OTHER)
                k = _stream(K, batch, kv_head, start, length, OTHER, D, LOOP == _EDGES, TMA)
                logits = _dot(q, tl.trans(k)) * (scale * LOG2_E)
                if LOOP >= _BOUNDED:
                    logits -= peak[:, None]
                if DECAY and LOOP != _UNDECAYED:
                    distance = _since(clock, rest, KeyScalars, key_slots, others, SPLIT_CLOCK)
                    if EXPOSED:
                        distance *= field(KeyScalars, GATE, key_slots, others)[None, :]
                    logits -= rate[:, None] * distance
                if LOOP == _EDGES:
                    logits = _hide(logits, first, count, KeyIndices, key_slots, others)
                if LOOP < _BOUNDED:
                    new_peak = tl.maximum(peak, tl.max(logits, 1))
                    shrink, peak = tl.exp2(peak - new_peak), new_peak
                    logits -= peak[:, None]
                    out *= shrink[:, None]
                    total, total_distance = total * shrink, total_distance * shrink

                weights = tl.exp2(logits)
                weight = tl.sum(weights, 1)
                total += weight
                if LOOP == _UNDECAYED:
                    # The mean distance only centres the rate's gradient, so it may be half a
                    # tile off: all of these keys count as the middle one.
                    middle = field(KeyScalars, CLOCK, key_slots, start + OTHER // 2)
                    total_distance += weight * (clock - middle)
                elif DECAY:
                    total_distance += tl.sum(weights * distance, 1)
                v = _stream(V, batch, kv_head, start, length, OTHER, D, LOOP == _EDGES, TMA)
                out = _dot(weights.to(v.dtype), v, out)

    token = field(Indices, TOKEN, slots, own)  # again, to free its registers during the loops
    if ADD:
        before = tl.exp2(load_scalars(Lse, batch, head, token, 0.0) * LOG2_E - peak)
        total += before
        out += before[:, None] * load_vectors(Out, batch, head, token, D)
        if DECAY:
            total_distance += before * load_scalars(Distance, batch, head, token, 0.0)
        tl.debug_barrier()  # several threads read each row's lse, and one will overwrite it
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    store_vectors(Out, batch, head, token, out / total[:, None], D, False)
    lse = tl.where(empty, float("-inf"), (peak + tl.log2(total)) * LN_2)
    store_scalars(Lse, batch, head, token, lse, False)
    if DECAY:
        store_scalars(Distance, batch, head, token, total_distance / total, False)


@_jit
def query_backward_kernel(
    Q, DOut, K, V, DQ, DRate, DClock,
    Indices, Scalars, slots, KeyIndices, KeyScalars, key_slots, Runs, Pairs,
    scale, length, group, classes, undecayed,
    D: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, DECAY: tl.constexpr,
    EXPOSED: tl.constexpr, SPLIT_CLOCK: tl.constexpr, TMA: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    batch, head, row = place()
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    own, run = tile * OWN + tl.arange(0, OWN), row * tl.num_programs(0) + tile
    if ADD:  # noqa: SIM102
        if tl.load(Pairs + run) == 0:
            return
    Indices += row * INDICES * slots
    Scalars += row * QUERY_SCALARS * slots
    KeyIndices += row * INDICES * key_slots
    KeyScalars += row * KEY_SCALARS * key_slots
    kv_head, token = head // group, field(Indices, TOKEN, slots, own)
    q, d_out = load_vectors(Q, batch, head, token, D), load_vectors(DOut, batch, head, token, D)
    first, count = _window(Indices, slots, own)
    lse, delta = field(Scalars, LSE, slots, own), field(Scalars, DELTA, slots, own)
    if DECAY:
        rate, clock, rest = _gates(Scalars, slots, own)
        # Distances are taken from their row's mean, or the rounding of the output would be
        # multiplied by them in the rate's gradient. With no exposure, moving the clock does that.
        mean = field(Scalars, DISTANCE, slots, own)
        if not EXPOSED:
            moved = clock - mean
            mean, clock = clock - moved, moved
        lse += rate * mean

    dq = tl.zeros([OWN, padded(D)], tl.float32)
    d_rate, d_clock = tl.zeros([OWN], tl.float32), tl.zeros([OWN], tl.float32)
    if _undecayed_loops(DECAY, EXPOSED, SPLIT_CLOCK):
        # With no exposure the keys are one class. Its inner tiles come first, if all rates are 0.
        begin, tiles, _, _ = _run(Runs + run * 4, False)
        done = tl.where((undecayed >= 0) & _all_zero(rate), tiles, 0)
        for step in range(done):
            start = _start(begin + step, 0, 0, OTHER, False)
            k = _stream(K, batch, kv_head, start, length, OTHER, D, False, TMA)
            v = _stream(V, batch, kv_head, start, length, OTHER, D, False, TMA)
            logits = _dot(q, tl.trans(k)) * (scale * LOG2_E) - lse[:, None]
            d_logits = tl.exp2(logits) * (_dot(d_out, tl.trans(v)) - delta[:, None])
            dq = _dot(d_logits.to(k.dtype), k, dq)
            # The clock counts tokens here, so the first key's gives the others'.
            to_first = clock - field(KeyScalars, CLOCK, key_slots, start)
            distance = to_first[:, None] - tl.arange(0, OTHER).to(tl.float32)[None, :]
            d_rate -= tl.sum(d_logits * distance, 1)
    else:
        done = 0
    for key_class in range(classes):
        for EDGE in tl.static_range(2):
            begin, tiles, gap_start, gap = _run(Runs + (run * classes + key_class) * 4, EDGE)
            for step in range(0 if EDGE else done, tiles):
                start = _start(begin + step, gap_start, gap, OTHER, EDGE)
                others = start + tl.arange(0, OTHER)
                k = _stream(K, batch, kv_head, start, length, OTHER, D, EDGE, TMA)
                v = _stream(V, batch, kv_head, start, length, OTHER, D, EDGE, TMA)
                logits = _dot(q, tl.trans(k)) * (scale * LOG2_E) - lse[:, None]
                if DECAY:
                    distance = _since(clock, rest, KeyScalars, key_slots, others, SPLIT_CLOCK)
                    if EXPOSED:
                        exposure = field(KeyScalars, GATE, key_slots, others)[None, :]
                        distance = distance * exposure - mean[:, None]
                    logits -= rate[:, None] * distance
                if EDGE:
                    logits = _hide(logits, first, count, KeyIndices, key_slots, others)

                d_logits = tl.exp2(logits) * (_dot(d_out, tl.trans(v)) - delta[:, None])
                dq = _dot(d_logits.to(k.dtype), k, dq)
                if DECAY:
                    d_rate -= tl.sum(d_logits * distance, 1)
                    if SPLIT_CLOCK:
                        d_clock += tl.sum(d_logits * exposure if EXPOSED else d_logits, 1)

    token = field(Indices, TOKEN, slots, own)
    store_vectors(DQ, batch, head, token, dq * scale, D, ADD)
    if DECAY:
        store_scalars(DRate, batch, head, token, d_rate, ADD)
        if SPLIT_CLOCK:
            store_scalars(DClock, batch, head, token, -rate * d_clock * LN_2, ADD)


@_jit
def key_backward_kernel(
    K, V, Q, DOut, DK, DV, DExposure, DClock,
    Indices, Scalars, slots, QueryIndices, QueryScalars, query_slots, Runs, Pairs,
    scale, length, group, classes, undecayed,
    D: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, DECAY: tl.constexpr,
    EXPOSED: tl.constexpr, SPLIT_CLOCK: tl.constexpr, TMA: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of the keys, the values and the keys' gates.

    Tiles are [keys, queries] here. One program serves all the query heads of its keys.
    """
    batch, kv_head, kv_row = place()
    tile = tl.program_id(0)
    own = tile * OWN + tl.arange(0, OWN)
    if ADD:
        pairs = tl.zeros([], tl.int64)
        for member in range(group):
            pairs += tl.load(Pairs + (kv_row * group + member) * tl.num_programs(0) + tile)
        if pairs == 0:
            return
    Indices += kv_row * group * INDICES * slots  # the same for all of those heads
    token = field(Indices, TOKEN, slots, own)
    k, v = load_vectors(K, batch, kv_head, token, D), load_vectors(V, batch, kv_head, token, D)
    first, count = _window(Indices, slots, own)

    dk, dv = tl.zeros([OWN, padded(D)], tl.float32), tl.zeros([OWN, padded(D)], tl.float32)
    d_exposure = tl.zeros([OWN], tl.float32)
    LEAN: tl.constexpr = _undecayed_loops(DECAY, EXPOSED, SPLIT_CLOCK)
    for member in range(group):
        head, row = kv_head * group + member, kv_row * group + member
        run = row * tl.num_programs(0) + tile
        indices = QueryIndices + row * INDICES * query_slots
        scalars = QueryScalars + row * QUERY_SCALARS * query_slots
        if LEAN:  # first, the inner tiles of the queries whose rate is 0, which are the last class
            begin, tiles, _, _ = _run(Runs + (run * classes + classes - 1) * 4, False)
            for step in range(tl.where(undecayed >= 0, tiles, 0)):
                start = _start(begin + step, 0, 0, OTHER, False)
                others = start + tl.arange(0, OTHER)
                q = _stream(Q, batch, head, start, length, OTHER, D, False, TMA)
                d_out = _stream(DOut, batch, head, start, length, OTHER, D, False, TMA)
                logits = _dot(k, tl.trans(q)) * (scale * LOG2_E)
                weights = tl.exp2(logits - field(scalars, LSE, query_slots, others)[None, :])
                dv = _dot(weights.to(d_out.dtype), d_out, dv)
                delta = field(scalars, DELTA, query_slots, others)[None, :]
                dk = _dot((weights * (_dot(v, tl.trans(d_out)) - delta)).to(q.dtype), q, dk)
        if DECAY:
            exposure, clock, rest = _gates(Scalars + row * KEY_SCALARS * slots, slots, own)
        d_clock = tl.zeros([OWN], tl.float32)

        for query_class in range(classes):
            for EDGE in tl.static_range(2):
                begin, tiles, gap_start, gap = _run(Runs + (run * classes + query_class) * 4, EDGE)
                if LEAN and not EDGE:
                    tiles = tl.where(query_class == undecayed, 0, tiles)
                for step in range(tiles):
                    start = _start(begin + step, gap_start, gap, OTHER, EDGE)
                    others = start + tl.arange(0, OTHER)
                    q = _stream(Q, batch, head, start, length, OTHER, D, EDGE, TMA)
                    d_out = _stream(DOut, batch, head, start, length, OTHER, D, EDGE, TMA)
                    logits = _dot(k, tl.trans(q)) * (scale * LOG2_E)
                    logits -= field(scalars, LSE, query_slots, others)[None, :]
                    if DECAY:
                        rate = field(scalars, GATE, query_slots, others)[None, :]
                        bias = rate * _since(clock, rest, scalars, query_slots, others, SPLIT_CLOCK)
                        logits += exposure[:, None] * bias if EXPOSED else bias
                    if EDGE:
                        logits = _hide(logits, first, count, indices, query_slots, others)

                    weights = tl.exp2(logits)
                    dv = _dot(weights.to(d_out.dtype), d_out, dv)
                    delta = field(scalars, DELTA, query_slots, others)[None, :]
                    d_logits = weights * (_dot(v, tl.trans(d_out)) - delta)
                    dk = _dot(d_logits.to(q.dtype), q, dk)
                    if EXPOSED:
                        d_exposure += tl.sum(d_logits * bias, 1)
                    if SPLIT_CLOCK:
                        d_clock += tl.sum(d_logits * rate, 1)
        if SPLIT_CLOCK:
            token = field(Indices, TOKEN, slots, own)
            store_scalars(DClock, batch, head, token, exposure * d_clock * LN_2, ADD)

    token = field(Indices, TOKEN, slots, own)
    store_vectors(DK, batch, kv_head, token, dk * scale, D, ADD)
    store_vectors(DV, batch, kv_head, token, dv, D, ADD)
    if EXPOSED:
        store_scalars(DExposure, batch, kv_head, token, d_exposure * LN_2, ADD)
