import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import DataError
from data_prep.inspection import counts
from data_prep.prepare import prepare
from data_prep.tokenization.loading import load_tokenizer
from data_prep.tokenization.tokenizer import ByteTokenizer
from tests.data_prep.corpora import (
    LIKE_LLAMA,
    TEXTS,
    digit_triples,
    save_sentencepiece,
    save_tokenizer,
    small_bpe,
    stream,
    texts_of,
    word_level,
    write_corpus,
)

BYTES = ByteTokenizer()
TRANSFORMERS_4 = Path(sys.prefix) / "transformers-4"
LOAD_WITH_TRANSFORMERS = """
import json, sys, transformers
found = []
for folder in sys.argv[2:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found.append([dict(tokenizer(sys.argv[1])), tokenizer.encode(sys.argv[1]),
                  tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)])
print(json.dumps([transformers.__version__, found]))
"""


def prepared(folder, texts, tokenizer=None, **config):
    folder.mkdir(exist_ok=True)
    name = save_tokenizer(tokenizer, folder, **config) if tokenizer else "bytes"
    corpus = write_corpus(folder, texts)
    return prepare([corpus], folder / "data", tokenizer=name, validation_share=0)


@given(st.text())
def test_the_byte_shortcut_agrees_with_the_saved_tokenizer(text):
    text += "<|endoftext|>" + "".join(map(chr, range(256)))
    assert BYTES.encode([text])[0].tolist() == BYTES.backend.encode(text).ids == list(text.encode())
    assert BYTES.backend.decode(list(text.encode())) == text


def test_the_eos_string_stays_bytes(tmp_path):
    text = "a<|endoftext|>b"
    dataset = prepared(tmp_path, [text])
    assert (dataset.vocab_size, dataset.bos_id, dataset.eos_id) == (257, None, 256)
    assert stream(dataset) == [*text.encode(), 256]


def test_an_eos_inside_a_document_is_no_boundary(tmp_path):
    tokenizer = small_bpe()
    a, b = map(tokenizer.token_to_id, "ab")
    dataset = prepared(tmp_path, ["a</s>b", "a</s>"], tokenizer)
    ids, documents = dataset.read("train", 0, dataset.tokens("train"))
    assert ids.tolist() == [a, 1, b, 1, a, 1, 1]
    assert documents.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert texts_of(dataset.path) == ["a</s>b", "a</s>"]


@pytest.mark.parametrize(
    ("size", "dtype"), [(65_536, "uint16"), (65_537, "uint32"), (70_000, "uint32")]
)
def test_large_ids_do_not_wrap(tmp_path, size, dtype):
    tokenizer = word_level({f"w{id_}": id_ for id_ in range(size - 1)})
    tokenizer.add_special_tokens(["</s>"])
    dataset = prepared(tmp_path, [f"w{size - 2} w3"], tokenizer)
    assert (dataset.vocab_size, dataset.manifest.dtype) == (size, dtype)
    assert stream(dataset) == [size - 2, 3, size - 1]
    assert dataset.read("train", 1, 3)[0].tolist() == [3, size - 1]


def test_a_vocabulary_with_gaps_is_sized_by_its_highest_id(tmp_path):
    dataset = prepared(tmp_path, ["a"], word_level({"</s>": 0, "a": 70_000}), eos_token="</s>")
    assert (dataset.vocab_size, stream(dataset)) == (70_001, [70_000, 0])


@pytest.mark.parametrize("config", [{}, {"eos_token": "</s>", "model_max_length": 4}])
def test_saved_truncation_and_padding_are_turned_off(tmp_path, config):
    tokenizer = small_bpe()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64, pad_id=1, pad_token="</s>")
    dataset = prepared(tmp_path, TEXTS, tokenizer, **config)
    assert texts_of(dataset.path) == TEXTS
    saved = json.loads((dataset.tokenizer_dir / "tokenizer.json").read_text(encoding="utf-8"))
    assert (saved["truncation"], saved["padding"]) == (None, None)


@pytest.mark.parametrize(
    ("template", "prefix"), [(None, []), ("<s> $A", [0]), ("<s> $A </s>", [0]), ("$A </s>", [])]
)
def test_a_document_is_the_tokenizers_prefix_its_ids_and_one_eos(tmp_path, template, prefix):
    tokenizer = small_bpe(template)
    ids = tokenizer.encode(TEXTS[0], add_special_tokens=False).ids
    dataset = prepared(tmp_path, TEXTS[:1] * 2, tokenizer, bos_token="<s>", eos_token="</s>")
    assert stream(dataset) == [*prefix, *ids, 1] * 2
    assert dataset.bos_id == (0 if prefix else None)
    assert texts_of(dataset.path) == TEXTS[:1] * 2
    assert counts(dataset)["tokens"] == 2 * len(ids)


