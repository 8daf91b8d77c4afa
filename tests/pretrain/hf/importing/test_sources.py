"""What an import takes from its source, what the export makes of it, and the export's folder."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from sentencepiece import SentencePieceProcessor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from data_prep.prepare import prepare
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.errors import UserError
from pretrain.hf.exporting import export as exporting
from pretrain.hf.exporting.export import export
from pretrain.hf.importing.import_model import import_model
from pretrain.hf.loading import load_model
from pretrain.hf.new_folder import discard, new_folder
from pretrain.hf.rescaling import Rescaling
from tests.data_prep.corpora import (
    LIKE_LLAMA,
    TEXTS,
    digit_triples,
    save_sentencepiece,
    save_tokenizer,
)
from tests.pretrain.decoding.tiny import build
from tests.pretrain.small_runs import in_layout, metrics_of, small_config

TOKENS = torch.arange(20)[None]
OWN_CODE = Rescaling("length", 64)


def source(folder, kind="llama", generation=None, tokenizer=None, **changes):
    """Its tokenizer's EOS is 259."""
    config = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": 100}
    path = Path(save_tokenizer(tokenizer or digit_triples(), folder, **config))
    model = build(kind, vocab_size=260, max_position_embeddings=128, **changes)
    model.save_pretrained(path)
    (path / "generation_config.json").write_text(json.dumps(generation or {}))
    return path, model


def imported(folder, *arguments, **options):
    path, model = source(folder, *arguments, **options)
    import_model(str(path), folder / "in")
    return folder / "in", model


@pytest.mark.parametrize("saved", ["lm_head.weight", "embed_tokens.weight"])
def test_a_tied_model_under_either_name(tmp_path, saved):
    path, model = source(tmp_path, tie_word_embeddings=True)
    save_model(model if saved == "lm_head.weight" else model.model, path / "model.safetensors")
    header = (path / "model.safetensors").read_bytes()
    assert f'"{saved}":{{'.encode() in header
    assert b'"model.embed_tokens.weight":{' not in header
    import_model(str(path), tmp_path / "in")
    for back in (load_model(str(tmp_path / "in")), load_model(str(path), rescaling=OWN_CODE)):
        torch.testing.assert_close(
            back[0].cpu()(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen2"])
def test_an_export_has_the_ids_of_its_sources_tokenizer_json(tmp_path, kind):
    export(imported(tmp_path, kind)[0], tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.tokenize("1987"), tokenizer.model_max_length) == (["198", "7"], 100)


def test_qwen2_stays_qwen2_only_with_qwens_tokenizer(tmp_path, monkeypatch):
    model = json.loads(digit_triples().to_str())["model"]
    qwens = Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"]))).backend_tokenizer
    path, _ = imported(tmp_path, "qwen2", tokenizer=qwens)
    assert export(path, tmp_path / "out").config["model_type"] == "qwen2"

    (tmp_path / "other").mkdir()
    monkeypatch.setattr(exporting, "has_qwen_tokenizer", lambda _: True)
    with pytest.raises(UserError, match="transformers replaces its tokenizer's normalizer"):
        export(imported(tmp_path / "other", "qwen2")[0], tmp_path / "refused")


def test_a_source_with_only_a_sentencepiece_model(tmp_path):
    build("llama", vocab_size=400).save_pretrained(tmp_path / "source")
    path = save_sentencepiece(tmp_path / "source", **LIKE_LLAMA)
    import_model(str(path.parent), tmp_path / "in")
    export(tmp_path / "in", tmp_path / "out")
    expected = SentencePieceProcessor(str(path)).encode(TEXTS, add_bos=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS).input_ids == expected


def test_continued_training_adds_its_eos_and_its_length(texts, tmp_path):
    def stops_and_length(source, out):
        export(source, out)
        model, tokenizer = load_model(str(out))
        return model.generation_config.eos_token_id, tokenizer.model_max_length

    path = imported(tmp_path, generation={"eos_token_id": 7})[0]
    data = prepare([texts], tmp_path / "data", tokenizer=path / "tokenizer").path
    keys = [f"init_from={path}", "train.steps=1", "train.seq_len=160"]
    in_layout(metrics_of, [small_config(data, tmp_path / "run", *keys, sized=False)])
    assert stops_and_length(path, tmp_path / "before") == (7, 100)
    assert stops_and_length(tmp_path / "run", tmp_path / "after") == ([7, 259], 160)


@pytest.mark.parametrize("rescaling", [None, OWN_CODE])
def test_the_card_names_every_matrix_of_a_layer_for_lora(tmp_path, rescaling):
    export(imported(tmp_path)[0], tmp_path / "out", rescaling=rescaling)
    card = (tmp_path / "out" / "README.md").read_text()
    modules = load_model(str(tmp_path / "out"))[0].model.named_modules()
    linear = {name.rpartition(".")[2] for name, x in modules if isinstance(x, torch.nn.Linear)}
    assert set(json.loads(re.search(r"target_modules=(\[.*?\])", card)[1])) == linear


def test_an_export_generates_whatever_cache_its_source_chose(tmp_path, capsys):
    generation = {"cache_implementation": "static", "do_sample": True, "top_k": 1, "num_beams": 2}
    path, model = imported(tmp_path, generation=generation)
    state = torch.get_rng_state()
    export(path, tmp_path / "out", rescaling=OWN_CODE)
    assert torch.equal(state, torch.get_rng_state())
    assert "warning" not in capsys.readouterr().err
    back = load_model(str(tmp_path / "out"))[0].cpu()
    assert (back.generation_config.top_k, back.generation_config.num_beams) == (1, 2)
    found = back.generate(TOKENS, max_new_tokens=3, num_beams=1)
    assert torch.equal(found, model.generate(TOKENS, max_new_tokens=3, do_sample=False))


def test_settings_with_which_it_cannot_generate_are_left_out_aloud(tmp_path, capsys):
    generation = {"bad_words_ids": [[999]], "repetition_penalty": 1.5}
    export(imported(tmp_path, generation=generation)[0], tmp_path / "out")
    assert "The export is without bad_words_ids." in capsys.readouterr().err
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert back.generation_config.repetition_penalty == 1.5
    assert back.generate(TOKENS, max_new_tokens=1).shape == (1, 21)


def test_an_export_whose_cache_is_wrong_is_not_written(tmp_path, monkeypatch):
    from transformers import DynamicCache

    path, update = imported(tmp_path)[0], DynamicCache.update
    monkeypatch.setattr(DynamicCache, "update", lambda x, k, *a, **b: update(x, -k, *a, **b))
    with pytest.raises(UserError, match="in `generate` its logits are off"):
        export(path, tmp_path / "out")


@pytest.fixture
def run(tmp_path):
    """An import in a run's folder, which stands for a step."""
    step = checkpoint_path(tmp_path / "run", 0)
    step.parent.mkdir(parents=True)
    imported(tmp_path)[0].rename(step)
    return tmp_path / "run"


def test_a_damaged_export_cache_is_made_again(run):
    def logits():
        return load_model(str(run))[0].cpu()(TOKENS).logits

    def zero_the_end(path):
        path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))

    expected = logits()
    (cached,) = run.glob("export-cache/*")
    made = cached.stat().st_ctime_ns
    assert (torch.equal(logits(), expected), cached.stat().st_ctime_ns) == (True, made)
    for damage, name in [
        (zero_the_end, "model.safetensors"),
        (Path.unlink, "tokenizer.json"),
        (zero_the_end, "checksums.json"),
    ]:
        damage(cached / name)
        assert torch.equal(logits(), expected)
        assert list(cached.parent.iterdir()) == [cached]


