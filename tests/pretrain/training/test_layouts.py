"""Every layout against one process, on real ranks, with the gates far from their first values."""

import functools
import math
import resource
from unittest import mock

import pytest
import torch

from data_prep.prepare import prepare
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_paths
from pretrain.hf.loading import load_model
from pretrain.runs.loading import load_config
from tests.kernels.stock.test_varlen import stand_ins
from tests.pretrain import small_runs
from tests.pretrain.small_runs import (
    HYBRID,
    PENALTY,
    USER_ENCODING,
    USER_MIXING,
    assert_same_curve,
    assert_same_state,
    in_layout,
    new_trainer,
    small_config,
)

MODELS = [
    ("model.encoding=alibi+qdecay", "model.local_mixing=kv_shift", *PENALTY),
    ("model.encoding=fox+qdecay", "model.decay.protected=4"),
    ("model.encoding=rope+gape", "model.decay.protected=50", *PENALTY),  # more than a ring's chunk
    (f"model.encoding={USER_ENCODING}", f"model.local_mixing={USER_MIXING}"),
    (*HYBRID, "model.local_mixing=conv", *PENALTY),
]
TWELVE_HEADS = ("model.heads=12", "model.kv_heads=4", "train.z_loss=1e-2")
BALANCED = "model.slope_order=balanced"


def configs(data, folder, *overrides):
    """Between them, they have tied and untied embeddings, with and without biases."""
    return [
        small_config(
            data, folder / str(index), *keys, *TWELVE_HEADS, BALANCED,
            f"model.tie_embeddings={index < 2}", f"model.qkv_bias={index % 2 == 1}", *overrides,
        )
        for index, keys in enumerate(MODELS)
    ]  # fmt: skip


def metrics_of(config):
    """Adam's ε is raised, or it would turn the rounding of a gradient near 0 into a whole step."""
    adamw = functools.partialmethod(torch.optim.AdamW.__init__, eps=1e-5)
    with mock.patch.object(torch.optim.AdamW, "__init__", adamw):
        return small_runs.metrics_of(config)


def layout_keys(layout):
    return [word if "." in word else f"parallel.{word}" for word in layout.split()]