@pytest.mark.parametrize("version", ["installed", "4"])
def test_transformers_tokenizes_a_prompt_as_the_shards_do(tmp_path, version):
    environment = dict(os.environ)
    if version == "4":
        if not TRANSFORMERS_4.is_dir():
            pytest.skip(f"needs transformers 4 in {TRANSFORMERS_4}")
        environment["PYTHONPATH"] = str(TRANSFORMERS_4)
    text = "The first </s> é <|endoftext|> . 1987"
    tokenizers = {
        "bytes": None,
        "plain": small_bpe(),
        "bos": small_bpe("<s> $A"),
        "bos-and-eos": small_bpe("<s> $A </s>"),
        "eos": small_bpe("$A </s>"),
        "prefix-space": small_bpe(add_prefix_space=True),
        "no-eos": word_level({"<unk>": 0, "The": 1}),
    }
    datasets = [prepared(tmp_path / name, [text], source) for name, source in tokenizers.items()]
    named = prepared(tmp_path / "class", [text], digit_triples(), tokenizer_class="GPT2Tokenizer")
    model = save_sentencepiece(tmp_path, **LIKE_LLAMA)
    datasets += [named, prepare([write_corpus(tmp_path, [text])], tmp_path / "sp", tokenizer=model)]
    folders = [dataset.tokenizer_dir for dataset in datasets]
    command = [sys.executable, "-c", LOAD_WITH_TRANSFORMERS, text, *folders]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    loaded_version, found = json.loads(output)
    assert version == "installed" or loaded_version.startswith("4.")
    for dataset, actual in zip(datasets, found, strict=True):
        ids = stream(dataset)[:-1]
        inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        assert actual == [inputs, ids, dataset.bos_id, dataset.eos_id, dataset.vocab_size]


@pytest.mark.parametrize("template", ["bytes", "<s> $A </s>"])
def test_a_data_sets_tokenizer_prepares_the_same_tokens_again(tmp_path, template):
    tokenizer = None if template == "bytes" else small_bpe(template)
    first = prepared(tmp_path, [*TEXTS, "<|endoftext|></s>"], tokenizer)
    again = prepare(
        [tmp_path / "corpus.jsonl"],
        tmp_path / "again",
        tokenizer=str(first.tokenizer_dir / "tokenizer.json"),
        validation_share=0,
    )
    assert stream(again) == stream(first)


def test_the_config_decides_which_token_is_eos(tmp_path):
    assert load_tokenizer(save_tokenizer(small_bpe(), tmp_path, eos_token="<s>")).eos_id == 0


def test_a_tokenizer_without_eos_gets_a_new_id_for_it(tmp_path):
    dataset = prepared(tmp_path, ["a b", " "], word_level({"a": 0, "b": 1}))
    assert (stream(dataset), dataset.vocab_size) == ([0, 1, 2], 3)
    assert counts(dataset)["skipped_by_reason"] == {"no_tokens": 1}


def test_merge_dropout_is_turned_off(tmp_path):
    tokenizer = small_bpe()
    ids = tokenizer.encode(TEXTS[0]).ids
    tokenizer.model.dropout = 0.9
    assert stream(prepared(tmp_path, TEXTS[:1], tokenizer)) == [*ids, 1]


def test_text_that_the_tokenizer_cannot_encode_is_named(tmp_path):
    with pytest.raises(DataError, match=r"corpus\.jsonl: .* begins 'a z'"):
        prepared(tmp_path, ["a", "a z"], word_level({"a": 0}))


def test_code_that_comes_with_a_tokenizer_is_not_run(tmp_path):
    auto_map = {"AutoTokenizer": ["custom.Custom", None]}
    config = {"tokenizer_class": "Custom", "auto_map": auto_map}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(DataError, match="cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_paths_that_hold_no_tokenizer_are_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    for name in ["empty", "model", "vocab.json", "typo"]:
        with pytest.raises(DataError, match=f"tokenizer .*{name}"):
            load_tokenizer(str(tmp_path / name))
