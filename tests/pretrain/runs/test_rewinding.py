"""`--rewind`, and the warnings that name it, against runs that never needed one."""

import itertools
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.cli.main import main
from pretrain.config.data import DataConfig
from pretrain.errors import UserError
from pretrain.runs.folder import open_run_folder, read_record
from pretrain.runs.metrics import read_metrics
from pretrain.runs.pins import pin, unpin
from pretrain.runs.rewinding import go_back, rewind_target
from pretrain.runs.rows import append_rows, read_rows
from pretrain.training.notices import without_effect
from tests.pretrain.attempts import kept
from tests.pretrain.small_runs import assert_same_curve, assert_same_state
from tests.pretrain.steering import Run, launch

KEYS, SKIP = ("train.steps=6", "checkpoint.every=2"), "data.skip_batches=[3]"


def story(data, folder):
    Run(data, folder / "unbroken", *KEYS, SKIP).train()
    Run(data, folder / "spiked", *KEYS).train()
    append_rows(folder / "spiked/evaluations.jsonl", [{"step": 2}, {"step": 6}])
    for name in ("export-2", "export-6", "evaluation-6-ab12cd"):
        (folder / "spiked" / name).mkdir()
    run = Run(data, shutil.copytree(folder / "spiked", folder / "run"), *KEYS)
    extended = Run(data, shutil.copytree(folder / "spiked", folder / "extended"), *KEYS)
    pin(extended.folder, 4, folder / "child")
    extended.train("train.steps=12", "checkpoint.keep=1")
    again = Run(data, shutil.copytree(folder / "spiked", folder / "again"), *KEYS)
    again.train("checkpoint.keep=1", "checkpoint.every=1", rewind=4)
    return [run.train(SKIP, f"train.stop_after={stop}", rewind=2) for stop in (3, 6)]


