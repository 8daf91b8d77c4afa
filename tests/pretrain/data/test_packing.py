import json
import tracemalloc
import zlib
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.data import packed_windows
from pretrain.data.batches import Mix, pack
from pretrain.data.packed_windows import PackedWindows
from pretrain.data.sources import Source
from pretrain.model.loss import IGNORED

pytestmark = pytest.mark.quick

SPAN = 10**9


class Histogram:
    """A corpus of any size, from {length: documents}. A token is rank × SPAN + its position."""

    fingerprint, has_answers = "histogram", False

    def __init__(self, documents):
        self.lengths = np.array(sorted(documents, reverse=True))
        self.counts = np.array([documents[x] for x in self.lengths])
        self.ends, self.lookups = self.counts.cumsum(), 0

    def count(self, split, min_length):
        self.lookups += 30  # a bisection
        kinds = len(self.lengths) - self.lengths[::-1].searchsorted(min_length)
        return int(self.ends[kinds - 1]) if kinds else 0

    def tokens(self, split, min_length):
        return int((self.lengths * self.counts)[self.lengths >= min_length].sum())

    def length(self, split, rank):
        self.lookups += 1
        return int(self.lengths[self.ends.searchsorted(rank, "right")])

    def read_document(self, split, rank, start, stop):
        return rank * SPAN + np.arange(start, stop)


def web(documents):
    """Log-normal lengths, with a median of 600 tokens."""
    lengths = np.unique(np.geomspace(2, 500_000, 5000).astype(int))
    shares = np.exp(-0.5 * np.log(lengths / 600) ** 2) * np.gradient(np.log(lengths))
    counts = (documents * shares / shares.sum()).round().astype(int)
    return Histogram({x: n for x, n in zip(lengths, counts, strict=True) if n})


