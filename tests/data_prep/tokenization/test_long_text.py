"""A text in pieces must give the ids of the whole, as `tokenizers` itself finds them."""

import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from data_prep.errors import DataError
from data_prep.inspection import counts
from data_prep.prepare import prepare
from data_prep.tokenization import long_text
from data_prep.tokenization.tokenizer import DocumentTokenizer
from tests.data_prep.corpora import (
    TEXTS,
    digit_triples,
    save_tokenizer,
    small_bpe,
    stream,
    write_corpus,
)

RUNS = ["1987" * 100, " " * 300, "\n" * 99, "a" * 500, "日本語🙂" * 50, "</s>", "<|endoftext|>"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("data_prep.tokenization.tokenizer.LONG_TEXT", 256)
    for name, size in {"PIECE": 256, "MARGIN": 32, "LONGEST_PIECE": 1 << 13}.items():
        monkeypatch.setattr(long_text, name, size)


def without_words():
    """Like Llama 2's, it takes a whole text for one word, and puts a space before it."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    steps = [normalizers.NFKC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator([*TEXTS, "a" * 16, " " * 8], trainer)
    return tokenizer


def word_pieces():
    vocabulary = {x: n for n, x in enumerate(["[UNK]", "a", "##a", "the", "first", "1987", ","])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def trimming():
    tokenizer = small_bpe(add_prefix_space=True)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


@pytest.mark.parametrize("make", [small_bpe, digit_triples, without_words, word_pieces, trimming])
def test_pieces_give_the_ids_of_the_whole(make):
    tokenizer = DocumentTokenizer(make(), {})
    for seed in range(10):
        text = "".join(random.Random(seed).choices(TEXTS * 5 + RUNS, k=300))
        whole = tokenizer.backend.encode(text, add_special_tokens=False).ids
        assert [x.tolist() for x in tokenizer.encode([text, ""])] == [whole, []]


def test_the_tokenizer_sees_only_a_piece_at_a_time():
    class Watched:
        def encode_batch(self, texts, **options):
            sizes.extend(map(len, texts))
            return backend.encode_batch(texts, **options)

    backend, sizes = small_bpe(), []
    long_text.encode_in_pieces(Watched(), "".join(TEXTS) * 100)
    assert max(sizes) == 256


def test_a_run_that_cannot_be_cut_is_refused_or_counted(tmp_path):
    corpus = write_corpus(tmp_path, ["the first " + "a" * 10_000, "the"])
    options = {"tokenizer": save_tokenizer(word_pieces(), tmp_path), "validation_share": 0}
    with pytest.raises(DataError, match=r"corpus\.jsonl: .*'the first a.*Split or remove it"):
        prepare([corpus], tmp_path / "data", **options)
    dataset = prepare([corpus], tmp_path / "data", skip_bad=True, **options)
    assert (stream(dataset), counts(dataset)["skipped_by_reason"]) == ([3, 7], {"over_limit": 1})
