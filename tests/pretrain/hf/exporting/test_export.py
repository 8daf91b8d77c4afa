"""Exports against the trainer, loaded where this project cannot be imported."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.format import Checkpoint
from pretrain.data.batches import MicroBatch, pack
from pretrain.errors import UserError
from pretrain.hf.exporting.export import export
from pretrain.hf.loading import load_model
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import (
    ENCODINGS,
    HYBRID,
    PENALTY,
    USER_ENCODING,
    USER_MIXING,
    in_layout,
    metrics_of,
    run_to_end,
    small_config,
)

TEXT = "the ring passes keys, the gate sets a rate, and the clock never runs backwards. " * 3
VARIANTS = {name: [f"model.encoding={name}"] for name in ENCODINGS} | {
    "user": [f"model.encoding={USER_ENCODING}", "model.encoding_options.strength=3e-1"],
    "echo": ["model.encoding=rope", f"model.local_mixing={USER_MIXING}"],
    "penalised": ["model.encoding=fox+qdecay", "model.local_mixing=kv_shift", *PENALTY],
    "hybrid": [*HYBRID, "model.length_scale=reach", "model.local_mixing=conv", *PENALTY],
    "alibi": ["model.encoding=alibi", "model.slope_order=balanced"],
    "mistral": ["model.encoding=rope", "model.qk_norm=false", "model.layer_windows=24"],
    "llama": ["model.encoding=rope", "model.qk_norm=false", "model.tie_embeddings=true"],
    "tied": ["model.encoding=fox", "model.qk_norm=false", "model.tie_embeddings=true"],
}


def trained_logits(config):
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    tokens = torch.tensor([list(TEXT.encode())])
    positions = torch.arange(len(TEXT))[None]
    batch = MicroBatch(tokens, tokens, torch.zeros_like(tokens), positions, positions >= 0)
    (logits,) = run_to_end(config).forward_backward.evaluate([batch], logits=True)
    return gather_from_tensor_model_parallel_region(logits)[:, 0, :257]


@pytest.fixture(scope="module")
def exports(data, tmp_path_factory):
    """Trained with tensor parallelism, grouped-query heads and a padded vocabulary."""
    folder = tmp_path_factory.mktemp("exports")
    shared = ["parallel.tensor=2", "model.rope.base=500"]
    runs = [
        small_config(data, folder / "runs" / name, *shared, *keys)
        for name, keys in VARIANTS.items()
    ]
    logits = dict(zip(VARIANTS, in_layout(trained_logits, runs), strict=True))
    for name in VARIANTS:
        export(folder / "runs" / name, folder / name)
    return folder, logits


@pytest.mark.parametrize("major", ["4", "5"])
def test_exports_stand_alone(exports, tmp_path, major):
    folder, expected = exports
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    if major == "4":
        older = Path(sys.prefix, "transformers-4")
        assert older.is_dir(), "`make test` installs transformers 4 for this test"
        environment["PYTHONPATH"] = str(older)
    script = Path(__file__).with_name("standalone.py")
    arguments = [
        sys.executable,
        "-P",
        script,
        major,
        TEXT,
        tmp_path / "found",
        *(folder / x for x in VARIANTS),
    ]
    subprocess.run(arguments, env=environment, cwd=tmp_path, check=True)

    found = load_file(tmp_path / "found")
    for name, logits in expected.items():
        for way in ("whole", "cached", "padded"):
            assert (found[f"{name}/{way}"] - logits).abs().max() <= 1e-4, (name, way)


def test_every_encoding_changes_the_logits(exports):
    _, logits = exports
    for first in ENCODINGS:
        for second in set(ENCODINGS) - {first}:
            assert (logits[first] - logits[second]).abs().max() > 1e-2, (first, second)


def test_plain_rope_needs_no_remote_code(exports):
    folder, _ = exports
    for name, model_type in (("rope", "qwen3"), ("llama", "llama"), ("mistral", "mistral")):
        assert json.loads((folder / name / "config.json").read_text())["model_type"] == model_type
        assert not list((folder / name).glob("*.py"))


def test_an_export_holds_no_code_that_splits_a_sequence(exports):
    files = {x.stem: x.read_text() for x in (exports[0] / "hybrid").glob("*.py")}
    assert "interface" in files and not any(x.startswith(("context", "ring")) for x in files)
    assert [x for x, text in files.items() if "torch.distributed" in text] == []


def test_an_exports_own_code_runs_only_when_trusted(exports):
    with pytest.raises(UserError, match="--trust-remote-code"):
        load_model(str(exports[0] / "user"))


def test_bfloat16_cache_keeps_the_gates_exact(exports):
    model, _ = load_model(str(exports[0] / "fox+qdecay"))
    model, tokens = model.bfloat16().cpu(), torch.tensor([list(TEXT.encode())])
    with torch.no_grad():
        cache = model(tokens[:, :-1]).past_key_values
        last = model(tokens[:, -1:], past_key_values=cache).logits[0, -1]
        torch.testing.assert_close(last, model(tokens).logits[0, -1], atol=0.02, rtol=0.02)


def test_nothing_is_overwritten(exports, tmp_path):
    (tmp_path / "mine").write_text("keep")
    with pytest.raises(UserError, match="already exists"):
        export(exports[0] / "runs" / "nope", tmp_path)
    with pytest.raises(UserError, match="has no checkpoint"):
        export(tmp_path, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_loss_is_the_mean_over_each_documents_own_tokens(data, tmp_path):
    """Unequal ranks and micro-batches, and documents across ring shards, against transformers."""
    keys = [
        "parallel.data=2",
        "parallel.context=2",
        "train.micro_batch=1",
        "model.encoding=fox+qdecay",
    ]
    first, second = (
        small_config(data, tmp_path / "run", *keys, f"train.stop_after={x}") for x in (1, 2)
    )
    in_layout(metrics_of, [first])
    assert latest_checkpoint(first.run_dir).step == 1
    model = load_model(str(first.run_dir))[0].cpu()
    row = in_layout(metrics_of, [second])[0][1]

    batch = pack([preflight(second).mix.read(sequence) for sequence in range(4, 8)], 160)
    counts = (batch.targets >= 0).sum(1)
    assert len(set(counts.tolist())) > 1
    total = sum(
        torch.nn.functional.cross_entropy(
            model(tokens[docs == doc][None]).logits[0], targets[docs == doc], reduction="sum"
        )
        for tokens, targets, docs, *_ in zip(*batch, strict=True)
        for doc in docs.unique()
    )
    loss = total / counts.sum()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert row["grad_norm"] == pytest.approx(norm.item(), abs=1e-5)


def constants(config):
    return run_to_end(config).model.attention_layers()[1].encoding.phase


def test_bfloat16_keeps_an_encodings_constants_and_read_only_data_stays_behind(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    for path in (data / "tokenizer", *(data / "tokenizer").iterdir()):
        path.chmod(0o555)
    keys = [f"model.encoding={USER_ENCODING}", "train.dtype=bfloat16"]
    (expected,) = in_layout(constants, [small_config(data, tmp_path / "run", *keys)])
    export(tmp_path / "run", tmp_path / "out")
    written = [tmp_path / "out", *tmp_path.glob("out/*"), *tmp_path.glob("run/**/*")]
    assert all(path.stat().st_mode & stat.S_IWUSR for path in written)

    model, _ = load_model(str(tmp_path / "out"), trust_remote_code=True)
    found = model.model.layers[1].self_attn.encoding.phase.cpu()
    assert (model.dtype, found.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(found, expected)


def test_shards_hold_the_same_model_and_no_file_names_the_cluster(exports, tmp_path):
    folder, logits = exports
    export(folder / "runs" / "rope+gape", tmp_path / "out", shard_size=60_000)
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 3
    model = load_model(str(tmp_path / "out"))[0].cpu()
    found = model(torch.tensor([list(TEXT.encode())])).logits[0]
    torch.testing.assert_close(found, logits["rope+gape"], atol=1e-4, rtol=0)
    for path in (*tmp_path.glob("out/*"), *folder.glob("user/*")):
        assert not any(
            x.encode() in path.read_bytes() for x in (str(folder.parent), str(Path.cwd()))
        )
    assert "library_name" in (tmp_path / "out" / "README.md").read_text()


def test_an_export_that_differs_from_the_trainer_is_not_written(exports, tmp_path, monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *x: read(*x) * (1 + 0.1 * ("v_proj" in x[1])))
    with pytest.raises(UserError, match="differs from the trainer's model"):
        export(exports[0] / "runs" / "llama", tmp_path / "out")
    assert not list(tmp_path.iterdir())
