"""Muon: against torch's, and in every layout against one process."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.errors import UserError
from pretrain.planning import disk
from pretrain.planning.plan import make_plan
from pretrain.training.muon import orthogonalised
from pretrain.training.preflight import preflight
from tests.pretrain.attempts import KEYS, attempt
from tests.pretrain.small_runs import assert_same_curve, in_layout, metrics_of, small_config


def muon_config(data, run, keys=""):
    shared = "train.optimizer=muon train.steps=6 model.layers=3 model.qkv_bias=true"
    return small_config(data, run, *f"{shared} validation.sequences=0 {keys}".split())


@pytest.fixture(scope="module")
def one_process(data, tmp_path_factory):
    keys = "checkpoint.every=1 checkpoint.keep=6 train.clip=0"
    config = muon_config(data, tmp_path_factory.mktemp("muon"), keys)
    return config, in_layout(metrics_of, [config])[0]


@settings(max_examples=20)
@given(rows=st.integers(1, 40), columns=st.integers(1, 40), scale=st.sampled_from([1e-4, 1, 1e3]))
def test_newton_schulz_maps_each_singular_value_by_the_quintic(rows, columns, scale):
    generator = torch.Generator().manual_seed(0)
    matrix = scale * torch.randn(rows, columns, dtype=torch.float64, generator=generator)
    u, s, vh = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalised(matrix), 0.2 * max(rows, columns) ** 0.5 * u * s @ vh)


def test_a_step_is_that_of_torchs_muon(one_process, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so it stays in float32
    config, rows = one_process
    before, after = (Checkpoint(checkpoint_path(config.run_dir, step)) for step in (2, 3))
    matrices = after.names("momentum")
    assert len(matrices) == 3 * 7
    assert set(after.names("exp_avg_sq")) == set(after.names()) - set(matrices)
    for name in matrices:
        weight, momentum = before.read(name), before.read(name, "momentum")
        weight.grad = (after.read(name, "momentum") - 0.95 * momentum) / 0.05
        peer = torch.optim.Muon([weight], rows[2]["lr"], 0.1, adjust_lr_fn="match_rms_adamw")
        peer.state[weight]["momentum_buffer"] = momentum
        peer.step()
        step = after.read(name) - before.read(name)
        assert (weight - after.read(name)).norm() < 1e-3 * step.norm(), name


def test_a_run_goes_through_every_layout_and_follows_one_process(data, tmp_path, one_process):
    launches = (
        ["data=2 zero=1", "context=2 zero=2", "data=2 zero=3"],
        ["tensor=2 data=2 zero=2", "tensor=2 context=2 zero=3"],
        ["pipeline=3"],  # the middle stage has no matrix for AdamW
    )
    step = 0
    for layouts in launches:
        keys = [f"parallel.{x.replace(' ', ' parallel.')} train.clip=0" for x in layouts]
        legs = [f"{x} train.stop_after={n}" for n, x in enumerate(keys, step + 1)]
        found = in_layout(metrics_of, [muon_config(data, tmp_path, x) for x in legs])[-1]
        step += len(legs)
    config, expected = one_process
    assert_same_curve(found, expected)
    ours, theirs = latest_checkpoint(tmp_path), latest_checkpoint(config.run_dir)
    for name in theirs.names("momentum"):
        torch.testing.assert_close(ours.read(name), theirs.read(name), atol=1e-4, rtol=0)


def test_bfloat16_resumes_exactly_and_takes_the_planned_room(data, tmp_path):
    keys = "train.dtype=bfloat16 parallel.data=2 parallel.zero=1 model.width=128 train.steps=3"
    legs = (("whole", ""), ("broken", "train.stop_after=1"), ("broken", ""))
    runs = [muon_config(data, tmp_path / name, f"{keys} {more}") for name, more in legs]
    whole, _, resumed = in_layout(metrics_of, runs)
    assert_same_curve(resumed, whole, limit=0)
    assert whole[-1]["loss"] < whole[0]["loss"]
    files = latest_checkpoint(tmp_path / "whole").path.glob("*.safetensors")
    planned = disk.checkpoint(make_plan(runs[0]).model, runs[0]).size
    assert planned == pytest.approx(sum(x.stat().st_size for x in files), rel=0.05)


def test_the_state_of_another_optimizer_is_refused(data, unbroken, tmp_path):
    keys = [*KEYS, "train.optimizer=muon"]
    with pytest.raises(UserError, match="optimizer was adamw and is muon"):
        preflight(small_config(data, unbroken, *keys))
    keys += [f"init_from={unbroken}", "init.optimizer=true"]
    codes, log = attempt(small_config(data, tmp_path, *keys))
    assert codes == [2, 2]
    assert log.count("holds the state of another optimizer") == 1
