"""No model is changed on its way in or out: its weights, its RoPE and its settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from data_prep.errors import DataError
from data_prep.prepare import prepare
from data_prep.tokenization.loading import load_tokenizer
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.config.evaluation import EvaluationConfig
from pretrain.errors import UserError
from pretrain.evaluation import evaluated_model
from pretrain.hf.exporting import cache as export_cache
from pretrain.hf.exporting.export import export
from pretrain.hf.importing.import_model import import_model
from pretrain.hf.loading import load_model
from tests.data_prep.corpora import digit_triples, save_tokenizer, write_records
from tests.pretrain.hf.importing.test_import import BANDS, FACTORS, SHORT, saved
from tests.pretrain.hf.importing.test_sources import OWN_CODE, imported, source
from tests.pretrain.small_runs import in_layout, metrics_of, small_config

TOKENS = torch.arange(100)[None]
TEMPLATE = "{% for m in messages %}{{m.role}}: {{m.content}}<|end|>\n{% endfor %}"
SETTINGS = {
    "padding_side": "left",
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "additional_special_tokens": ["<|end|>"],
    "chat_template": TEMPLATE,
    "a_new_setting": 7,
    "name_or_path": "/home/someone",
}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def evaluated(path):
    return evaluated_model.load_evaluated_model(str(path), None, False, EvaluationConfig())


@pytest.mark.parametrize("kind", ["llama", "fox"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: {f"_orig_mod.{k}": v for k, v in x.items()}, r"_orig_mod\.\S+ has no place"),
        (lambda x: {k: v for k, v in x.items() if "lm_head" not in k}, "lm_head.weight is missing"),
        (lambda x: x | {"model.norm.weight": torch.ones(3)}, "norm.weight has another shape"),
    ],
)
def test_a_load_that_leaves_a_weight_unfilled_is_refused(tmp_path, kind, damage, cause):
    path, _ = source(tmp_path, kind)
    file = path / "model.safetensors"
    save_file(damage(load_file(file)), file, {"format": "pt"})
    for rescaling in (None, OWN_CODE):
        with pytest.raises(UserError, match=cause if kind == "fox" or not rescaling else "not fit"):
            load_model(str(path), rescaling=rescaling)


UNDER_VERSION_4 = """
import pathlib, sys, pytest, torch, transformers
from pretrain.errors import UserError
from pretrain.hf.importing.import_model import import_model
from pretrain.hf.loading import load_model

assert transformers.__version__.startswith("4")
other, *folders = sys.argv[1:]
for folder in folders:
    import_model(folder, pathlib.Path(f"{folder}-4"))
    model = load_model(folder)[0].cpu()
    expected = torch.load(f"{folder}.logits")
    torch.testing.assert_close(model(torch.arange(100)[None]).logits, expected, atol=1e-4, rtol=0)
with pytest.raises(UserError, match="install transformers 5"):
    load_model(other)
