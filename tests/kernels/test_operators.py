"""Attention as a `torch.library` operator: compiled, checked, under autocast, and kept."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from decay_attention import attention, interface, ring_attention
from decay_attention.arguments import Inputs, check_values
from decay_attention.context.boundaries import Boundaries
from decay_attention.context.method_table import METHODS
from decay_attention.cpu import backend as cpu_backend
from decay_attention.ring import attend as attend_in_trainer
from tests.kernels.cases import DECAYS, FAST, assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import shard
from tests.kernels.stock.test_flash import stand_in
from tests.kernels.stock.test_varlen import attended, packed, stand_ins
from tests.ranks import on_ranks

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins are for the CPU")


class Layer(torch.nn.Module):
    def __init__(self, function=attention):
        super().__init__()
        self.function = function

    def forward(self, q, **others):
        return self.function(q=2 * q / 2, **others) + 0


def compiled(function=attention, compiler="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(Layer(function), fullgraph=True, backend=compiler, **options)


@pytest.mark.parametrize("backend", ["auto", "reference", *FAST])
@pytest.mark.parametrize(("decay", "window"), [("none", None), ("gape", 9), ("all", None)])
def test_compiles_whole(backend, decay, window):
    inputs = make_inputs(70, decay=decay, documents=2, padding=0.1, sinks=window is not None)
    found = run(inputs, compiled(), window=window, backend=backend)
    assert_matches(found, exact(inputs, window=window))


def test_compiles_with_inductor_which_checks_the_results_strides():
    inputs = make_inputs(70, batch=2, documents=2, sinks=True)
    inputs["v"] = inputs["v"].transpose(0, 2).contiguous().transpose(0, 2)
    assert_matches(run(inputs, compiled(compiler="inductor")), exact(inputs))


@pytest.mark.parametrize("windows", [(None, None), (9, 200)])
def test_another_length_or_window_compiles_nothing(windows):
    layer = compiled(dynamic=True)
    for n, window, stance in zip((70, 90), windows, ("default", "fail_on_recompile"), strict=True):
        inputs = make_inputs(n, heads=4, kv_heads=2, documents=2)
        with torch.compiler.set_stance(stance):
            assert_matches(run(inputs, layer, window=window), exact(inputs, window=window))


@pytest.mark.parametrize("options", [{"return_stats": True}, {}, {"window": 9}])
def test_stats_and_decoding_steps_compile(options):
    inputs = make_inputs(70, m=1, **{"padding": 0.2, "sinks": True} if "window" in options else {})
    del inputs["d_out"]
    torch.compiler.reset()
    found = torch.compile(attention, fullgraph=True, backend="aot_eager")(**inputs, **options)
    torch.testing.assert_close(found, attention(**inputs, **options))


@on_the_cpu
def test_the_stock_kernels_compile(monkeypatch):
    inputs = packed(70, 3)
    expected = exact(inputs)
    with stand_in():
        assert_matches(run(inputs, compiled(), backend="flash"), expected)
    with stand_ins() as calls:
        assert_matches(run(inputs, compiled(attended(inputs["doc_ids"]))), expected)
    assert calls
    del inputs["doc_ids"]
    expected = exact(inputs)
    monkeypatch.setattr(interface, "choose_backend", lambda *_, **__: "sdpa")
    assert_matches(run(inputs, compiled()), expected)


def test_forward_mode_is_refused_and_not_silently_zero():
    inputs = make_inputs(20)
    q, tangent = inputs.pop("q"), inputs.pop("d_out")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: attention(q, **inputs), (q,), (tangent,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attention(forward_ad.make_dual(q, tangent), **inputs)


def test_the_interpreter_may_be_chosen_after_the_import():
    """The benchmark does so, as a user's program may."""
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    tool = Path(__file__).parents[2] / "tools" / "bench_attention.py"
    options = "--sections schedule --length 32 --heads 1 --head-size 16"
    command = [sys.executable, tool, *options.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "| fox        | 32 " in done.stdout.split("schedule:")[1]


def test_bad_values_are_refused_when_compiled_too():
    inputs = make_inputs(20)
    inputs["rate"][0, 0, 3] = -1
    with pytest.raises(ValueError, match="rate must not be negative"):
        run(inputs, compiled())


@pytest.mark.parametrize("name", ["rate", "exposure", "clock"])
def test_on_another_device_bad_values_are_asserted_there(name, monkeypatch):
    inputs = make_inputs(20)
    tensors = Inputs(*map(inputs.get, Inputs._fields))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("read on the host"))
    check_values(tensors)
    inputs[name][0, 0, 3] = -1e9
    with pytest.raises(RuntimeError, match=f"{name} must n"):
        check_values(tensors)


