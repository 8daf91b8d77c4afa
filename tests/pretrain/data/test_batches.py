import json
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.data.batches import Mix, pack
from pretrain.data.sources import Source
from pretrain.data.windows import Windows, shuffled
from pretrain.model.loss import IGNORED

pytestmark = pytest.mark.quick


class Counting:
    """A stream of any size, in documents of 100 tokens. Each token is its own position."""

    has_answers = False

    def __init__(self, size, fingerprint="counting"):
        self.size, self.fingerprint, self.reads = size, fingerprint, 0

    def tokens(self, split, min_length):
        return self.size

    def read(self, split, start, stop, min_length):
        self.reads += 1
        return np.arange(start, stop), np.arange(start, stop) // 100


def tokens_of(windows, numbers):
    return [token for number in numbers for token in windows.read(number).tokens.tolist()]


@given(count=st.integers(1, 300), key=st.text(max_size=4))
def test_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


@given(length=st.integers(2, 700), epoch=st.integers(0, 3), least=st.sampled_from([0, 100]))
def test_an_epoch_predicts_each_token_once(data, length, epoch, least):
    dataset = Dataset(data)
    windows = Windows(dataset, "validation", length, seed=1, min_length=least)
    numbers = range(epoch * windows.count, (epoch + 1) * windows.count)
    batch = pack([windows.read(number) for number in numbers], length)
    counted = batch.targets != IGNORED
    ids, docs = dataset.read("validation", 0, dataset.tokens("validation"))
    stream = zip(ids, docs, strict=True)
    expected = Counter(
        (a, b)
        for (a, doc), (b, next_doc) in pairwise(stream)
        if doc == next_doc and np.bincount(docs)[doc] >= least
    )
    found = zip(batch.tokens[counted].tolist(), batch.targets[counted].tolist(), strict=True)
    assert Counter(found) == expected != Counter()


def test_order_changes_with_seed_and_epoch_only():
    def tokens(seed, epoch):
        windows = Windows(Counting(10_000), "train", 64, seed)
        return tokens_of(windows, range(epoch * windows.count, epoch * windows.count + 8))

    assert tokens(0, 0) == tokens(0, 0)
    assert tokens(0, 0) != tokens(1, 0)
    assert tokens(0, 0) != tokens(0, 1)


@given(
    size=st.integers(50, 20_000),
    lengths=st.lists(st.sampled_from([4, 16, 24, 128]), min_size=2, max_size=3),
    share=st.floats(0, 0.3),
)
def test_later_runs_replay_nothing_at_any_length(size, lengths, share):
    seen, position = Counter(), None
    for seed, length in enumerate(lengths):
        windows = Windows(Counting(size), "train", length, seed, start=position)
        taken = int(share * windows.count)
        seen.update(tokens_of(windows, (n for n in range(taken) if windows.position(n).epoch == 0)))
        position = windows.position(taken)
    assert set(seen.values()) <= {1}


def test_a_new_length_gives_up_at_most_a_sixteenth_of_an_epoch():
    before = Windows(Counting(10**9), "train", 4096, 0)
    for taken in (1, 1000, 100_000):
        after = Windows(Counting(10**9), "train", 65536, 0, start=before.position(taken))
        assert 0 <= after.epochs(0) - before.epochs(taken) <= 1 / 16


@pytest.mark.parametrize("size", [3000, 40_000, 10**7])
@pytest.mark.parametrize("factor", [2, 16, 64])
def test_a_longer_window_is_one_stretch_of_text(size, factor):
    before = Windows(Counting(size), "train", 16, 0)
    after = Windows(Counting(size), "train", 16 * factor, 0, start=before.position(5))
    assert all(len(list(after.ranges(number))) == 1 for number in range(20))
    assert not after.new_epoch_reason or size < 4096 or factor > 16


def test_any_step_of_a_huge_corpus_needs_no_table_and_no_replay():
    corpus = Counting(10**13)
    tracemalloc.start()
    mix = Mix([Source("web", corpus, 1.0, 0)], 4096, 0, {})
    assert len(mix.read(10**9).tokens) == 4096
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (corpus.reads, peak < 1e6) == (1, True)


@given(weights=st.lists(st.sampled_from([0, 0.01, 0.3, 1, 7]), min_size=1, max_size=4).filter(any))
def test_each_source_keeps_its_share_and_its_order(weights):
    sources = [Source(str(n), Counting(999, str(n)), x, 0) for n, x in enumerate(weights)]
    mix, counts = Mix(sources, 8, 0, {}), Counter()
    for sequence in range(150):
        source, number = mix.locate(sequence)
        assert number == counts[source]
        counts[source] += 1
        shares = [x.weight / sum(weights) * (sequence + 1) for x in mix.sources]
        assert [counts[n] for n in range(len(shares))] == pytest.approx(shares, abs=len(shares) / 2)


def test_a_source_that_sits_out_a_run_keeps_its_place():
    web, books = (Source(name, Counting(9999, name), 1.0, 0) for name in ("web", "books"))
    first = Mix([web, books], 8, 0, {})
    second = Mix([books], 8, 0, first.positions(10))
    third = Mix([web], 8, 0, second.positions(4))
    assert tokens_of(third, range(3)) == tokens_of(first.windows[0], range(5, 8))


def test_boundaries_come_from_the_index_not_from_the_end_of_text_token(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"<|endoftext|>": 0, "a": 1, "b": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lines = (json.dumps({"text": text}) for text in ("a <|endoftext|> b", "b b"))
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    prepare(
        [tmp_path / "c.jsonl"],
        tmp_path / "out",
        tokenizer=str(tmp_path / "tokenizer.json"),
        validation_share=0,
    )

    batch = pack([Windows(Dataset(tmp_path / "out"), "train", 8, seed=0).read(0)], 8)
    assert batch.tokens[0, :6].tolist() == [1, 0, 2, 0, 2, 2]
    assert batch.targets[0].tolist() == [0, 2, 0, IGNORED, 2, 0, IGNORED, IGNORED]
    assert batch.doc_ids[0].tolist() == [0, 0, 0, 0, 1, 1, 2, 2]
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 0, 1, 0, 1]
