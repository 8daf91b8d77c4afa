"""The flash backend's bookkeeping, over a stand-in for flash-attn. test_gpu.py has the real one.

The stand-in has the argument names, layouts, windows and empty rows of flash-attn 2.7 and 2.8.
"""

import contextlib
import itertools
import math
import sys
import types
from unittest import mock

import pytest
import torch

from decay_attention import attention, backends, choose_backend, interface, ring_attention
from tests.kernels.cases import assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import assert_ring_matches, shard
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in is for the CPU")


def logits_of(
    q, k, *, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, longest_key=None,
):  # fmt: skip
    logits = softmax_scale * torch.einsum("bmhd,bnhd->bhmn", q, repeated(k, q))
    m, n = logits.shape[2:]
    longest_key = n if longest_key is None else longest_key
    left, right = (-1 if x >= longest_key else x for x in (window_size_left, window_size_right))
    right = 0 if causal else longest_key if right < 0 <= left else right
    visible = torch.ones(m, n).bool().tril(n - m + right if right >= 0 else n)
    return logits.masked_fill(~visible.triu(n - m - left if left >= 0 else -m), -math.inf)


def repeated(k, q):
    return k.repeat_interleave(q.shape[2] // k.shape[2], 2)


def widened(*tensors):
    """The real kernels compute in float32, and return the log-sum-exp so."""
    return (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)


def dense_forward(q, k, v, *, return_softmax, **options):
    logits = logits_of(*widened(q, k), **options)
    out = torch.einsum("bhmn,bnhd->bmhd", logits.softmax(-1), repeated(*widened(v, q)))
    return out.to(q.dtype), logits.logsumexp(-1).nan_to_num(neginf=math.inf), None, None


def dense_backward(d_out, q, k, v, out, lse, *results, deterministic, **options):
    d_out, q, k, v, out = widened(d_out, q, k, v, out)
    weights = (logits_of(q, k, **options) - lse[..., None]).exp()
    d_weights = torch.einsum("bmhd,bnhd->bhmn", d_out, repeated(v, q))
    delta = torch.einsum("bmhd,bmhd->bhm", d_out, out)
    d_logits = options["softmax_scale"] * weights * (d_weights - delta[..., None])
    dq, dk, dv = results
    dq.copy_(torch.einsum("bhmn,bnhd->bmhd", d_logits, repeated(k, q)))
    for result, left, right in ((dk, d_logits, q), (dv, weights, d_out)):
        by_head = torch.einsum("bhmn,bmhd->bnhd", left, right)
        result.copy_(by_head.unflatten(2, (k.shape[2], -1)).sum(3))


def segments(options):
    sides = []
    for side in "qk":
        edges, longest = options.pop(f"cu_seqlens_{side}"), options.pop(f"max_seqlen_{side}")
        assert (
            edges.dtype == torch.int32 and 0 <= edges.diff().min() <= edges.diff().max() <= longest
        )
        sides.append([(None, slice(*pair)) for pair in itertools.pairwise(edges.tolist())])
    options["longest_key"] = longest
    return zip(*sides, strict=True)


def varlen_forward(q, k, v, **options):
    parts = [dense_forward(q[i], k[j], v[j], **options) for i, j in segments(options)]
    return *(torch.cat([part[field][0] for part in parts], field) for field in (0, 1)), None, None


def varlen_backward(d_out, q, k, v, out, lse, dq, dk, dv, **options):
    assert lse.is_contiguous()
    for x in (dq, dk, dv):
        x.fill_(math.nan)
    for i, j in segments(options):
        rows = lse[None, :, i[1]]
        dense_backward(d_out[i], q[i], k[j], v[j], out[i], rows, dq[i], dk[j], dv[j], **options)


@contextlib.contextmanager
def stand_in():
    functions = types.SimpleNamespace(
        _flash_attn_forward=dense_forward,
        _flash_attn_backward=dense_backward,
        _flash_attn_varlen_forward=varlen_forward,
        _flash_attn_varlen_backward=varlen_backward,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flash_attn", mock.Mock(flash_attn_interface=functions))
        patch.setattr(backends, "_obstacle", lambda *_: None)
        try:
            yield
        finally:
            sys.modules.pop("decay_attention.stock.flash", None)


@pytest.mark.parametrize(("m", "window"), [(1, None), (90, None), (200, None), (1, 7), (90, 2)])
@pytest.mark.parametrize("documents", [0, 4, 150], ids=["one", "a few", "more than it is given"])
def test_matches_float64(m, documents, window):
    shape = {"m": m, "batch": 2, "heads": 4, "kv_heads": 2, "documents": documents}
    inputs = make_inputs(200, **shape, decay="none", sinks=window is not None)
    with stand_in():
        assert_matches(run(inputs, backend="flash", window=window), exact(inputs, window=window))
        del inputs["d_out"]
        stats = attention(**inputs, window=window, backend="flash", return_stats=True)[1]
    expected = attention(**inputs, window=window, backend="reference", return_stats=True)[1]
    torch.testing.assert_close(stats.lse, expected.lse)
    if window and not documents:
        assert (stats.pairs == m * window).all()


def check_ring():
    for documents in (0, 2, 9):
        inputs = make_inputs(120, batch=3, decay="none", documents=documents)
        with stand_in():
            assert_matches(
                run(shard(inputs), ring_attention, backend="flash"), shard(exact(inputs))
            )
    for documents, window in itertools.product((0, 2), (1, 4, 6, 9, 11, 14, 19, 30)):
        inputs = make_inputs(24, batch=2, decay="none", documents=documents, sinks=True)
        with stand_in():
            assert_ring_matches(inputs, window=window, backend="flash")
    for method, documents, window in itertools.product(
        ("all_gather", "all_to_all"), (0, 3), (None, 5)
    ):
        inputs = make_inputs(24, batch=2, heads=6, kv_heads=3, decay="none", documents=documents)
        with stand_in():
            assert_ring_matches(inputs, window=window, backend="flash", method=method)


def test_ring():
    on_ranks(3, check_ring)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"decay": False, "plain": True}, "sdpa"),
        ({"decay": False, "plain": True, "windowed": True}, "varlen"),
        ({"decay": False, "plain": True, "sinks": True}, "varlen"),
        ({"decay": False, "packed": True, "bounded": True, "windowed": True}, "varlen"),
        ({"decay": True, "plain": True, "windowed": True, "sinks": True}, "triton"),
        ({"decay": False, "windowed": True, "sinks": True}, "flash"),
        ({"decay": False}, "flash"),
        ({"decay": False, "plain": True, "packed": True}, "triton"),
        ({"decay": False, "plain": True, "padded": True}, "triton"),
        ({"decay": True, "plain": True}, "triton"),
        ({"decay": False, "packed": True, "bounded": True}, "varlen"),
        ({"decay": True, "packed": True, "bounded": True}, "triton"),
    ],
)
def test_what_auto_picks_on_a_gpu(monkeypatch, call, expected):
    monkeypatch.setattr(backends, "architecture", lambda _: 90)
    monkeypatch.setattr(backends, "_import_obstacle", lambda _: None)
    q = mock.Mock(is_cpu=False, dtype=torch.bfloat16, shape=(1, 2, 8, 64))
    assert choose_backend(q, **call) == expected


def test_auto_falls_back_where_only_an_exports_files_are_at_hand(monkeypatch):
    monkeypatch.setattr(backends, "architecture", lambda _: 90)
    monkeypatch.setattr(backends, "_import_obstacle", lambda _: "cannot be imported")
    q = mock.Mock(is_cpu=False, dtype=torch.bfloat16, shape=(1, 2, 8, 64))
    assert choose_backend(q, decay=False, plain=True, windowed=True) == "cpu"


def test_the_call_to_sdpa(monkeypatch):
    inputs = make_inputs(100, heads=4, kv_heads=2, decay="none")
    expected = exact(inputs, scale=0.1)
    monkeypatch.setattr(interface, "choose_backend", lambda *_, **__: "sdpa")
    assert_matches(run(inputs, scale=0.1), expected)