def squares():
    return Histogram({n * n + 1: 20_000 // (n * n) for n in range(5, 120)})


def targets_of(windows, numbers):
    return [target for number in numbers for target in windows.read(number).targets.tolist()]


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(packed_windows, "_FEWEST_WINDOWS", 2)
    monkeypatch.setattr(packed_windows, "_FEWEST_DOCUMENTS", 2)


histograms = st.dictionaries(st.integers(2, 150), st.integers(1, 12), min_size=1, max_size=12)


@settings(max_examples=30)
@given(documents=histograms, length=st.integers(8, 200), epoch=st.integers(0, 2))
def test_an_epoch_has_each_document_once_and_cut_only_into_whole_windows(
    small_pools, documents, length, epoch
):
    windows = PackedWindows(Histogram(documents), "train", length, seed=3)
    found = []
    for number in range(epoch * windows.count, (epoch + 1) * windows.count):
        tokens, targets, begins = windows.read(number)
        assert 0 < len(tokens) <= length
        assert (targets == tokens + 1).all()
        found += [x.tolist() for x in np.split(tokens, np.flatnonzero(begins))[1:]]
    expected = [
        list(range(rank * SPAN, rank * SPAN + size - 1)[start : start + length])
        for rank, size in enumerate(sorted(Counter(documents).elements(), reverse=True))
        for start in range(0, size - 1, length)
    ]
    assert sorted(found) == expected
    assert windows.epochs(epoch * windows.count) == epoch


@settings(max_examples=30)
@given(documents=histograms, length=st.integers(8, 200))
def test_it_takes_as_many_windows_as_best_fit_done_one_piece_at_a_time(documents, length):
    sizes = [size - 1 for size in Counter(documents).elements()]
    pieces = [min(length, size - start) for size in sizes for start in range(0, size, length)]
    rooms = []
    for piece in sorted(pieces, reverse=True):
        if (room := min((x for x in rooms if x >= piece), default=length)) < length:
            rooms.remove(room)
        rooms.append(room - piece)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretrain.data.bin_packing._MOST_SLACK", 0)
        assert PackedWindows(Histogram(documents), "train", length, 0).count == len(rooms)


def test_rounded_lengths_lose_no_token_and_leave_no_window_empty(monkeypatch):
    monkeypatch.setattr("pretrain.data.bin_packing._MOST_SLACK", 0.5)
    windows = PackedWindows(Histogram(dict.fromkeys(range(2, 200), 1)), "train", 32, 0)
    targets = [targets_of(windows, [number]) for number in range(windows.count)]
    assert all(0 < len(x) <= 32 for x in targets)
    expected = [rank * SPAN + n for rank in range(198) for n in range(1, 199 - rank)]
    assert sorted(x for window in targets for x in window) == expected


@pytest.mark.parametrize(("length", "least"), [(40, 0), (160, 0), (160, 100), (700, 3)])
def test_windows_hold_the_stream_s_own_tokens_where_they_say(data, length, least):
    dataset = Dataset(data)
    ids, docs = dataset.read("train", 0, dataset.tokens("train", least), least)
    windows, places = PackedWindows(dataset, "train", length, 0, least), []
    for number in range(windows.count):
        own = np.concatenate([np.arange(*x) for x in windows.ranges(number)])
        batch = pack([windows.read(number)], length)
        assert batch.tokens[0, : len(own)].tolist() == ids[own].tolist()
        assert batch.targets[0].tolist() == [*ids[own + 1], *[IGNORED] * (length - len(own))]
        assert (np.diff(batch.doc_ids[0, : len(own)]) != 0).tolist() == list(
            np.diff(docs[own]) != 0
        )
        places += own.tolist()
    assert sorted(places) == np.flatnonzero(docs[1:] == docs[:-1]).tolist()
    assert windows.padding == pytest.approx(1 - len(places) / (windows.count * length))


def test_200_token_documents_in_256_token_windows_get_their_whole_context(tmp_path):
    lines = (json.dumps({"text": f"{n:199}"}) for n in range(320))
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    prepare([tmp_path / "c.jsonl"], tmp_path / "out", validation_share=0, workers=1)

    def context(packing):
        mix = Mix([Source("a", Dataset(tmp_path / "out"), 1, 0, packing)], 256, 0, {})
        batch = pack([mix.read(n) for n in range(mix.windows[0].count)], 256)
        return (batch.positions[batch.targets != IGNORED] + 1).double().mean().item()

    assert (round(context("concatenate")), context("best_fit")) == (74, 100)


def test_a_trillion_tokens_cost_what_a_billion_do(monkeypatch):
    monkeypatch.setattr(packed_windows, "POOLS", 2)

    def costs(documents):
        corpus = web(documents)
        windows = PackedWindows(corpus, "train", 4096, 0)
        assert windows.tokens > 900 * documents
        assert windows.padding < 0.003
        start_up = corpus.lookups
        tracemalloc.start()
        window = windows.read(10**12)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (corpus.lookups - start_up, peak < 1e6) == (window.begins.sum(), True)
        return np.array([start_up, sum(len(x.patterns) for x in windows._packed[2])])

    assert (costs(10**9) < 2 * costs(10**6)).all()


def test_seed_and_epoch_change_which_documents_share_a_window():
    def together(seed, epoch):
        windows = PackedWindows(Histogram({11: 60}), "train", 30, seed)
        numbers = range(epoch * windows.count, (epoch + 1) * windows.count)
        return {frozenset(windows.read(n).tokens // SPAN) for n in numbers}

    assert together(0, 0) == together(0, 0)
    assert len(together(0, 0) & (together(1, 0) | together(0, 1))) < 3


def test_the_order_is_what_stored_positions_assume():
    """A run that resumes under a later release must get the batches that it would have had."""
    windows = PackedWindows(squares(), "train", 512, 7)
    targets = targets_of(windows, range(0, 5000, 25))
    assert (windows.count, zlib.crc32(str(targets).encode())) == (3935, 1883571617)


@settings(max_examples=30)
@given(
    documents=histograms,
    lengths=st.lists(st.sampled_from([8, 16, 24, 128]), min_size=2, max_size=4),
    share=st.floats(0, 0.4),
)
def test_later_runs_replay_nothing_at_any_length_or_say_so(small_pools, documents, lengths, share):
    corpus, seen, origin, epoch = Histogram(documents), Counter(), {}, 0
    for seed, length in enumerate(lengths):
        mix = Mix([Source("a", corpus, 1, 0, "best_fit")], length, seed, origin)
        (windows,) = mix.windows
        assert (windows.start.epoch > epoch) == bool(windows.new_epoch_reason)
        taken = int(share * windows.count)
        seen.update(targets_of(mix, (n for n in range(taken) if windows.position(n).epoch == 0)))
        origin, epoch = json.loads(json.dumps(mix.positions(taken))), windows.position(taken).epoch
    assert set(seen.values()) <= {1}


def test_a_new_length_gives_up_about_a_sixteenth_of_an_epoch_at_most():
    corpus = squares()
    before = PackedWindows(corpus, "train", 128, 0)
    for taken in (1, 5000):
        after = PackedWindows(corpus, "train", 1024, 0, start=before.position(taken))
        assert 0 <= after.epochs(0) - before.epochs(taken) < 1 / 15


@given(parts=st.lists(st.integers(0, 90), min_size=1, max_size=3))
@settings(max_examples=10)
def test_going_on_from_a_position_is_going_on(small_pools, parts):
    source = Source("a", Histogram({5: 40, 23: 9, 70: 4}), 1, 0, "best_fit")
    whole, origin = Mix([source], 16, 0, {}), {}
    for first, size in zip(accumulate([0, *parts]), parts, strict=False):
        mix = Mix([source], 16, 0, origin)
        assert targets_of(mix, range(size)) == targets_of(whole, range(first, first + size))
        origin = mix.positions(size)


@pytest.mark.parametrize("packings", [("concatenate", "best_fit"), ("best_fit", "concatenate")])
def test_another_packing_begins_a_new_epoch_and_says_so(data, packings):
    old, new = (Source("a", Dataset(data), 1, 0, packing) for packing in packings)
    for taken, epoch in ((0, 0), (5, 1)):
        (windows,) = Mix([new], 64, 0, Mix([old], 64, 0, {}).positions(taken)).windows
        assert windows.epochs(0) == epoch
        assert ("data.packing" in (windows.new_epoch_reason or "")) == bool(epoch)
