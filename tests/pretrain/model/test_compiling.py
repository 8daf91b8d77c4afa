"""What the compiled graphs are given. The backend here only watches, so nothing is built."""

import collections
import functools

import pytest
import torch
from torch import nn

from pretrain.config.files import shipped
from pretrain.model.builtin_encodings import Gate
from pretrain.runs.loading import load_config
from tests.pretrain.small_runs import (
    HYBRID,
    USER_ENCODING,
    assert_same_curve,
    in_layout,
    metrics_of,
    new_trainer,
    small_config,
)


def watch_graphs():
    """Return a list that gets each call of a graph: the graph, and its misaligned parameters."""
    calls = []

    def backend(graph, _):
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]

        def run(*inputs):
            read = {x: y for x, y in zip(names, inputs, strict=True) if "parameters" in x}
            tensors = {x: y for x, y in read.items() if torch.is_tensor(y)}
            calls.append((graph, {x: y.data_ptr() % 16 for x, y in tensors.items()}))
            return graph(*inputs)

        return run

    torch.compile = functools.partial(torch.compile, backend=backend)
    torch._dynamo.config.recompile_limit = 1000  # one process builds many models
    torch._dynamo.config.accumulated_recompile_limit = 1000
    return calls


_watching = functools.cache(watch_graphs)


def _unfuse_swiglu():
    from megatron.core.fusions import fused_bias_swiglu

    # These got the real compiler when they were imported. They read no parameter.
    for name in ("swiglu", "swiglu_back"):
        function = getattr(fused_bias_swiglu, name)
        setattr(fused_bias_swiglu, name, getattr(function, "__wrapped__", function))


def addresses_in_a_step(config):
    """How many parameters ZeRO misaligns, and the calls of graphs that read any."""
    _unfuse_swiglu()
    calls = _watching()
    calls.clear()
    trainer = new_trainer(config)
    trainer.train_step()
    misaligned = sum(
        getattr(x, "ds_tensor", x).data_ptr() % 16 > 0 for x in trainer.model.parameters()
    )
    uses = collections.Counter(graph for graph, offsets in calls if offsets)
    return misaligned, [offsets for _, offsets in calls if offsets], sorted(uses.values())


def shapes_of_the_presets():
    """Widths are multiples of 8, so what lies where depends on the numbers of heads alone."""
    models = [load_config(preset).model for preset in shipped()]
    assert all(x.width % 8 == x.head_size % 8 == x.mlp_width % 8 == 0 for x in models)
    return sorted({(x.heads, x.kv_heads) for x in models})


def compiled_config(data, folder, *keys):
    small = ["model.head_size=8", "train.seq_len=16", "train.global_batch=2", "train.compile=true"]
    return small_config(data, folder, *small, "train.dtype=bfloat16", *keys)


def test_graphs_read_aligned_parameters_in_every_preset_and_zero_stage(data, tmp_path):
    shapes = [f"model.heads={x} model.kv_heads={y}" for x, y in shapes_of_the_presets()]
    cases = [f"{shape} model.encoding=rope+gape" for shape in shapes]
    odd = "model.heads=3 model.kv_heads=3 model.width=42 model.head_size=6"
    cases += [f"{odd} model.encoding={name}" for name in ("fox+qdecay", USER_ENCODING)]
    runs = [
        compiled_config(data, tmp_path, *case.split(), f"parallel.zero={zero}")
        for case in cases
        for zero in (1, 2, 3)
    ]
    for config, (misaligned, calls, uses) in zip(
        runs, in_layout(addresses_in_a_step, runs), strict=True
    ):
        assert misaligned or config.model.heads % 8 == 0
        assert not [name for offsets in calls for name, offset in offsets.items() if offset]
        # Each of two layers has two norms and an encoding, and a norm ends the model.
        assert uses == [2, 5], (config.model.encoding, config.parallel.zero)


def test_whole_layers_are_two_graphs_with_aligned_parameters(data, tmp_path):
    keys = ["model.width=42", "model.heads=3", "model.kv_heads=3", "model.qkv_bias=true"]
    config = compiled_config(data, tmp_path, *keys, "train.compile=layers")
    ((misaligned, calls, uses),) = in_layout(addresses_in_a_step, [config])
    assert misaligned
    assert not [name for offsets in calls for name, offset in offsets.items() if offset]
    assert uses == [1, 2, 2]  # the last norm, and each layer's halves


