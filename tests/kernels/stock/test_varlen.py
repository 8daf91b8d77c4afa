"""The varlen backend's bookkeeping, over stand-ins for torch's CUDA kernels.

The stand-ins are registered under torch's own operators, so their schemas check each call.
test_gpu.py has the real kernels.
"""

import collections
import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from decay_attention import backends
from decay_attention.arguments import Inputs
from decay_attention.context.boundaries import Boundaries
from decay_attention.context.method_table import METHODS
from decay_attention.ring import attend
from decay_attention.stock import bands, varlen
from tests.kernels.cases import WINDOWS, assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import assert_ring_matches, shard
from tests.kernels.stock.test_flash import (
    dense_backward,
    dense_forward,
    varlen_backward,
    varlen_forward,
)
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.quick,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins are for the CPU"),
]
UNUSED = dict(window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None)


def options_of(dropout, causal, scale, *layout):
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    options = dict(dropout_p=dropout, causal=causal, softmax_scale=scale, **UNUSED)
    return options | dict(zip(names, layout, strict=False))


def flash_forward(q, k, v, *rest, scale, **window):
    options = options_of(*rest[4:6], scale, *rest[:4]) | window
    out, lse, *_ = varlen_forward(q, k, v, return_softmax=False, **options)
    return out, lse, *torch.empty(3)


def flash_backward(d_out, q, k, v, out, lse, *rest, scale, **window):
    results = [torch.empty_like(x) for x in (q, k, v)]
    options = options_of(*rest[4:6], scale, *rest[:4]) | window
    varlen_backward(d_out, q, k, v, out, lse, *results, deterministic=False, **options)
    return results


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
    assert bias is None and with_lse
    assert not causal or q.shape[2] == k.shape[2]  # its mask starts at the first key
    vectors = (x.transpose(1, 2) for x in (q, k, v))
    options = options_of(dropout, causal, scale)
    out, lse, *_ = dense_forward(*vectors, return_softmax=False, **options)
    return out.transpose(1, 2), lse[..., None], None, None, 0, 0, None, None, None


def cudnn_backward(d_out, q, k, v, out, lse, *rest, scale):
    assert rest[5:7] == (q.shape[2], k.shape[2]) and lse.is_contiguous()
    assert lse.data_ptr() % 16 == 0  # as cuDNN is told of every tensor
    assert all(x.permute(q.dim_order()).is_contiguous() for x in (d_out, out))  # as in SDPA
    results = [torch.empty_like(x) for x in (q, k, v)]
    vectors = [x.transpose(1, 2) for x in (d_out, q, k, v, out, *results)]
    options = options_of(*rest[7:], scale)
    dense_backward(*vectors[:5], lse[..., 0], *vectors[5:], deterministic=False, **options)
    return results


