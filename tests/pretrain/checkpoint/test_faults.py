"""Kills, full disks and damage, as real ranks save and resume."""

import contextlib
import os
import resource
import shutil
import signal
import time

import pytest

from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.errors import UserError
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import append_rows, read_rows
from pretrain.training.preflight import preflight
from tests.pretrain.attempts import KEYS, assert_ends_unbroken, attempt, before_step, kept
from tests.pretrain.small_runs import command, small_config

pytestmark = pytest.mark.quick


@pytest.fixture
def config(data, tmp_path):
    return small_config(data, tmp_path / "run", *KEYS)


def kill_while_sealing(step):
    from pretrain.checkpoint import saving

    seal = saving.seal

    def patched(folder, metadata, *others):
        if metadata.step == step:
            os.kill(os.getpid(), signal.SIGKILL)
        seal(folder, metadata, *others)

    saving.seal = patched


def test_a_kill_in_the_middle_of_a_save(config, unbroken):
    codes, log = attempt(config, kill_while_sealing, 4)
    assert codes == [-signal.SIGKILL, 1]
    assert "rank 1 lost its connection" in log
    assert "Traceback" not in log
    assert kept(config.run_dir) == ["partial", "step-00000002"]
    assert "Resuming" in assert_ends_unbroken(config, unbroken)
    assert kept(config.run_dir) == ["step-00000004", "step-00000006"]


def fill_the_disk(trainer):
    while not checkpoint_path(trainer.spec.config.run_dir, 2).exists():
        time.sleep(0.01)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_full_disk_on_one_rank(config, unbroken):
    codes, log = attempt(config, before_step, 1, 4, fill_the_disk)
    assert 2 in codes
    assert 0 not in codes
    assert log.count("pretrain train:") == log.count("cannot save step 4") == 1
    assert kept(config.run_dir) == ["step-00000002"]
    assert_ends_unbroken(config, unbroken)


def flip_a_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "offset"), [("moments-00001.safetensors", -5), ("manifest.json", 400)]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(config, unbroken, file, offset):
    shutil.copytree(unbroken, config.run_dir)
    flip_a_bit(checkpoint_path(config.run_dir, 6) / file, offset)
    append_rows(config.run_dir / "evaluations.jsonl", [{"step": 4}, {"step": 6}])
    (config.run_dir / "evaluation-6-ab12cd").mkdir()
    log = assert_ends_unbroken(config, unbroken)
    assert log.count("step-00000006 is damaged") == 1
    aside = config.run_dir / "rewound-1"
    assert kept(aside) == ["step-00000006"]
    assert list(config.run_dir.glob("**/evaluation-6-*")) == [aside / "evaluation-6-ab12cd"]
    for place, steps in ((config.run_dir, [4]), (aside, [4, 6])):
        assert [row["step"] for row in read_rows(place / "evaluations.jsonl")] == steps


def test_no_flipped_bit_goes_unseen(unbroken, tmp_path):
    folder = shutil.copytree(checkpoint_path(unbroken, 6), tmp_path / "copy")
    sound = Checkpoint(checkpoint_path(unbroken, 6))
    for path in filter(os.path.isfile, folder.rglob("*")):
        for offset in (path.stat().st_size * n // 7 for n in range(7)):
            flip_a_bit(path, offset)
            with contextlib.suppress(UserError):
                found = Checkpoint(folder)
                for state in ("weight", "exp_avg", "exp_avg_sq"):
                    for name in sound.names(state):
                        found.read(name, state)
                pytest.fail(f"byte {offset} of {path.name}")
            flip_a_bit(path, offset)


def test_a_run_with_no_sound_checkpoint_never_starts_anew(config, unbroken):
    shutil.copytree(unbroken, config.run_dir)
    for step in (4, 6):
        flip_a_bit(checkpoint_path(config.run_dir, step) / "weights-00000.safetensors", -5)
    codes, log = attempt(config)
    assert codes == [2, 2]
    assert log.count("cannot be resumed") == 1
    assert kept(config.run_dir) == ["step-00000004", "step-00000006"]
    assert len(read_metrics(config.run_dir)) == 6


def test_an_old_checkpoint_that_was_archived_stops_nothing(config, unbroken, tmp_path):
    config.train.stop_after = 2
    assert attempt(config)[0] == [0, 0]
    path, config.train.stop_after = checkpoint_path(config.run_dir, 2), None
    path.symlink_to(path.rename(tmp_path / "archived"))
    assert_ends_unbroken(config, unbroken)
    assert kept(config.run_dir) == ["step-00000004", "step-00000006"]
    assert Checkpoint(tmp_path / "archived").has_optimizer_state

    shutil.rmtree(config.run_dir / "checkpoints")
    with pytest.raises(UserError, match="its checkpoints are gone"):
        preflight(config)


def test_a_disk_that_is_full_at_the_start_leaves_no_lock(config, unbroken):
    shutil.copytree(unbroken, config.run_dir, ignore=shutil.ignore_patterns(".lock"))
    line = ["train", "tiny", f"data.path={config.data.path}", f"run_dir={config.run_dir}"]
    result = command(
        *line,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert result.returncode == 2
    assert f"cannot write {config.run_dir}/.lock/1" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(config.run_dir.glob(".lock/*"))