KILLED = """
import pathlib, sys
from pretrain.hf.new_folder import new_folder
with new_folder(pathlib.Path(sys.argv[1])) as folder:
    folder.mkdir()
    print(flush=True)
    input()
"""


def fill(out, text):
    with new_folder(out) as folder:
        folder.mkdir()
        (folder / "file").write_text(text)


def test_the_next_export_removes_a_killed_ones_draft_and_no_live_one(tmp_path):
    def drafts():
        return set(tmp_path.glob(".unfinished-*"))

    old, recent = (tmp_path / f".unfinished-{x}" / "model" for x in ("old", "recent"))
    for unlocked in (old, recent):  # as the release made them
        unlocked.mkdir(parents=True)
    line, pipe = [sys.executable, "-c", KILLED, tmp_path / "killed"], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        before = drafts()
        for path in (old, old.parent):
            os.utime(path, (0, 0))
        fill(tmp_path / "first", "")
        assert drafts() == before - {old.parent} != {recent.parent}
        process.send_signal(signal.SIGKILL)
    fill(tmp_path / "second", "")
    assert drafts() == {recent.parent}


def test_an_export_whose_draft_was_taken_for_dead_writes_nothing(tmp_path):
    with pytest.raises(UserError, match="lost its lock"), new_folder(tmp_path / "out") as ours:
        discard(ours.parent)
        ours.mkdir(parents=True)
    assert not list(tmp_path.iterdir())


def test_the_loser_of_two_exports_is_told_so(tmp_path):
    with pytest.raises(UserError, match="another job filled"), new_folder(tmp_path / "out") as ours:
        ours.mkdir()
        fill(tmp_path / "out", "theirs")
    assert [x.name for x in tmp_path.iterdir()] == ["out"]
    assert (tmp_path / "out" / "file").read_text() == "theirs"