@pytest.mark.parametrize(
    ("keys", "on_gpu", "on_cpu"),
    [
        ([], "layers", False),
        (["parallel.tensor=2"], True, False),
        (["parallel.zero=3"], True, False),
        (["train.compile=false"], False, False),
        (["train.compile=true"], True, True),
    ],
)
def test_a_gpu_compiles_whole_layers_where_it_can(data, tmp_path, keys, on_gpu, on_cpu):
    config = small_config(data, tmp_path, *keys)
    assert (config.compile_mode("cuda"), config.compile_mode("cpu")) == (on_gpu, on_cpu)


def graphs_without_the_default_group(config):
    from pretrain.parallel import patches

    patches.default_to_the_tensor_group = lambda: None
    return addresses_in_a_step(config)[-1]


def test_megatrons_warning_still_cuts_a_graph(data, tmp_path):
    config = compiled_config(data, tmp_path, "train.compile=layers", "model.layers=1")
    assert len(in_layout(graphs_without_the_default_group, [config])[0]) > 3


def traced_metrics(config):
    """Both passes are traced as for a GPU, but no code is generated."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    _unfuse_swiglu()
    return metrics_of(config)


def metrics_if_all_is_compiled(config):
    torch.compile = functools.partial(torch.compile, backend="eager")
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    _unfuse_swiglu()
    return metrics_of(config)


def test_a_hybrid_with_recompute_and_a_late_penalty_never_falls_back_to_eager(data, tmp_path):
    """Each of its two kinds of layer takes five graphs, and Dynamo's own limit is eight."""
    keys = [*HYBRID, "train.compile=layers", "train.recompute=true", "train.seq_len=32"]
    keys += ["train.reach_penalty=0.3", "train.reach_penalty_start=0.5"]
    (rows,) = in_layout(metrics_if_all_is_compiled, [small_config(data, tmp_path, *keys)])
    assert "reach_penalty" not in rows[0] and rows[-1]["reach_penalty"] > 0


@pytest.mark.parametrize("split", ["tensor", "context"])
def test_whole_layers_match_eager_when_split_and_recomputed(data, tmp_path, split):
    keys = ["model.encoding=fox+qdecay", f"parallel.{split}=2", "train.recompute=keep_attention"]
    keys += ["validation.sequences=0", "model.local_mixing=conv", "train.reach_penalty=0.3"]
    runs = [
        small_config(data, tmp_path / x, *keys, f"train.compile={x}") for x in ("layers", "false")
    ]
    assert_same_curve(*in_layout(traced_metrics, runs))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gate_keeps_no_float32_copy_of_its_input(compiled):
    torch.manual_seed(0)
    gate = Gate(64, torch.randn(4))
    nn.init.normal_(gate.weight)
    gate.bfloat16()
    x, kept = torch.randn(50, 2, 64).bfloat16().requires_grad_(), []
    call = torch.compile(gate, backend="aot_eager_decomp_partition") if compiled else gate
    with torch.autograd.graph.saved_tensors_hooks(lambda y: kept.append(y) or y, lambda y: y):
        out = call(x.transpose(0, 1), slice(0, 4))
    assert max(y.nbytes for y in kept) == x.nbytes

    d_out = torch.randn(out.shape)
    found = torch.autograd.grad(out, (x, gate.weight, gate.bias), d_out)
    exact = [y.detach().double().requires_grad_() for y in (x, gate.weight, gate.bias)]
    expected = nn.functional.linear(*exact).permute(1, 2, 0)
    torch.testing.assert_close(out, expected.float())
    for ours, theirs in zip(found, torch.autograd.grad(expected, exact, d_out), strict=True):
        torch.testing.assert_close(ours, theirs.bfloat16())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "inductor"])
def test_a_float32_gate_on_bfloat16_inputs_is_as_near_to_float64_as_float32_is(compiled):
    torch.manual_seed(0)
    gate = Gate(64, torch.randn(4))
    nn.init.normal_(gate.weight)
    x, d_out = torch.randn(2, 50, 64).bfloat16().requires_grad_(), torch.randn(2, 4, 50)
    leaves = (x, gate.weight, gate.bias)

    def with_gradients(out):
        return out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype))

    def plain(dtype):
        return with_gradients(nn.functional.linear(*(y.to(dtype) for y in leaves)).mT)

    found = with_gradients((torch.compile(gate) if compiled else gate)(x, slice(0, 4)))
    for ours, single, exact in zip(found, plain(torch.float32), plain(torch.float64), strict=True):
        assert ours.dtype == single.dtype
        if ours.dtype == torch.bfloat16:  # of 6,400 values, one or two may round the other way
            assert (ours != exact).sum() <= 2
        else:
            assert (ours - exact).norm() <= 1.5 * (single - exact).norm()
