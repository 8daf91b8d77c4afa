"""What `--change` and `init_from` make of data that the run has partly read."""

import random
import shutil

import pytest

from data_prep.overlap import may_overlap
from data_prep.prepare import prepare
from pretrain.data.repeats import check_planned_repeats
from pretrain.data.sources import Source, validation_leak_notice
from pretrain.errors import UserError
from tests.data_prep.corpora import write_corpus
from tests.pretrain.small_runs import small_config
from tests.pretrain.steering import Run, launch

ALLOW = "data.allow_repeats=true"
KEYS = ("train.seq_len=128", "train.global_batch=40", "train.steps=3")


def documents(seed, count=120, sizes=(100, 300)):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randint(*sizes) // 2).hex() for _ in range(count)]


def prepared(folder, texts, share=0):
    folder.mkdir()
    return prepare(
        [write_corpus(folder, texts)], folder / "data", validation_share=share, workers=1
    )


def train_one_step(run):
    run.train("train.stop_after=1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has three data sets, and a run that has read a fifth of the first."""
    folder = tmp_path_factory.mktemp("repeats")
    prepared(folder / "old", documents(0))
    prepared(folder / "grown", documents(0, 121))
    prepared(folder / "other", documents(1))
    launch(1, train_one_step, Run(folder / "old/data", folder / "run", *KEYS))
    return folder


@pytest.fixture(params=["--change", "init_from"])
def go_on(request, folder, tmp_path):
    def spec(name, *keys):
        data = name and folder / name / "data"
        if request.param == "--change":
            return Run(data, folder / "run", *KEYS).spec(*keys, change=True)
        return Run(data, tmp_path / "child", *KEYS).spec(f"init_from={folder}/run", *keys)

    return spec


def first_tokens(spec):
    ranges = (x for n in range(40) for x in spec.mix.windows[0].ranges(n))
    return {place for start, stop in ranges for place in range(start, stop)}


@pytest.mark.parametrize(
    ("name", "key", "reason"),
    [
        ("grown", "seed=0", "seems to have documents of"),
        (None, "data.sources.renamed.path={}/grown/data", "renamed seems to have documents of"),
        ("old", "data.min_length=150", "was read with another min_length"),
        ("old", "data.max_length=200", "was read with another max_length"),
        ("old", "data.packing=best_fit", "another data.packing"),
        ("old", "train.seq_len=4096", "cut too finely"),
    ],
)
def test_a_restart_or_a_replacement_must_be_asked_for(go_on, folder, name, key, reason):
    with pytest.raises(UserError, match=f"{reason}.*{ALLOW}"):
        go_on(name, key.format(folder))
    (said,) = go_on(name, key.format(folder), ALLOW).repeats
    assert reason in said


def test_a_grown_corpus_beside_the_old_one_repeats_it_too(go_on, folder):
    with pytest.raises(UserError, match="grown seems to have documents of"):
        go_on(None, *(f"data.sources.{x}.path={folder / x}/data" for x in ("old", "grown")))


def test_what_repeats_nothing_needs_no_leave(go_on, folder):
    both = [f"data.sources.{name}.path={folder / name}/data" for name in ("old", "other")]
    for spec in (go_on("other"), go_on("old", "train.seq_len=256"), go_on(None, *both)):
        assert spec.repeats == []


def test_a_grown_corpus_has_a_shuffle_of_its_own(go_on, folder, tmp_path):
    seen = first_tokens(Run(folder / "old/data", tmp_path / "new", *KEYS).spec())
    anew = first_tokens(Run(folder / "grown/data", tmp_path / "new", *KEYS).spec())
    found = first_tokens(go_on("grown", ALLOW))
    assert len(seen & anew) > 0.9 * len(seen)
    assert len(seen & found) < 0.5 * len(seen)  # a fifth is expected
    assert found == first_tokens(go_on("grown", ALLOW))


def test_a_replaced_data_set_that_is_gone_may_have_had_anything(go_on, folder):
    shutil.move(folder / "old", folder / "moved")
    try:
        with pytest.raises(UserError, match=r"no longer in \S+/old/data to compare"):
            go_on("other")
        assert go_on("moved", "train.global_batch=2").repeats == []
    finally:
        shutil.move(folder / "moved", folder / "old")


def test_a_queued_child_is_refused_before_it_waits(tmp_path):
    def config(*keys):
        return small_config(tmp_path / "data", tmp_path / "run", *keys)

    with pytest.raises(UserError, match="another min_length"):
        check_planned_repeats(config("data.min_length=9"), config())
    with pytest.raises(UserError, match="another max_length"):
        check_planned_repeats(config("data.max_length=9"), config())
    check_planned_repeats(config("data.min_length=9"), config("data.max_length=8"))
    for key in (ALLOW, "init.data_position=false", "data.min_length=0"):
        check_planned_repeats(config("data.min_length=9", key), config())


@pytest.mark.parametrize("sizes", [(20, 60), (40, 40)])
def test_overlap_is_found_however_a_corpus_was_remade(tmp_path, sizes):
    texts, more = documents(0, 1000, sizes), documents(1, 1000, sizes)
    old = prepared(tmp_path / "old", texts)
    remade = {
        "appended": texts + more,
        "prepended": more + texts,
        "shuffled": random.Random(0).sample(texts + more, 2000),
        "sampled": texts[50::40],
        "shorter": [text for text in texts if len(text) <= 40],
    }
    for name, content in remade.items():
        assert may_overlap(old, prepared(tmp_path / name, content)), name
    assert not may_overlap(old, prepared(tmp_path / "other", documents(2, 300, (20, 600))))


def test_a_mix_of_validation_shares_is_warned_of(tmp_path):
    small, large = (prepared(tmp_path / str(x), documents(0), x) for x in (0.1, 0.5))

    def notice(*sources):
        return validation_leak_notice([Source(*x, 0) for x in sources])

    assert "b holds out 0.5 of its documents and a 0.1" in notice(("a", small, 1), ("b", large, 0))
    assert notice(("a", small, 0), ("b", large, 1)) is None
    assert notice(("a", small, 1), ("b", small, 1)) is None
