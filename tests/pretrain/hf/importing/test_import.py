"""Imports against transformers' own classes, through the trainer and back."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_prep.prepare import prepare
from pretrain.cli.main import main
from pretrain.data.batches import pack
from pretrain.errors import UserError
from pretrain.hf.exporting.export import export
from pretrain.hf.importing.import_model import import_model
from pretrain.hf.loading import load_model
from pretrain.training.preflight import preflight
from tests.hub import skip_without_the_hub
from tests.pretrain.decoding.tiny import build, byte_tokenizer
from tests.pretrain.small_runs import in_layout, metrics_of, small_config

SHORT = {"factor": 4.0, "original_max_position_embeddings": 32}
FACTORS = {x: [1 + n / 4 for n in range(8)] for x in ("short_factor", "long_factor")}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 16}
KINDS = ["full_attention", "sliding_attention"]
SOURCES = {
    "llama3": ("llama", {"rope_scaling": {"rope_type": "llama3", **SHORT, **BANDS}}),
    "linear": ("mistral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", **SHORT}, "head_dim": "default"}),
    # transformers 4 reads its original length only from the top level.
    "longrope": ("qwen3", {"rope_scaling": {"rope_type": "longrope", **SHORT, **FACTORS}} | SHORT),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "window": ("mistral", {"sliding_window": 16}),
    "nope layers": ("smollm3", {"no_rope_layer_interval": 2}),
    "windowed nope layers": ("smollm3", {"no_rope_layer_interval": 2, **WINDOWS}),
    "mistral's layers": ("mistral", {"sliding_window": 16, "layer_types": KINDS}),
    "windowed layers": ("qwen2", {"max_window_layers": 1, **WINDOWS}),
}


def saved(folder, kind, **changes):
    model = build(kind, max_position_embeddings=128, eos_token_id=256, **changes)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    if kind == "qwen2":  # with any other tokenizer it is exported as Llama
        tokenizer.backend_tokenizer.model.save(str(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def loss_of(model, config):
    """Of the run's first batch, one document at a time."""
    spec, total, count = preflight(config), 0, 0
    batch = pack([spec.mix.read(n) for n in spec.phase.sequences(1)], config.train.seq_len)
    for tokens, targets, docs, *_ in zip(*batch, strict=True):
        for own in (docs == doc for doc in docs.unique()):
            logits = model(tokens[own][None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets[own], reduction="sum")
            count += (targets[own] >= 0).sum()
    return (total / count).item()


@pytest.mark.quick
def test_each_family_has_its_own_loss_in_the_trainer_and_comes_back_whole(texts, tmp_path):
    models, configs = {}, []
    for name, (kind, changes) in SOURCES.items():
        models[name] = saved(tmp_path / name, kind, **changes)
        assert main(["import", str(tmp_path / name), "--out", f"{tmp_path}/{name}-in"]) == 0
        data = prepare(
            [texts], tmp_path / f"{name}-data", tokenizer=f"{tmp_path}/{name}-in/tokenizer"
        )
        keys = [
            f"init_from={tmp_path}/{name}-in",
            "train.lr=0",
            "train.steps=1",
            "parallel.tensor=2",
        ]
        configs.append(small_config(data.path, tmp_path / f"{name}-run", *keys, sized=False))
    expected = [loss_of(*pair) for pair in zip(models.values(), configs, strict=True)]
    found = [rows[0]["loss"] for rows in in_layout(metrics_of, configs)]
    assert found == pytest.approx(expected, abs=1e-4)

    tokens = torch.arange(100)[None]
    for name, model in models.items():
        export(tmp_path / f"{name}-run", tmp_path / f"{name}-out")
        out, is_stock = tmp_path / f"{name}-out", not name.endswith("layers")
        back = (
            AutoModelForCausalLM.from_pretrained(out) if is_stock else load_model(str(out))[0].cpu()
        )
        assert (type(back) is type(model)) == is_stock
        torch.testing.assert_close(back(tokens).logits, model(tokens).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gemma", {}, "model_type is 'gemma'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"mlp_bias": True}, "mlp.down_proj.bias is not zero"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, kind, changes, cause):
    saved(tmp_path / "source", kind, **changes)
    with pytest.raises(UserError, match=cause):
        import_model(str(tmp_path / "source"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_no_pickle_is_opened_and_no_code_is_run(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights"):
        import_model(str(tmp_path), tmp_path / "out")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "mine.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="names code of its own"):
        import_model(str(tmp_path), tmp_path / "out")


def test_a_stock_model_is_off_cudnn_only_while_it_runs(tmp_path):
    build("llama").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    model, seen = load_model(str(tmp_path))[0].cpu(), []
    is_on = torch.backends.cuda.cudnn_sdp_enabled
    model.model.layers[0].register_forward_pre_hook(lambda *_: seen.append(is_on()))
    tokens = torch.tensor([[1, 2, 3]])
    model.generate(tokens, max_new_tokens=1)
    model.base_model(tokens)
    with pytest.raises(IndexError):
        model(tokens + 10**6)
    assert seen == [False, False] and is_on()


def test_smollm2_survives_tensor_3_and_takes_gape(texts, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    skip_without_the_hub(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    import_model(name, tmp_path / "in")
    data = prepare([texts], tmp_path / "data", tokenizer=name).path
    keys = [f"init_from={tmp_path}/in", "train.seq_len=192", "train.global_batch=1"]
    keys += ["validation.sequences=0", "model.encoding=rope+gape", "model.gape.span=8192"]
    keys += ["train.only_gates=true", "train.steps=1"]
    gated = small_config(data, tmp_path / "gape", *keys, sized=False)
    same = [*keys[:4], "train.lr=0", "train.steps=1", "parallel.tensor=3"]
    plain = small_config(data, tmp_path / "plain", *same, sized=False)
    own = loss_of(model, plain)

    assert in_layout(metrics_of, [plain])[0][0]["loss"] == pytest.approx(own, abs=1e-4)
    export(plain.run_dir, tmp_path / "out")
    weights = load_file(tmp_path / "out" / "model.safetensors")
    assert all(torch.equal(x, weights[key]) for key, x in model.named_parameters())
    back, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(64)[None]
    assert torch.equal(back(tokens).logits, model(tokens).logits)

    (row,) = in_layout(metrics_of, [gated])[0]
    assert row["loss"] == pytest.approx(own, abs=0.01)
    assert row["grad_norm"] > 0
    shutil.rmtree(tmp_path)  # some 3 GB