@pytest.fixture(scope="module")
def told(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewinding")
    return folder, launch(1, story, data, folder)


@pytest.fixture
def spiked(data, told, tmp_path):
    return Run(data, shutil.copytree(told[0] / "spiked", tmp_path / "run"), *KEYS)


def test_a_rewound_run_is_the_one_that_skipped_from_the_start(told):
    folder, (first, requeued) = told
    assert_same_curve(read_metrics(folder / "run"), read_metrics(folder / "unbroken"), limit=0)
    assert_same_state(folder / "run", folder / "unbroken")
    assert "Rewound to step 2" in first
    assert "data.skip_batches: [] -> ['3']" in first
    assert "warning" not in first + requeued
    assert "not rewound again" in requeued
    assert [start.step for start in read_record(folder / "run").starts] == [0, 2, 3]


def assert_set_aside(run_dir, before):
    aside = run_dir / read_record(run_dir).starts[1].rewind.folder
    assert kept(aside) == ["step-00000004", "step-00000006"]
    assert read_metrics(aside) == read_metrics(before)
    for place, steps in ((run_dir, [2]), (aside, [2, 6])):
        assert [row["step"] for row in read_rows(place / "evaluations.jsonl")] == steps
    assert [x.name for x in run_dir.glob("e*-*")] == ["export-2"]
    assert len(list(aside.glob("e*-6*"))) == 2
    assert read_record(aside).key == read_record(before).key != read_record(run_dir).key
    return aside


def test_what_came_after_is_a_run_of_its_own(told):
    folder = told[0]
    assert_same_state(assert_set_aside(folder / "run", folder / "spiked"), folder / "spiked")
    assert [x.name for x in folder.glob("run/rewound-*")] == ["rewound-1"]
    assert read_record(folder / "run").starts[1].rewind.key is None  # it began as a copy


def test_a_finished_schedule_a_pinned_step_and_a_rewinds_target_are_kept(told):
    assert kept(told[0] / "extended") == ["step-00000004", "step-00000006", "step-00000012"]
    assert kept(told[0] / "again") == ["step-00000004", "step-00000006"]


def test_a_rewind_may_not_take_away_a_step_that_a_queued_job_needs(spiked, tmp_path):
    pin(spiked.folder, 6, spiked.folder / "export-6")
    pin(checkpoint_path(spiked.folder, 4), 4, tmp_path / "child")
    assert spiked.spec(rewind=4).rewinds
    with pytest.raises(UserError, match=f"queued for {tmp_path}/child, and needs step 4"):
        spiked.spec(rewind=2)
    unpin(spiked.folder, tmp_path / "child")
    assert spiked.spec(rewind=2).rewinds


def test_only_another_attempt_rewinds_again(data, told):
    run = Run(data, told[0] / "run", *KEYS, SKIP)
    assert not run.spec("parallel.data=2", "checkpoint.every=1", rewind=2).rewinds
    assert not run.spec("model.length_scale=length", "data.allow_repeats=true", rewind=2).rewinds
    assert run.spec("data.skip_batches=[3-4]", rewind=2).resume.step == 2
    assert run.spec(rewind=4).resume.step == 4
    with pytest.raises(UserError, match="To extend it, leave the flag out"):
        run.spec("train.steps=60", rewind=2)


def start(config, asked):
    """What a job does to its folder."""
    target = rewind_target(config, asked)
    step = (target or latest_checkpoint(config.run_dir)).step
    go_back(config, step, rewinds=bool(target))
    open_run_folder(config, step, (), asked)


class Killed(BaseException):
    pass


def is_killed(config, moment):
    calls, writes = itertools.count(), ("rename", "mkdir", "truncate")

    def watch(_, event, function):
        if event == "c_return" and function.__name__ in writes and next(calls) == moment:
            raise Killed

    sys.setprofile(watch)
    try:
        start(config, 2)
    except Killed:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("asked", [2, None])
def test_a_rewind_that_is_cut_short_loses_nothing(spiked, tmp_path, monkeypatch, asked):
    monkeypatch.setattr("pretrain.runs.folder.code_version", dict)
    monkeypatch.setattr("data_prep.atomic.fsync", lambda _: None)
    config = spiked.config(SKIP)
    for moment in itertools.count():
        config.run_dir = shutil.copytree(spiked.folder, tmp_path / str(moment))
        if not is_killed(config, moment):
            break
        has_begun = read_record(config.run_dir) != read_record(spiked.folder)
        start(config, asked)
        folders = [x.name for x in config.run_dir.glob("rewound-*")]
        assert folders == ["rewound-1"] * bool(asked or has_begun)
        if asked or has_begun:
            assert_set_aside(config.run_dir, spiked.folder)
        last = 2 if asked or has_begun else 6
        assert latest_checkpoint(config.run_dir).step == len(read_metrics(config.run_dir)) == last
    assert moment > 10


def test_checkpoints_behind_links_stay_where_they_are(spiked, told, tmp_path):
    newest, own = checkpoint_path(spiked.folder, 6), spiked.folder / "checkpoints"
    own.symlink_to(own.rename(tmp_path / "scratch"))
    newest.rename(tmp_path / "archived")
    newest.symlink_to("../archived")
    start(spiked.config(), 2)
    assert_same_state(assert_set_aside(spiked.folder, told[0] / "spiked"), told[0] / "spiked")
    assert (tmp_path / "scratch/rewound-1/step-00000004").is_dir()


def test_a_step_that_cannot_be_resumed_is_refused(spiked, data, tmp_path):
    with pytest.raises(UserError, match="has not kept step 3; choose one of 2, 4, 6"):
        spiked.spec(rewind=3)
    Checkpoint(checkpoint_path(spiked.folder, 2)).drop_optimizer_state()
    with pytest.raises(UserError, match="has weights only"):
        spiked.spec(rewind=2)
    with pytest.raises(UserError, match="has no checkpoint"):
        Run(data, tmp_path / "new").spec(rewind=2)


def test_settings_that_come_too_late_name_the_flag(spiked, told):
    def said(*keys):
        return "".join(without_effect(spiked.spec(*keys)))

    assert said() == said("data.skip_batches=[7-9]") == ""
    assert "add --rewind 4" in said("data.skip_batches=[5-9]")
    assert "--rewind would need an earlier" in said("data.skip_batches=[2]")
    warning = said(f"init_from={told[0]}/spiked", "init.step=2")
    assert "init.step is now 2" in warning
    assert "--rewind STEP" in warning


SPANS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5)), max_size=4)


@given(SPANS, SPANS)
def test_the_first_step_that_two_lists_skip_differently(first, second):
    one, other = (DataConfig(skip_batches=[f"{a}-{a + n}" for a, n in x]) for x in (first, second))
    sets = [{step for a, n in x for step in range(a, a + n + 1)} for x in (first, second)]
    assert one.first_other_skip(other) == min((sets[0] ^ sets[1]) - {0}, default=None)


def test_submit_queues_a_finished_run_again(spiked):
    line = ["submit", f"{spiked.folder}/config.yaml", f"run_dir={spiked.folder}", "--dry-run"]
    assert main([*line, "--rewind", "2", SKIP]) == 0
    scripts = {x.stem: x.read_text() for x in spiked.folder.glob("slurm/*.sbatch")}
    assert "train config.yaml --rewind=2 &\n" in scripts["train"]
    assert "export" in scripts
    assert kept(spiked.folder)[-1] == "step-00000006"