@contextlib.contextmanager
def stand_ins():
    """Yield how often each was called."""
    calls = collections.Counter()
    with (
        torch.library._scoped_library("aten", "IMPL") as aten,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, function in {
            "_flash_attention_forward": flash_forward,
            "_flash_attention_backward": flash_backward,
            "_scaled_dot_product_cudnn_attention": cudnn_forward,
            "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        }.items():

            def counted(*args, function=function, **options):
                calls[function] += 1
                return function(*args, **options)

            aten.impl(name, counted, "CPU")
        patch.setattr(backends, "_obstacle", lambda *_: None)
        patch.setattr(backends, "architecture", lambda _: 90)
        patch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: True)
        yield calls


def attended(doc_ids, ring=None, pairs=None, method="ring"):
    """`attention`, as the trainer calls it."""
    rank, size = (0, 1) if ring is None else (ring.rank(), ring.size())
    boundaries = Boundaries.of(doc_ids, rank, size, method)

    def function(window=None, **tensors):
        inputs = Inputs._make(map(tensors.get, Inputs._fields))
        options = {"method": method, "boundaries": boundaries.to(inputs.q.device)}
        result = attend(inputs, ring=ring, window=window, **options)
        if pairs is not None:
            pairs.append(result.pairs)
        return result.out

    return function


def visible_pairs(doc_ids, window=None):
    visible = (doc_ids[:, :, None] == doc_ids[:, None]).tril()
    return visible.triu(1 - min(window or 10**6, 10**6)).sum((1, 2))[:, None]


def packed(n, documents, **options):
    options = {"heads": 4, "kv_heads": 2} | options
    inputs = make_inputs(n, decay="none", documents=documents, **options)
    inputs.setdefault("doc_ids", torch.zeros(len(inputs["q"]), n, dtype=torch.long))
    for name in "qkv":  # tokens outermost, as the trainer has them
        inputs[name] = inputs[name].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    return inputs


@settings(max_examples=40)
@given(
    n=st.integers(1, 90),
    batch=st.integers(1, 3),
    documents=st.sampled_from([0, 1, 5, 90]),
    window=st.none() | st.sampled_from(WINDOWS),
    sinks=st.booleans(),
)
def test_matches_float64(n, window, **layout):
    inputs, pairs = packed(n, seed=n, **layout), []
    expected = exact(inputs, window=window)
    with stand_ins() as calls:
        assert_matches(
            run(inputs, attended(inputs["doc_ids"], pairs=pairs), window=window), expected
        )
    one_a_row = (inputs["doc_ids"].diff() == 0).all() and (window or n) >= n
    kernels = (cudnn_forward, cudnn_backward) if one_a_row else (flash_forward, flash_backward)
    assert calls == dict.fromkeys(kernels, 1)
    assert (pairs[0] == visible_pairs(inputs["doc_ids"], window)).all()


@pytest.mark.parametrize(
    ("window", "sinks", "kernel"), [(9, False, flash_forward), (None, True, cudnn_forward)]
)
def test_it_serves_the_plain_calls_that_sdpa_cannot(window, sinks, kernel):
    inputs = make_inputs(50, batch=2, decay="none", sinks=sinks)
    with stand_ins() as calls:
        assert_matches(run(inputs, window=window), exact(inputs, window=window))
    assert calls[kernel] == 1


@pytest.mark.parametrize(("window", "heads"), [(None, 4), (None, 1), (40, 4)])
def test_long_documents_of_packed_rows_go_to_cudnn_in_few_lengths(monkeypatch, window, heads):
    monkeypatch.setattr(varlen, "_CUDNN_GRAIN", 16)
    lengths = torch.tensor([[3, 50, 5, 32], [47, 15, 27, 1]])
    inputs, pairs = packed(90, 0, batch=2, heads=heads, kv_heads=min(heads, 2), sinks=True), []
    inputs["doc_ids"] = torch.stack([torch.arange(4).repeat_interleave(x) for x in lengths])
    expected = exact(inputs, window=window)
    spy = mock.patch.object(varlen, "_cudnn_forward", wraps=varlen._cudnn_forward)
    with stand_ins() as calls, spy as cudnn:
        function = attended(inputs["doc_ids"], pairs=pairs)
        assert_matches(run(inputs, function, window=window), expected)
    taken = [call.args[1].shape[2] for call in cudnn.call_args_list]
    assert taken == ([] if window else [48, 32, 32, 16])
    assert (calls[cudnn_backward], calls[flash_backward]) == (len(taken), 1)
    assert (pairs[0] == visible_pairs(inputs["doc_ids"], window)).all()


def check_ring():
    group = dist.group.WORLD
    for method, (seed, documents) in itertools.product(METHODS, enumerate((0, 1, 2, 9, 120))):
        inputs = packed(120, documents, batch=1 + seed % 3, heads=6, kv_heads=3, seed=seed)
        expected, pairs = shard(exact(inputs)), []
        with stand_ins() as calls:
            function = attended(inputs["doc_ids"], group, pairs, method)
            assert_matches(run(shard(inputs), function), expected)
        with stand_ins(), mock.patch.object(varlen, "_CUDNN_GRAIN", 8):
            assert_matches(run(shard(inputs), function), expected)
        dist.all_reduce(pairs[0])
        assert (pairs[0] == visible_pairs(inputs["doc_ids"])).all()
        if documents == 0:  # all-gather cuts each prefix in two, but for the first chunk's
            blocks = {"ring": 3, "all_gather": 3 + (group.rank() > 0), "all_to_all": 1}[method]
            assert calls == {cudnn_forward: blocks, cudnn_backward: blocks}
        if documents == 120:  # no document reaches another rank, so no hop runs a kernel
            blocks = 2 if method == "all_gather" else 1
            assert calls == {flash_forward: blocks, flash_backward: blocks}


def test_ring():
    on_ranks(3, check_ring)


def check_every_window():
    chunk, group = 3, dist.group.WORLD
    n, heads = 2 * chunk * group.size(), {"heads": 4, "kv_heads": group.size()}
    cases = itertools.product(range(1, n + 1), METHODS, (0, 2))
    with stand_ins(), mock.patch.object(bands, "_fallback", wraps=bands._fallback) as fallback:
        for window, method, documents in cases:
            if method != "ring" and window % 5 != documents:  # they have no gaps to cut around
                continue
            inputs, pairs = (
                packed(n, documents, batch=2, sinks=window % 2, seed=window, **heads),
                [],
            )
            fallback.reset_mock()
            assert_ring_matches(inputs, attended(inputs["doc_ids"], group, pairs, method), window)
            if window <= 2 * chunk + 1 or method != "ring":
                fallback.assert_not_called()
                dist.all_reduce(pairs[0])
                extra = pairs[0] - visible_pairs(inputs["doc_ids"], window)
                assert (extra >= 0 if documents and method == "ring" else extra == 0).all()


@pytest.mark.parametrize("size", [2, 4])
def test_every_window_in_a_ring(size):
    """Up to the length of a shard, the stock kernels do all the work."""
    on_ranks(size, check_every_window)