"""


def test_both_versions_of_transformers_read_the_rope_that_version_5_wrote(tmp_path):
    scalings = {"default": {}, "yarn": SHORT, "llama3": SHORT | BANDS, "longrope": SHORT | FACTORS}
    for kind, keys in scalings.items():
        folder = tmp_path / kind
        saved(folder, "llama", rope_scaling={"rope_type": kind, **keys})
        edit(folder / "config.json", original_max_position_embeddings=16)
        edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        expected = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits.detach()
        torch.save(expected, f"{folder}.logits")
        import_model(str(folder), tmp_path / f"{kind}-5")
        found = load_model(str(tmp_path / f"{kind}-5"))[0].cpu()(TOKENS).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    saved(tmp_path / "gemma", "gemma")
    paths = [str(Path(sys.prefix, "transformers-4")), os.environ.get("PYTHONPATH", "")]
    subprocess.run(
        [sys.executable, "-c", UNDER_VERSION_4, *(tmp_path / x for x in ("gemma", *scalings))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        check=True,
    )


def test_a_rescaled_mistral_keeps_its_layer_types(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    stock = saved(tmp_path, "mistral", sliding_window=16, layer_types=kinds)
    settings = EvaluationConfig(length_scale="length", trained_length=128)
    scaled = evaluated_model.load_evaluated_model(str(tmp_path), None, False, settings)
    found = scaled.model.cpu()(TOKENS).logits
    torch.testing.assert_close(found, stock(TOKENS).logits, atol=1e-4, rtol=0)


def assert_has_the_settings(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for key in ("padding_side", "pad_token", "bos_token", "chat_template"):
        assert getattr(tokenizer, key) == SETTINGS[key]
    assert "<|end|>" in tokenizer.all_special_tokens
    assert tokenizer.init_kwargs["a_new_setting"] == 7
    assert tokenizer.tokenize("1987", add_special_tokens=True) == ["198", "7"]
    for config in (AutoConfig, GenerationConfig):
        assert config.from_pretrained(folder).pad_token_id == tokenizer.pad_token_id
    assert not any(b"/home/someone" in path.read_bytes() for path in folder.iterdir())
    return tokenizer


def test_an_import_keeps_what_its_source_says(tmp_path):
    path = Path(save_tokenizer(digit_triples(), tmp_path, **SETTINGS))
    pad = load_tokenizer(str(path)).backend.token_to_id("<pad>")
    saved(tmp_path / "model", "llama", vocab_size=300, pad_token_id=pad, initializer_range=0.5)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "model" / name).rename(path / name)
    edit(path / "config.json", licence="ours", repetition_penalty=1.5)
    import_model(str(path), tmp_path / "in")
    config = export(tmp_path / "in", tmp_path / "out").config
    assert_has_the_settings(tmp_path / "out")
    assert (config["initializer_range"], config["licence"]) == (0.5, "ours")
    assert GenerationConfig.from_pretrained(tmp_path / "out").repetition_penalty == 1.5


def test_training_from_scratch_keeps_the_tokenizer_and_adds_stop_tokens(
    data, texts, tmp_path, monkeypatch
):
    path = save_tokenizer(digit_triples(), tmp_path, **SETTINGS)
    chat = [{"role": "user", "content": "x" * 99}, {"role": "assistant", "content": "y" * 99}]
    corpus = write_records(tmp_path, [{"messages": chat}] * 9)
    plain = prepare([texts], tmp_path / "first", tokenizer=path, workers=1)
    sets = {
        "plain": prepare([texts], tmp_path / "copy", tokenizer=plain.tokenizer_dir, workers=1).path,
        "chats": prepare([corpus], tmp_path / "chats", tokenizer=path, workers=1).path,
        "bytes": data,
    }
    keys = ("train.steps=1", "model.encoding=rope", "validation.sequences=0")
    runs = {name: small_config(x, tmp_path / f"{name}-run", *keys) for name, x in sets.items()}
    in_layout(metrics_of, list(runs.values()))
    for name, config in runs.items():
        export(config.run_dir, tmp_path / f"{name}-out")

    for name in ("plain", "chats"):
        tokenizer = assert_has_the_settings(tmp_path / f"{name}-out")
        eos, end = tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])
        stops = GenerationConfig.from_pretrained(tmp_path / f"{name}-out").eos_token_id
        assert stops == ([eos, end] if name == "chats" else eos)

    out, text = tmp_path / "bytes-out", "a<|endoftext|>"
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer("a" + tokenizer.eos_token).input_ids == [97, 256]
    assert load_tokenizer(str(out)).gives_the_ids_of(load_tokenizer("bytes"))
    assert evaluated(out).tokenizer(text).input_ids == list(text.encode())


def test_settings_that_change_no_id_leave_a_data_sets_fingerprint(texts, tmp_path):
    path = Path(save_tokenizer(digit_triples(), tmp_path, eos_token="</s>"))
    before = prepare([texts], tmp_path / "before", tokenizer=path, workers=1)
    edit(path / "tokenizer_config.json", padding_side="left", chat_template=TEMPLATE)
    after = prepare([texts], tmp_path / "after", tokenizer=path, workers=1)
    assert after.fingerprint == before.fingerprint
    edit(path / "tokenizer_config.json", padding_side="Left")
    with pytest.raises(DataError, match="padding_side is 'Left'; write left or right"):
        load_tokenizer(str(path))


def test_an_older_import_opens_and_older_codes_export_is_not_used(tmp_path, monkeypatch):
    step = checkpoint_path(tmp_path / "run", 0)
    step.parent.mkdir(parents=True)
    with monkeypatch.context() as older:
        stored = '{"format_version": 1, "model_type": "mistral", "context": 128}'
        older.setattr(
            "pretrain.hf.origin.Origin.save", lambda _, x: (x / "origin.json").write_text(stored)
        )
        imported(tmp_path)[0].rename(step)
        older.setattr(export_cache, "_exporting_code", bytes)
        older.setattr("pretrain.hf.exporting.export.token_ids", lambda *_: {"is_faulty": True})
        assert load_model(str(step))[0].config.is_faulty
    config = load_model(str(step))[0].config
    assert (config.model_type, hasattr(config, "is_faulty")) == ("mistral", False)
