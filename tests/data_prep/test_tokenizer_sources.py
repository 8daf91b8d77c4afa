"""A tokenizer's ids come from its own files, whichever class a config names."""

import json
import random
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

from data_prep.errors import DataError
from data_prep.prepare import Preparation, prepare
from data_prep.tokenizer_sources import load_through_transformers, load_tokenizer
from tests.data_prep.corpora import (
    LIKE_LLAMA,
    TEXTS,
    digit_triples,
    save_sentencepiece,
    save_tokenizer,
    small_bpe,
    stream,
    write_corpus,
)

AS_WRITTEN, REBUILT = (
    [*map(digit_triples().token_to_id, tokens), 259] for tokens in (["198", "7"], ["19", "87"])
)


def begin_as_released(monkeypatch, inputs, out, tokenizer):
    with monkeypatch.context() as patch:
        patch.setattr("data_prep.prepare.load_tokenizer", load_through_transformers)
        return Preparation(inputs, out, tokenizer=tokenizer)


@pytest.mark.parametrize("given", ["", "tokenizer.json"])
@pytest.mark.parametrize(
    ("config", "content"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"}),
        ("config.json", {"model_type": "qwen2"}),
    ],
)
def test_a_class_beside_it_does_not_change_a_tokenizer_json(tmp_path, given, config, content):
    folder = Path(save_tokenizer(digit_triples(), tmp_path))
    (folder / config).write_text(json.dumps(content))
    corpus = write_corpus(tmp_path, ["1987"])
    assert stream(prepare([corpus], tmp_path / "data", tokenizer=folder / given)) == AS_WRITTEN


@pytest.mark.parametrize("is_old", [False, True])
def test_tokens_that_only_the_config_has_get_the_ids_that_transformers_gives(tmp_path, is_old):
    from transformers import AutoTokenizer

    config = {"eos_token": "<end>", "pad_token": "<pad>", "additional_special_tokens": ["<tool>"]}
    added = {} if is_old else {"added_tokens_decoder": {"260": {"content": "<word>"}}}
    folder = Path(save_tokenizer(digit_triples(), tmp_path, model_max_length=99, **added, **config))
    if is_old:
        (folder / "added_tokens.json").write_text('{"<word>": 260}')
        (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<other>"}}')
    ours, theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)
    assert (ours.backend.get_vocab(), ours.eos_id) == (theirs.get_vocab(), theirs.eos_token_id)


def test_a_config_that_disagrees_about_bos_is_named(tmp_path, capsys):
    folder = save_tokenizer(small_bpe(), tmp_path, bos_token="<s>", add_bos_token=True)
    assert load_tokenizer(folder).prefix_ids == []
    assert "add_bos_token says otherwise" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        LIKE_LLAMA,
        LIKE_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["\n", "▁▁", "<b>"]},
        {"model_type": "bpe"},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<b>"]},
    ],
)
def test_a_sentencepiece_model_gives_sentencepieces_ids(tmp_path, options):
    path = save_sentencepiece(tmp_path, **options)
    theirs, words = SentencePieceProcessor(str(path)), [*TEXTS, " ", "  ", "<b>", "a<0x41>", "ﬁ Ж"]
    texts = ["".join(random.Random(seed).choices(words, k=seed % 6)) for seed in range(200)]
    for name in (path, tmp_path):
        ours = load_tokenizer(str(name))
        assert [x.tolist() for x in ours.encode(texts)] == theirs.encode(texts)
        assert (ours.prefix_ids, ours.eos_id) == ([theirs.bos_id()], theirs.eos_id())
        assert ours.vocab_size == theirs.vocab_size()
    if "normalization_rule_name" in options:
        assert [ours.backend.decode(ids) for ids in theirs.encode(texts)] == texts


def test_the_config_beside_a_sentencepiece_model_is_followed(tmp_path):
    size = SentencePieceProcessor(str(save_sentencepiece(tmp_path, **LIKE_LLAMA))).vocab_size()
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "eos_token": "<end>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.prefix_ids, tokenizer.eos_id) == ([], size)


def test_a_damaged_sentencepiece_model_is_called_so(tmp_path):
    path = save_sentencepiece(tmp_path, **LIKE_LLAMA)
    path.write_bytes(path.read_bytes()[:1001])
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    for name in (path, tmp_path):
        with pytest.raises(DataError, match=r"tokenizer\.model: it is not a whole SentencePiece"):
            load_tokenizer(str(name))


def test_what_the_release_began_is_finished_with_its_ids(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("data_prep.tasks.MIN_TASK_BYTES", 4096)
    name = save_tokenizer(digit_triples(), tmp_path, tokenizer_class="GPT2Tokenizer")
    files = [tmp_path / f"{number}.txt" for number in range(2)]
    for file in files:
        file.write_text("1987")
    begin_as_released(monkeypatch, files, tmp_path / "data", name).do_tasks(1, 0, 2)
    assert stream(prepare(files, tmp_path / "data", tokenizer=name)) == REBUILT * 2
    said = capsys.readouterr().err
    assert "1 of 2 tasks are done already" in said
    assert "as transformers rebuilds it" in said
    assert Preparation(files, tmp_path / "data", tokenizer=name).is_prepared()

    Preparation(files, tmp_path / "other", tokenizer="bytes").do_tasks(1, 0, 2)
    assert stream(prepare(files, tmp_path / "other", tokenizer=name)) == AS_WRITTEN * 2
