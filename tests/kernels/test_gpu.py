"""What only a GPU can show. The other tests here also run Triton on a GPU if there is one."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from decay_attention import attention, choose_backend, ring_attention
from decay_attention.context.method_table import METHODS
from tests.kernels.cases import DECAYS, assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import assert_ring_matches
from tests.kernels.stock.test_varlen import attended, packed
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu
needs_flash = pytest.mark.skipif(not importlib.util.find_spec("flash_attn"), reason="no flash-attn")
PAIRINGS = [
    *(("triton", decay) for decay in DECAYS),
    ("auto", "none"),
    pytest.param("flash", "none", marks=needs_flash),
]


def on_gpu(inputs):
    return {name: x.cuda() for name, x in inputs.items()}


@pytest.mark.parametrize(("backend", "decay"), PAIRINGS)
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(("n", "documents"), [(1000, 3), (8500, 0)])
def test_bfloat16_matches_float64(backend, decay, d, n, documents):
    inputs = on_gpu(make_inputs(n, d=d, decay=decay, documents=documents, dtype=torch.bfloat16))
    assert_matches(run(inputs, backend=backend), exact(inputs), 2e-2)


@pytest.mark.parametrize(("backend", "decay"), PAIRINGS)
@pytest.mark.parametrize(("window", "documents"), [(None, 0), (1, 0), (129, 3), (3000, 0)])
def test_windows_and_sinks_match_float64(backend, decay, window, documents):
    layout = {"documents": documents, "sinks": True}
    inputs = on_gpu(make_inputs(8500, d=64, decay=decay, **layout, dtype=torch.bfloat16))
    assert_matches(run(inputs, window=window, backend=backend), exact(inputs, window=window), 2e-2)


@pytest.mark.parametrize(("backend", "decay"), PAIRINGS)
@pytest.mark.parametrize(("n", "window"), [(1000, None), (8500, None), (8500, 2000)])
def test_the_host_never_waits(backend, decay, n, window):
    layout = {"documents": 3, "sinks": window is not None}
    inputs = on_gpu(make_inputs(n, d=64, decay=decay, **layout, dtype=torch.bfloat16))
    d_out = inputs.pop("d_out")
    inputs["q"].requires_grad_()
    attention(**inputs, window=window, backend=backend).backward(d_out)  # compiling may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        attention(**inputs, window=window, backend=backend, return_stats=True)[0].backward(d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("documents", [0, 5], ids=["cudnn", "flash"])
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(("window", "sinks"), [(None, False), (None, True), (129, True)])
def test_torchs_own_kernels_match_float64(documents, d, window, sinks):
    inputs = packed(1000, documents, batch=2, d=d, sinks=sinks, dtype=torch.bfloat16)
    assert choose_backend(inputs["q"].cuda(), decay=False, packed=True, bounded=True) == "varlen"
    found = run(on_gpu(inputs), attended(inputs["doc_ids"]), window=window)
    assert_matches(found, exact(on_gpu(inputs), window=window), 2e-2)


def run_over_nccl(inputs, backend, window):
    torch.cuda.set_device(dist.get_rank())
    group = dist.new_group(backend="nccl")
    for method in METHODS:
        options = {"group": group, "backend": backend, "method": method}
        assert_ring_matches(on_gpu(inputs), ring_attention, window, 2e-2, **options)
        if backend == "auto":  # and as the trainer calls it, with the documents' boundaries
            for doc_ids in (inputs["doc_ids"], 0 * inputs["doc_ids"]):
                function = attended(doc_ids, group, method=method)
                assert_ring_matches(on_gpu(inputs | {"doc_ids": doc_ids}), function, window, 2e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize(("backend", "decay"), PAIRINGS)
@pytest.mark.parametrize("window", [None, 200, 1100])
def test_every_method_over_nccl(backend, decay, window):
    layout = {"heads": 8, "kv_heads": 4, "documents": 2, "sinks": window is not None}
    inputs = make_inputs(2048, d=64, decay=decay, **layout, dtype=torch.bfloat16)
    on_ranks(min(4, torch.cuda.device_count() // 2 * 2), run_over_nccl, inputs, backend, window)