@pytest.fixture(scope="module")
def one_process(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    results = in_layout(metrics_of, configs(data, folder, "attention.backend=reference"))
    assert {"validation_loss", "z_loss", "gates/layer_1/head_11/off"} < results[0][-1].keys()
    assert results[0][0]["reach_penalty"] > 0.01 and results[3][0]["encoding_loss"] > 0.01
    return results


@pytest.mark.parametrize(
    "layout",
    [
        "zero=2 train.micro_batch=1 train.recompute=true",
        "tensor=4",
        "context=2",
        "data=2",
        "pipeline=2",
        "tensor=2 context=2 train.recompute=keep_attention",
        "data=2 tensor=2 zero=3 train.micro_batch=1",
        "context=2 zero=3 train.recompute=true",
        "data=2 pipeline=2 train.recompute=keep_attention",
        "pipeline=2 tensor=2 context=2",
    ],
)
def test_layout_matches_one_process(data, tmp_path, one_process, layout):
    runs = configs(data, tmp_path, *layout_keys(layout))
    if "context" in layout:  # between them: rate, exposure, clock, a window, sinks and mixing
        for method in ("all_gather", "all_to_all"):
            keys = layout_keys(f"{layout} context_method={method}")
            runs += configs(data, tmp_path / method, *keys)[2::2]
    results = in_layout(metrics_of, runs)
    split = {f"imbalance/{name}" for name in ("tensor", "context") if f"{name}=" in layout}
    for run, found in zip(runs, results, strict=True):
        assert_same_curve(found, one_process[int(run.run_dir.name)])
        assert {name for name in found[0] if name.startswith("imbalance/")} == split


def test_tensor_parallelism_where_zero_pads_its_partitions(data, tmp_path):
    """One layer's gates, of 4 and 2 heads, are an odd number of pairs of values."""

    def curves(*layouts):
        keys = ["model.encoding=rope+gape", "model.layers=1", "model.heads=4", "model.kv_heads=2"]
        runs = [small_config(data, tmp_path / x, *keys, *layout_keys(x)) for x in layouts]
        return in_layout(metrics_of, runs)

    (expected,) = curves("data=1")
    for found in curves("tensor=2 data=2 zero=1", "tensor=2 data=2 zero=2"):
        assert_same_curve(found, expected)


@pytest.mark.parametrize(
    "layout", ["tensor=2 context=2 zero=2", "pipeline=2 tensor=2", "data=2 zero=3"]
)
def test_bfloat16_follows_float32(data, tmp_path, one_process, layout):
    keys = layout_keys(f"{layout} train.micro_batch=1 train.dtype=bfloat16")
    for found, expected in zip(
        in_layout(metrics_of, configs(data, tmp_path, *keys)), one_process, strict=True
    ):
        assert [row["loss"] for row in found] == pytest.approx(
            [row["loss"] for row in expected], rel=0.01
        )
        assert found[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.03)


@pytest.mark.parametrize("layout", ["zero=1", "data=2 zero=2", "context=2 zero=3"])
def test_in_bfloat16_the_gates_move_by_less_than_its_spacing(data, tmp_path, layout):
    """The mean rate over the mean gate is softplus(γ) / T, and γ is about 36."""
    keys = ["model.encoding=rope+gape", "model.layers=1", "train.dtype=bfloat16", "train.lr=1e-3"]
    keys += ["tracking.gates_every=1", "checkpoint.every=1", "checkpoint.keep=3"]
    config = small_config(data, tmp_path / "run", *keys, *layout_keys(layout))
    rows, name = in_layout(metrics_of, [config])[0], "model.layers.0.self_attn.encoding.strength"
    masters = [Checkpoint(x).read(name) for x in checkpoint_paths(config.run_dir)]
    assert 0 < (masters[1] - masters[0]).abs().max() < 0.01
    for row, master in zip(rows[1:], masters, strict=False):
        for head, strength in enumerate(master.tolist()):
            gates = f"gates/layer_0/head_{head}"
            assert 160 * row[f"{gates}/rate"] / row[f"{gates}/mean"] == pytest.approx(
                strength, 1e-6
            )
    model = load_model(str(config.run_dir))[0].cpu()
    assert model.dtype == torch.bfloat16 and torch.equal(model.get_parameter(name), masters[-1])


@pytest.mark.parametrize(
    "layout",
    [
        "data=2",
        "tensor=2 context=2 zero=2 train.dtype=bfloat16",
        "data=2 pipeline=2 model.tie_embeddings=true train.dtype=bfloat16",
        "data=2 zero=3 train.dtype=bfloat16 model.width=384",
    ],
)
def test_resume_is_bit_exact(data, tmp_path, layout):
    keys = ["model.encoding=fox+qdecay", "train.steps=4", *layout_keys(layout)]
    runs = [
        small_config(data, tmp_path / "whole", *keys),
        small_config(data, tmp_path / "broken", *keys, "train.stop_after=2"),
        small_config(data, tmp_path / "broken", *keys),
    ]
    whole, half, resumed = in_layout(metrics_of, runs)
    assert len(half) == 2
    assert_same_curve(resumed, whole, limit=0)
    assert_same_state(tmp_path / "whole", tmp_path / "broken")


def test_a_pipeline_with_middle_stages_and_all_other_kinds(data, tmp_path):
    def curve(name, layout):
        keys = ["model.layers=4", "model.tie_embeddings=true", *layout_keys(layout)]
        return in_layout(metrics_of, [small_config(data, tmp_path / name, *keys)])[0]

    curve("parallel", "pipeline=4 train.stop_after=1")
    assert_same_curve(curve("parallel", "pipeline=2 data=2 tensor=2"), curve("one", ""))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_the_gates_train_when_a_stage_has_none(data, tmp_path, dtype):
    def curve(layout):
        keys = [*HYBRID, "train.only_gates=true", f"train.dtype={dtype}", "train.micro_batch=1"]
        config = small_config(data, tmp_path / layout, *keys, *layout_keys(layout))
        return in_layout(metrics_of, [config])[0]

    assert_same_curve(curve("pipeline=2"), curve("zero=1"))


def test_resume_in_other_layouts(data, tmp_path, one_process):
    for step, layout in enumerate(["tensor=2 data=2", "pipeline=2", "context=2 zero=3"], 1):
        keys = [*layout_keys(layout), f"train.stop_after={step}"]
        results = in_layout(metrics_of, configs(data, tmp_path, *keys))
    for found, expected in zip(results, one_process, strict=True):
        assert_same_curve(found, expected)


def test_resume_by_other_context_methods_in_two_replicas(data, tmp_path, one_process):
    runs = [
        configs(data, tmp_path, *layout_keys(f"data=2 context=2 context_method={method}"), stop)[-1]
        for method, stop in (
            ("all_to_all", "train.stop_after=1"),
            ("all_gather", "train.stop_after=2"),
            ("ring", "train.stop_after=3"),
        )
    ]
    assert_same_curve(in_layout(metrics_of, runs)[-1], one_process[-1])


def poisoned_step(config):
    from pretrain.training.state import copy_pieces

    trainer = new_trainer(config)
    trainer.train_step()
    before = copy_pieces(trainer)
    weight = trainer.model.attention_layers()[0].qkv.weight
    hook = weight.register_hook(lambda g: g * math.nan if torch.distributed.get_rank() == 1 else g)
    skipped = trainer.train_step()
    hook.remove()
    unchanged = all(
        torch.equal(a[1], b[1]) for a, b in zip(before, copy_pieces(trainer), strict=True)
    )
    return skipped.grad_norm, unchanged, trainer.train_step().grad_norm, trainer.optimizer_steps


def test_a_nan_on_one_rank_skips_the_step_everywhere(data, tmp_path):
    runs = [
        small_config(data, tmp_path, *layout_keys(layout), f"train.dtype={dtype}")
        for layout in ("tensor=2 zero=1", "tensor=2 zero=2", "data=2 zero=3", "pipeline=2")
        for dtype in ("float32", "bfloat16")
    ]
    for skipped, unchanged, following, optimizer_steps in in_layout(poisoned_step, runs):
        assert (skipped, unchanged, optimizer_steps) == (math.inf, True, 2)
        assert 0 < following < math.inf


def reductions_before_the_last_gradient(config):
    trainer, events = new_trainer(config), []
    optimizer = trainer.engine.optimizer
    average = optimizer.average_tensor
    optimizer.average_tensor = lambda *x: (events.append("reduction"), average(*x))[1]
    trainer.model.embedding.weight.register_hook(lambda _: events.append("last gradient"))
    trainer.train_step()
    return events.index("last gradient")


def test_gradients_are_reduced_during_the_backward_pass(data, tmp_path):
    config = small_config(data, tmp_path, "parallel.data=2")
    assert in_layout(reductions_before_the_last_gradient, [config])[0] >= 2


def test_compiled_matches_eager(data, tmp_path):
    keys = ["model.encoding=rope+gape", "model.layers=1", "model.local_mixing=kv_shift", *PENALTY]
    keys += ["model.decay.protected=4"]
    runs = [
        small_config(data, tmp_path / x, *keys, f"train.compile={x}") for x in ("true", "false")
    ]
    assert_same_curve(*in_layout(metrics_of, runs))


def metrics_and_stock_kernel_calls(config):
    with stand_ins() as calls:
        return metrics_of(config), calls.total()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins are for the CPU")
def test_rope_trains_through_the_stock_kernels_on_the_loaders_boundaries(data, tmp_path):
    keys = ["model.encoding=rope", "train.micro_batch=2", "train.steps=2"]
    exact = small_config(data, tmp_path / "exact", *keys, "attention.backend=reference")
    runs = [
        small_config(data, tmp_path / x, *keys, *layout_keys(f"context=2 context_method={x}"))
        for x in ("ring", "all_gather", "all_to_all")
    ]
    (expected,) = in_layout(metrics_of, [exact])
    for found, calls in in_layout(metrics_and_stock_kernel_calls, runs):
        assert calls >= 16  # 2 steps × 2 micro-batches × 2 layers × 2 passes
        assert_same_curve(found, expected)


def long_step(config):
    result = new_trainer(config).train_step()
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    return result, peak.item()


def test_tiny_steps_on_one_document_of_65536_tokens(tmp_path):
    (tmp_path / "long.txt").write_text("0123456789abcdef" * 4096)
    prepare([tmp_path / "long.txt"], tmp_path / "data", workers=1)
    keys = ["train.seq_len=65536", "train.global_batch=1", "parallel.context=2"]
    config = load_config("tiny", [*keys, f"data.path={tmp_path}/data", f"run_dir={tmp_path}/run"])
    ((result, peak_bytes),) = in_layout(long_step, [config])
    assert result.loss == pytest.approx(math.log(257), rel=0.1)
    assert 0 < result.grad_norm < math.inf
    assert peak_bytes < 4e9
