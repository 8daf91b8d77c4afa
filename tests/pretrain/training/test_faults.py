"""Signals, crashes, hangs and bad batches, on real ranks that run as they would under srun."""

import json
import math
import os
import shutil
import signal
import time

import pytest
import torch.distributed as dist

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.errors import RESUME_ME
from pretrain.report.runs import load_groups
from pretrain.runs.folder import read_record
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import read_rows
from pretrain.training.preflight import preflight
from tests.pretrain.attempts import KEYS, assert_ends_unbroken, attempt, before_step
from tests.pretrain.small_runs import assert_same_state, small_config
from tests.test_docs import example


@pytest.fixture
def config(data, tmp_path):
    return small_config(data, tmp_path / "run", *KEYS)


def raise_signal(_, number):
    os.kill(os.getpid(), number)


def test_a_signal_to_any_one_rank_saves_that_step_on_all(config, unbroken):
    for rank, step, number in [
        (0, 1, signal.SIGTERM),
        (1, 3, signal.SIGUSR1),
        (1, 4, signal.SIGINT),
    ]:
        codes, log = attempt(config, before_step, rank, step, raise_signal, number)
        assert codes == [RESUME_ME, RESUME_ME], log
        assert latest_checkpoint(config.run_dir).step == step
        assert read_record(config.run_dir).status == "KILLED"
    assert_ends_unbroken(config, unbroken)


def crash(_):
    raise ZeroDivisionError("the first cause")


def test_a_crash_on_one_rank_ends_all_and_is_printed_once(config):
    codes, log = attempt(config, before_step, 1, 3, crash)
    assert codes == [1, 1]
    assert log.count("pretrain train:") == log.count("ZeroDivisionError: the first cause") == 1
    assert "exit code 1\nrank 1 failed" in (config.run_dir / "failure.txt").read_text()
    assert read_record(config.run_dir).status == "FAILED"
    assert latest_checkpoint(config.run_dir).step == 2


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("train-000000.tar", "data.packing=concatenate"),
        ("train-000000.tar", "data.packing=best_fit"),
        ("validation-000000.tar", "validation.sequences=8"),
    ],
)
def test_a_shard_whose_copy_was_interrupted_stops_the_run(data, tmp_path, name, key):
    shard = shutil.copytree(data, tmp_path / "copy") / name
    content = shard.read_bytes()
    shard.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    codes, log = attempt(small_config(shard.parent, tmp_path / "run", *KEYS, key))
    assert codes == [2, 2], log
    assert log.count(f"{shard} fails its checksum") == 1


def never_join_in(_):
    time.sleep(1000)


def test_a_hang_ends_with_each_ranks_stack(config):
    config.parallel.timeout = 4
    codes, log = attempt(config, before_step, 1, 2, never_join_in)
    assert codes == [1, 1]
    assert log.count("no step ended within 4 s") == 1
    waiting, culprit = log.split("rank 0:")[1].split("rank 1:")
    assert "all_reduce" in waiting
    assert "never_join_in" in culprit


def poison(trainer, steps):
    weight = trainer.model.attention_layers()[0].qkv.weight
    weight.register_hook(lambda gradient: gradient * (math.inf if trainer.step in steps else 1))


def test_a_batch_with_a_bad_gradient_is_logged_and_can_be_skipped_by_name(config, data, tmp_path):
    codes, log = attempt(config, before_step, 1, 1, poison, [3])
    assert codes == [0, 0]
    assert "Step 3 was skipped" in log
    (entry,) = map(json.loads, (config.run_dir / "skipped_batches.jsonl").read_text().splitlines())
    spec = preflight(config)
    assert entry["step"] == 3
    for logged, sequence in zip(entry["sequences"], range(8, 12), strict=True):
        stream = [spec.sources[0].dataset.read("train", *x)[0].tolist() for x in logged["tokens"]]
        assert sum(stream, []) == spec.mix.read(sequence).tokens.tolist()  # noqa: RUF017

    named = small_config(data, tmp_path / "named", *KEYS, "data.skip_batches=[3]")
    assert attempt(named)[0] == [0, 0]
    assert [row["loss"] is None for row in read_metrics(named.run_dir)] == [
        x == 2 for x in range(6)
    ]
    assert_same_state(named.run_dir, config.run_dir)


def poison_and_die(step):
    before_step(0, 1, poison, [2, 4])
    before_step(0, step, raise_signal, signal.SIGKILL)


def test_steps_that_are_repeated_after_a_kill_leave_no_trace(config):
    config.checkpoint.every = 6
    assert attempt(config, poison_and_die, 5)[0][0] == -signal.SIGKILL
    assert attempt(config, poison_and_die, 7)[0] == [0, 0]
    assert [row["step"] for row in read_rows(config.run_dir / "skipped_batches.jsonl")] == [2, 4]
    assert not list(config.run_dir.glob("rewound-*"))


def test_repeated_skips_stop_the_run_and_the_next_try_sets_them_aside(config):
    config.train.steps, config.checkpoint.every = 50, 8
    codes, log = attempt(config, before_step, 0, 1, poison, range(2, 50))
    assert codes == [2, 2]
    assert log.count("not finite for 10 steps in a row, up to step 11") == 1

    before, aside = read_record(config.run_dir).key, config.run_dir / "rewound-1"
    config.train.stop_after = 9
    codes, log = attempt(config)
    assert codes == [0, 0] and "Rewound to step 8" in log
    assert [len(read_metrics(x)) for x in (config.run_dir, aside)] == [9, 11]
    assert read_record(aside).key == before != read_record(config.run_dir).key
    assert load_groups([aside])  # the report takes it, though it has no checkpoint


def test_a_rate_that_learns_to_be_negative_stops_the_run(data, tmp_path):
    """The manual's example, without the exp that keeps its slopes positive."""
    source = example("architecture.md", "python")
    (tmp_path / "good.py").write_text(source)
    (tmp_path / "bad.py").write_text(source.replace(".log()", "").replace(".exp()", ""))
    for name, code in (("good", 0), ("bad", 2)):
        keys = [f"model.encoding={tmp_path / name}.py:LearnedSlopes", "train.lr=0.2"]
        codes, log = attempt(small_config(data, tmp_path / name, *keys))
        assert codes == [code]
    assert "bad.py:LearnedSlopes returned a negative rate" in log


def see_an_older_listing():
    from pretrain.checkpoint import finding

    paths = finding.checkpoint_paths
    if dist.get_rank() == 0:
        finding.checkpoint_paths = lambda run: paths(run)[:-1] if run.name == "run" else paths(run)


def test_all_ranks_start_from_the_step_that_rank_0_sees(data, unbroken, tmp_path):
    keys = [*KEYS, f"init_from={unbroken}", "train.steps=1"]
    assert attempt(small_config(data, tmp_path / "racing", *keys), see_an_older_listing)[0] == [
        0,
        0,
    ]
    assert attempt(small_config(data, tmp_path / "pinned", *keys, "init.step=4"))[0] == [0, 0]
    assert_same_state(tmp_path / "racing", tmp_path / "pinned")