def check_compiled_ring():
    inputs = make_inputs(80, kv_heads=2, decay="gape", documents=2)
    for method, group in zip(METHODS, (dist.new_group(), None, None), strict=True):
        layer = compiled(functools.partial(ring_attention, group=group, method=method))
        assert_matches(run(shard(inputs), layer), shard(exact(inputs)))
        check_kept(shard(inputs), compiled, ring=dist.group.WORLD, method=method)
    del inputs["d_out"]
    options = {"window": 25, "sinks": torch.ones(2), "return_stats": True}
    call = functools.partial(ring_attention, **shard(inputs), **options)
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(), call())


def test_a_ring_compiles_whole():
    on_ranks(2, check_compiled_ring)


def opcheck(inputs, backend, boundaries=(None, None), window=None):
    d_out = inputs.pop("d_out")
    tensors = [inputs.get(name) for name in Inputs._fields]
    rest = (*boundaries, window, None, 1e-5, backend, None, "ring")
    results = torch.ops.decay_attention.forward(*tensors, *rest)[:3]
    torch.library.opcheck(torch.ops.decay_attention.backward, (d_out, *results, *tensors, *rest))
    for x in tensors:
        if x is not None and x.is_floating_point():
            x.requires_grad_()
    torch.library.opcheck(torch.ops.decay_attention.forward, (*tensors, *rest))


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(
    ("decay", "dtype", "window"), [("none", torch.float32, None), ("all", torch.float16, 9)]
)
def test_opcheck(backend, decay, dtype, window):
    inputs = make_inputs(40, m=30, decay=decay, documents=2, sinks=window is not None, dtype=dtype)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    opcheck({name: x.to(device) for name, x in inputs.items()}, backend, window=window)


@on_the_cpu
def test_opcheck_of_the_stock_kernels():
    with stand_in():
        opcheck(packed(40, 2, batch=2), "flash")
    inputs = packed(40, 2, batch=2, sinks=True)
    with stand_ins():
        opcheck(inputs, "varlen", Boundaries.of(inputs["doc_ids"], 0, 1), window=9)


@pytest.mark.parametrize("backend", ["reference", *FAST])
def test_autocast_takes_float32_q_and_k_with_a_bfloat16_v(backend):
    inputs = make_inputs(100, dtype=torch.bfloat16)
    mixed = inputs | {name: inputs[name].float() for name in "qk"}
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    results = run(mixed, torch.autocast(device, torch.bfloat16)(attention), backend=backend)
    assert [results[name].dtype for name in ("out", "q")] == [torch.bfloat16, torch.float32]
    assert_matches(results, run(inputs, backend=backend), 0)


def check_kept(inputs, wrap, **options):
    def attend(kept=None, **tensors):
        given = Inputs(*[tensors.get(x) for x in Inputs._fields])
        return attend_in_trainer(given, kept=kept, **options)

    expected = run(inputs, lambda **tensors: attend(**tensors).out)
    kept = attend(**inputs)
    assert kept.out.shape == inputs["q"].shape
    with mock.patch.object(cpu_backend, "forward", side_effect=AssertionError):
        found = run(inputs, wrap(lambda **tensors: attend(kept, **tensors).out))
        torch.testing.assert_close(attend(kept, **inputs), kept)
    assert_matches(found, expected, 0)


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("wrap", [Layer, compiled])
def test_a_kept_result_gets_its_backward_pass_with_no_forward_pass(decay, wrap):
    check_kept(make_inputs(100, decay=decay, documents=2, sinks=decay == "gape"), wrap)
