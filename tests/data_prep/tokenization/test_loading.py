"""A tokenizer's ids come from its own files, whichever class a config names."""

import json
import random
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

from data_prep.errors import DataError
from data_prep.prepare import Preparation, prepare
from data_prep.tokenization.loading import _from_transformers, load_tokenizer
from data_prep.tokenization.model_files import ModelFiles
from tests.data_prep.corpora import (
    LIKE_LLAMA,
    TEXTS,
    digit_triples,
    save_sentencepiece,
    save_tokenizer,
    small_bpe,
    stream,
    write_corpus,
    write_records,
)

AS_WRITTEN, REBUILT = (
    [*map(digit_triples().token_to_id, tokens), 259] for tokens in (["198", "7"], ["19", "87"])
)
GPT2_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}


def begin_as_released(monkeypatch, inputs, out, tokenizer):
    with monkeypatch.context() as patch:
        patch.setattr(
            "data_prep.prepare.load_tokenizer", lambda x: _from_transformers(ModelFiles(x))
        )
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
        {"model_type": "unigram", "control_symbols": ["[ЖЖЖ]"], "byte_fallback": True},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<b>"]},
    ],
)
def test_a_sentencepiece_model_gives_sentencepieces_ids(tmp_path, options):
    path = save_sentencepiece(tmp_path, **options)
    theirs, words = SentencePieceProcessor(str(path)), [*TEXTS, " ", "  ", "<b>", "a<0x41>", "ﬁ Ж"]
    words += ["a <s>old</s> price", "\n<s>\n", "<b></s><b>", "<unk>", "[ЖЖЖ]"]
    texts = ["".join(random.Random(seed).choices(words, k=seed % 6)) for seed in range(200)]
    copy = tmp_path / "copy" / "tokenizer"
    copy.parent.mkdir()
    load_tokenizer(str(path)).save(copy.parent)
    for name in (path, tmp_path, copy):
        ours = load_tokenizer(str(name))
        assert [x.tolist() for x in ours.encode(texts)] == theirs.encode(texts)
        assert (ours.prefix_ids, ours.eos_id) == ([theirs.bos_id()], theirs.eos_id())
        assert ours.vocab_size == theirs.vocab_size()
    if "normalization_rule_name" in options:
        assert [ours.backend.decode(ids) for ids in theirs.encode(texts)] == texts


@pytest.mark.parametrize("is_copy", [False, True])
def test_under_sentencepiece_only_a_chat_has_special_tokens(tmp_path, is_copy):
    theirs = SentencePieceProcessor(str(save_sentencepiece(tmp_path, **LIKE_LLAMA)))
    folder, text = tmp_path, "a <s>old</s> price"
    if is_copy:
        folder = prepare(
            [write_corpus(tmp_path, "a")], tmp_path / "a", tokenizer=folder
        ).tokenizer_dir
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{m.content}}</s>{% endfor %}"
    )
    chat = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    corpus = write_records(tmp_path, [{"text": text}, {"messages": chat}])
    expected = [1, *theirs.encode(text), 2, 1, *theirs.encode("x"), 2, *theirs.encode("y"), 2]
    for name in ("first", "again"):
        dataset = prepare(
            [corpus], tmp_path / name, tokenizer=folder, validation_share=0, workers=1
        )
        assert stream(dataset) == expected
        folder = dataset.tokenizer_dir
    assert not json.loads((folder / "tokenizer_config.json").read_text())["split_special_tokens"]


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


def test_what_the_release_tokenized_wrongly_is_never_reused(tmp_path, monkeypatch):
    monkeypatch.setattr("data_prep.preparation.tasks.MIN_TASK_BYTES", 4096)
    name = save_tokenizer(digit_triples(), tmp_path, tokenizer_class="GPT2Tokenizer")
    files = [tmp_path / f"{number}.txt" for number in range(2)]
    for file in files:
        file.write_text("1987")
    begin_as_released(monkeypatch, files, tmp_path / "begun", name).do_tasks(1, 0, 2)
    assert stream(prepare(files, tmp_path / "begun", tokenizer=name)) == AS_WRITTEN * 2

    old = begin_as_released(monkeypatch, files, tmp_path / "old", name).finish(1)
    with pytest.raises(DataError, match="differs in its tokenizer"):
        prepare(files, old.path, tokenizer=name)
    assert stream(old) == REBUILT * 2
    assert Preparation(files, old.path, tokenizer=old.tokenizer_dir).is_prepared()


def test_what_the_release_tokenized_rightly_is_reused(tmp_path, monkeypatch):
    name = save_tokenizer(small_bpe(), tmp_path, tokenizer_class="GPT2Tokenizer", **GPT2_ROLES)
    files = [write_corpus(tmp_path, TEXTS)]
    old = begin_as_released(monkeypatch, files, tmp_path / "old", name).finish(1)
    now = Preparation(files, old.path, tokenizer=name)
    assert now.made_from["tokenizer"] != old.manifest.made_from["tokenizer"]
    assert now.is_prepared()
