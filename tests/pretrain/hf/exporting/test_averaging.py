import json
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.manifest import MANIFEST, write_manifest
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.cli.main import main
from pretrain.errors import UserError
from pretrain.hf.exporting import averaging, comparison
from pretrain.hf.exporting.bundle import imported_sources
from pretrain.hf.exporting.export import export
from pretrain.hf.loading import load_model
from pretrain.hf.rescaling import Rescaling
from tests.pretrain.small_runs import in_layout, metrics_of, small_config

STEPS = [4, 6, 7]


@pytest.fixture(scope="module")
def run(data, unbroken, tmp_path_factory):
    """Steps 4 and 6 are from a ring in bfloat16, and 7 from tensor parallelism in float32."""
    folder = shutil.copytree(unbroken, tmp_path_factory.mktemp("averaging") / "run")
    keys = ["parallel.tensor=2", "train.dtype=float32", "train.steps=7", "checkpoint.keep=3"]
    in_layout(metrics_of, [small_config(data, folder, *keys)])
    return folder


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def test_an_average_is_the_mean_of_single_exports(run, tmp_path, capsys):
    for step in STEPS:
        export(run, tmp_path / str(step), step=step, dtype="float32", check=False)
    singles = [weights(tmp_path / str(step)) for step in STEPS]
    words = ["export", "--step", "5", "--step", "7,4,6", str(run), "--shard-size", "60kB"]
    assert main([*words, "--out", str(tmp_path / "mean")]) == 0
    assert "the mean of steps 4, 6 and 7" in capsys.readouterr().out

    found = weights(tmp_path / "mean")
    assert found.keys() == singles[0].keys()
    assert any(".encoding." in name for name in found)
    for name, values in found.items():
        assert torch.equal(values, (sum(x[name].double() for x in singles) / 3).float()), name
        assert not torch.equal(values, singles[-1][name]), name
    assert len({(tmp_path / x / "config.json").read_text() for x in ("7", "mean")}) == 1
    card = (tmp_path / "mean" / "README.md").read_text()
    assert "the mean of those at steps 4, 6 and 7" in card
    assert "differ from the checkpoint's" not in card

    # The run's own cache goes on standing for single steps.
    for source, expected in ((tmp_path / "mean", found), (run, singles[-1])):
        norm = load_model(str(source))[0].model.norm.weight.cpu()
        assert torch.equal(norm, expected["model.norm.weight"])


def test_the_exports_code_is_imported_once_for_all_steps(run, tmp_path):
    with mock.patch.object(comparison, "imported_sources", wraps=imported_sources) as imports:
        export(run, tmp_path / "mean", step=STEPS)
    assert imports.call_count == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_fails_if_a_step_is_left_out(run, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(
        "pretrain.hf.exporting.export.read_mean",
        lambda steps, name: averaging.read_mean(steps[-2:], name),
    )
    with pytest.raises(UserError, match="is not the mean of the steps'"):
        export(run, tmp_path / "out", step=STEPS, dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_the_check_fails_if_an_older_step_is_misread(run, tmp_path, monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda x, name: read(x, name) * (1 + (x.step == 4)))
    with pytest.raises(UserError, match="step-00000004 differs from the trainer's model"):
        export(run, tmp_path / "out", step=STEPS)
    assert not list(tmp_path.iterdir())


class Step:
    def __init__(self, values):
        self.values = values

    def names(self):
        return ["w"]

    def shape(self, name):
        return self.values.shape

    def read(self, name):
        return self.values.clone()


@settings(max_examples=40)
@given(
    steps=st.integers(2, 9),
    scale=st.sampled_from([1e-30, 1e-6, 1, 1e3]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_true_mean_passes_and_a_frozen_weight_keeps_its_bits(
    tmp_path, monkeypatch, steps, scale, dtype
):
    monkeypatch.setattr(averaging, "_CHUNK", 64)
    values = scale * torch.randn(steps, 3, 50, generator=torch.Generator().manual_seed(steps))
    values[:, 0] = values[0, 0].clone()
    values[:, 1] -= values[:, 1].mean(0)
    mean = averaging.read_mean([Step(x) for x in values], "w")
    assert torch.equal(mean[0], values[0, 0])
    torch.testing.assert_close(mean, values.double().mean(0).float(), rtol=2e-7, atol=1e-15 * scale)
    save_file({"w": mean.to(dtype)}, tmp_path / "model.safetensors")
    averaging.check_mean(tmp_path, [Step(x) for x in values])


@pytest.mark.parametrize(
    ("inside", "steps", "message"),
    [
        ("", "4,5", "has not kept step 5; choose one of 4, 6, 7"),
        ("", "4,6,4", "names step 4 more than once"),
        ("checkpoints/step-00000004", "4,6", "is step 4, not 6; name its run"),
    ],
)
def test_a_missing_or_repeated_step_is_refused(run, tmp_path, capsys, inside, steps, message):
    assert main(["export", str(run / inside), "--step", steps, "--out", str(tmp_path / "a")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_steps_of_different_models_are_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    older = checkpoint_path(copy, 4)
    manifest = json.loads((older / MANIFEST).read_bytes())
    del manifest["crc32"]

    def change(**sizes):
        write_manifest(older, manifest | {"architecture": manifest["architecture"] | sizes})

    change(encoding="fox")
    with pytest.raises(UserError, match=r"with step 7: model\.encoding is fox and alibi\+qdecay"):
        export(copy, tmp_path / "out", step=STEPS)
    change(length_scale="length")
    with pytest.raises(UserError, match=r"length_scale is length and reach.*--length-scale"):
        export(copy, tmp_path / "out", step=STEPS)
    assert export(copy, tmp_path / "out", step=STEPS, rescaling=Rescaling("reach")).step == 7
