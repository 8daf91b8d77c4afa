import pickle
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.dataset import Dataset
from pretrain.data.batches import Mix
from pretrain.data.loader import validation_sequences
from pretrain.data.sources import open_sources
from pretrain.data.step_contents import StepContents
from pretrain.errors import UserError
from pretrain.model.loss import IGNORED
from tests.pretrain.data.test_answers import pair, source_of
from tests.pretrain.data.test_repeats import KEYS, documents, prepared, train_one_step
from tests.pretrain.small_runs import small_config
from tests.pretrain.steering import Run, launch

TEXTS, EOS = documents(0, 60, (20, 200)), 256


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("lengths") / "web", TEXTS, share=0.3).path


def config_of(path, *keys):
    return small_config(path, path.parent / "run", *keys)


def predictions(windows):
    pairs = (zip(x.tokens.tolist(), x.targets.tolist(), strict=True) for x in windows)
    return Counter(pair for window in pairs for pair in window if pair[1] != IGNORED)


@settings(max_examples=12)
@given(
    least=st.sampled_from([0, 41, 60]),
    most=st.sampled_from([100, 101, 150, 10**6]),
    packing=st.sampled_from(["concatenate", "best_fit"]),
)
def test_an_epoch_and_validation_have_the_documents_in_range_once(web, least, most, packing):
    keys = f"data.min_length={least}", f"data.max_length={most}", f"data.packing={packing}"
    config = config_of(web, *keys, "validation.sequences=1000")
    (source,) = pickle.loads(pickle.dumps(open_sources(config.data)))
    (windows,) = Mix([source], 64, 0, {}).windows
    trained = predictions(map(windows.read, range(windows.count)))
    validated = predictions(read() for read in validation_sequences(source, config))
    kept = [[*text.encode(), EOS] for text in TEXTS if least <= len(text) + 1 <= most]
    assert trained + validated == Counter(pair for ids in kept for pair in pairwise(ids))
    assert trained and validated


def test_answers_are_kept_by_their_documents_length(tmp_path):
    chats = [pair("p" * n, answer) for n, answer in [(3, "A"), (8, "B"), (9, "C"), (40, "D")]]
    path = source_of(tmp_path, chats).dataset.path
    mix = Mix(open_sources(config_of(path, "data.max_length=10").data), 16, 0, {})
    found = predictions(map(mix.read, range(mix.windows[0].count)))
    assert found == Counter(pair for x in (b"pA", b"pB") for pair in pairwise([*x, EOS]))


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
def test_a_run_keeps_its_range_and_may_add_another(web, tmp_path, packing):
    short = f"data.sources.short.path={web}", "data.sources.short.max_length=100"
    long = f"data.sources.long.path={web}", "data.sources.long.min_length=101"
    run = Run(None, tmp_path, *KEYS, *short, f"data.packing={packing}", "train.global_batch=4")
    launch(1, train_one_step, run)
    excerpts = list(StepContents(tmp_path, 1).excerpts())
    assert excerpts and all(x.length == len(TEXTS[x.document]) + 1 <= 100 for x in excerpts)
    assert all(x.tokens == [*TEXTS[x.document].encode(), EOS][x.start : x.stop] for x in excerpts)
    assert run.spec().mix.sources[0].max_length == 100
    with pytest.raises(UserError, match=r"short\.max_length was 100 and is 90\. Add --change"):
        run.spec("data.sources.short.max_length=90")
    assert run.spec(*long, change=True).repeats == []
    with pytest.raises(UserError, match="long was read with another min_length"):
        run.spec(*long, "data.sources.long.min_length=100", change=True)


def test_a_source_without_one_is_stored_as_it_always_was(web):
    config = small_config(None, web.parent / "run", f"data.sources.web.path={web}")
    assert "max_length" not in config.record()["data"]["sources"]["web"]
    assert open_sources(config.data)[0].stream == f"{Dataset(web).fingerprint}:0"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.min_length=50", "data.max_length=49"], "data.max_length.* is below min_length, 50"),
        (["data.max_length=0"], "data.max_length"),
        (["data.max_length=10"], "no document of 0 to 10 tokens; widen"),
        (["data.min_length=50", "data.max_length=50"], "no document of 50 to 50 tokens; widen"),
    ],
)
def test_an_empty_range_is_refused(web, keys, message):
    with pytest.raises(UserError, match=message):
        open_sources(config_of(web, *keys).data)
