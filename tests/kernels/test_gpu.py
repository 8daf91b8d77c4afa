"""The GPU backends in bfloat16, at full size and over NCCL.

With no GPU, the same bodies run small: in Triton's interpreter, over gloo, and on stand-ins for
torch's CUDA kernels. The other tests here also run Triton on a GPU if there is one.
"""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist

from decay_attention import attention, choose_backend, ring_attention
from decay_attention.context.method_table import METHODS
from tests.devices import on_devices
from tests.kernels.cases import DECAYS, assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import assert_ring_matches
from tests.kernels.stock.test_varlen import attended, packed, stand_ins
from tests.ranks import on_ranks

PAIRINGS = [*(("triton", decay) for decay in DECAYS), ("auto", "none"), ("flash", "none")]


def each_pairing(*cases):
    return [(*pairing, *case) for pairing in PAIRINGS for case in cases]


def moved(inputs, device):
    return {name: x.to(device) for name, x in inputs.items()}


def inputs_for(backend, n, d=64, **layout):
    if backend == "flash":
        pytest.importorskip("flash_attn")
    return make_inputs(n, d=d, **layout, dtype=torch.bfloat16)


def stock_kernels(device):
    return stand_ins() if device == "cpu" else contextlib.nullcontext()


@on_devices(
    "backend decay d n documents window sinks",
    cpu=[("triton", "all", 64, 70, 3, 33, True), ("auto", "none", 64, 70, 0, None, False)],
    cuda=each_pairing(
        *((d, *row, None, False) for d in (64, 128) for row in ((1000, 3), (8500, 0))),
        *((64, 8500, *row, True) for row in ((0, None), (0, 1), (3, 129), (0, 3000))),
    ),
)
def test_bfloat16_matches_float64(device, backend, decay, d, n, documents, window, sinks):
    inputs = moved(inputs_for(backend, n, d, decay=decay, documents=documents, sinks=sinks), device)
    assert_matches(run(inputs, window=window, backend=backend), exact(inputs, window=window), 2e-2)


@contextlib.contextmanager
def refusing_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_devices(
    "backend decay n window",
    cpu=[("triton", "gape", 40, 20)],
    cuda=each_pairing((1000, None), (8500, None), (8500, 2000)),
)
def test_the_host_never_waits(device, backend, decay, n, window):
    layout = {"documents": 3, "sinks": window is not None}
    inputs = moved(inputs_for(backend, n, decay=decay, **layout), device)
    d_out, q = inputs.pop("d_out"), inputs["q"].requires_grad_()
    out = attention(**inputs, window=window, backend=backend)  # compiling may wait
    (first,) = torch.autograd.grad(out, q, d_out)
    with refusing_waits() if device == "cuda" else contextlib.nullcontext():
        out, stats = attention(**inputs, window=window, backend=backend, return_stats=True)
        (second,) = torch.autograd.grad(out, q, d_out)
    assert stats.pairs.min() >= n
    assert_matches({"q": second}, {"q": first}, 2e-2)


@on_devices(
    "n documents d window sinks",
    cpu=[(50, 0, 64, None, False), (50, 5, 64, 17, True)],
    cuda=[  # one document goes to cuDNN, several to FlashAttention, and long ones to both
        (*row, d, *options)
        for row, d in itertools.product(((1000, 0), (1000, 5), (8000, 3)), (64, 128))
        for options in ((None, False), (None, True), (129, True))
    ],
)
def test_torchs_own_kernels_match_float64(device, n, documents, d, window, sinks):
    on_host = packed(n, documents, batch=2, d=d, sinks=sinks, dtype=torch.bfloat16)
    inputs = moved(on_host, device)
    with stock_kernels(device):
        assert choose_backend(inputs["q"], decay=False, packed=True, bounded=True) == "varlen"
        found = run(inputs, attended(on_host["doc_ids"]), window=window)
    assert_matches(found, exact(inputs, window=window), 2e-2)


def run_each_method(device, inputs, backend, window):
    if device == "cuda":
        torch.cuda.set_device(dist.get_rank())
    group = dist.new_group(backend=dist.get_default_backend_for_device(device))
    for method in METHODS:
        options = {"group": group, "backend": backend, "method": method}
        assert_ring_matches(moved(inputs, device), ring_attention, window, 2e-2, **options)
        if backend == "auto":  # and as the trainer calls it, with the documents' boundaries
            for doc_ids in (inputs["doc_ids"], 0 * inputs["doc_ids"]):
                function, ids = attended(doc_ids, group, method=method), {"doc_ids": doc_ids}
                with stock_kernels(device):
                    assert_ring_matches(moved(inputs | ids, device), function, window, 2e-2)


@on_devices(
    "backend decay n window",
    cpu=[("auto", "none", 64, 20)],
    cuda=each_pairing((2048, None), (2048, 200), (2048, 1100)),
)
def test_every_method_across_ranks(device, backend, decay, n, window):
    ranks = 2 if device == "cpu" else min(4, torch.cuda.device_count() // 2 * 2)
    if not ranks:
        pytest.skip("needs two CUDA devices")
    layout = {"heads": 8, "kv_heads": 4, "documents": 2, "sinks": window is not None}
    inputs = inputs_for(backend, n, decay=decay, **layout)
    on_ranks(ranks, run_each_method, device, inputs, backend, window)
