"""What a start makes of the steps that the folder has beyond its own. The rows are made up."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.checkpoint.phases import Phase, StoredSource
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.runs.backlog import PendingEvaluation, due_steps
from pretrain.runs.folder import SKIPPED, check_fresh_start, open_run_folder, read_record
from pretrain.runs.metrics import append_metrics, read_metrics
from pretrain.runs.rewinding import go_back, rewind_target
from pretrain.runs.rows import append_rows, read_rows


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("pretrain.runs.folder.code_version", dict)
    monkeypatch.setattr("os.fsync", lambda _: None)


def job(run_dir, first, last, lr=1, fingerprint="a", **sections):
    """Train the steps after `first`. A step's loss tells the settings that it had."""
    config = Config(run_dir=run_dir, train={"lr": lr}, **sections)
    phases = [Phase(0, 8, 64, "concatenate", {"web": StoredSource(fingerprint, 1, 0, "")}, {})]
    go_back(config, first, phases)
    record = open_run_folder(config, first, phases)
    for step in range(first + 1, last + 1):
        append_metrics(run_dir, {"step": step, "loss": lr + ord(fingerprint) / 1000})
        append_rows(run_dir / SKIPPED, [{"step": step}])
    return record


def curve(run_dir):
    return {row["step"]: row["loss"] for row in read_metrics(run_dir)}


JOBS = st.tuples(st.integers(0, 5), st.integers(0, 4), st.integers(1, 2), st.sampled_from("aaab"))


@settings(max_examples=30)
@given(st.lists(JOBS, min_size=2, max_size=5))
def test_an_mlflow_run_never_gets_two_values_for_a_step_and_no_curve_is_lost(jobs):
    with tempfile.TemporaryDirectory() as name:
        run, last, uploaded, curves = Path(name), 0, {}, set()
        for back, steps, *chosen in jobs:
            first = max(0, last - back)
            key, last = job(run, first, first + steps, *chosen).key, first + steps
            for step, loss in curve(run).items():
                assert uploaded.setdefault((key, step), loss) == loss
            assert [row["step"] for row in read_rows(run / SKIPPED)] == [*range(1, last + 1)]
            curves |= set(curve(run).values())
        # A job with no step repeats nothing, and so may have dropped the only rows of a setting.
        if all(steps for _, steps, *_ in jobs):
            assert curves == {x for y in (run, *run.glob("rewound-*")) for x in curve(y).values()}


def test_a_requeue_in_another_layout_stays_the_same_run(tmp_path):
    key = job(tmp_path, 0, 10).key
    PendingEvaluation(tmp_path, 10).open()
    with (tmp_path / SKIPPED).open("ab") as file:
        file.write(b"\0\0\n")
    record = job(tmp_path, 4, 6, parallel={"data": 2}, checkpoint={"keep": 5})
    assert (record.key, record.reached, record.rewind_targets()) == (key, 10, set())
    assert not due_steps(tmp_path) and not list(tmp_path.glob("rewound-*"))
    assert job(tmp_path, 6, 7, lr=2).key != key  # MLflow has steps 7 to 10 at the old rate


def test_a_score_whose_checkpoint_is_gone_is_set_aside(tmp_path):
    job(tmp_path, 0, 6)
    append_rows(tmp_path / "evaluations.jsonl", [{"step": 6}, {"step": 4}])
    assert job(tmp_path, 4, 6).rewind_targets() == {4}
    assert list(read_rows(tmp_path / "evaluations.jsonl")) == [{"step": 4}]
    assert job(tmp_path, 2, 6).rewind_targets() == {2}


def test_an_attempt_with_no_checkpoint_is_set_aside_too_even_through_a_kill(tmp_path):
    job(tmp_path, 0, 3)
    before, config = curve(tmp_path), Config(run_dir=tmp_path)
    go_back(config, 0)  # and no more
    assert rewind_target(config, None) is None
    job(tmp_path, 0, 1, lr=2)
    assert [curve(x) for x in tmp_path.glob("rewound-*")] == [before]
    assert read_record(tmp_path / "rewound-1").rewinding is None


def test_a_killed_run_whose_checkpoints_were_purged_does_not_start_anew(tmp_path):
    job(tmp_path, 0, 4, checkpoint={"every": 2})
    check_fresh_start(tmp_path)  # its first save may not have ended
    append_metrics(tmp_path, {"step": 5})
    with pytest.raises(UserError, match="its checkpoints are gone"):
        check_fresh_start(tmp_path)
