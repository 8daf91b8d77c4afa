"""Skipping outlying gradients, against the formula and against skipping those steps by name."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.config.training import TrainConfig
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import read_rows
from pretrain.training.spikes import MOST_IN_A_ROW, SpikeGuard
from tests.pretrain.small_runs import assert_same_state
from tests.pretrain.steering import Run, launch

NORMS = st.lists(st.floats(0, 1e30) | st.floats(1, 2) | st.just(math.inf), max_size=60)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=20))
def test_the_limit_is_so_many_deviations_above_the_windows_mean(norms):
    guard, last = SpikeGuard(TrainConfig(spike_sigmas=3, spike_window=8), norms), norms[-8:]
    expected = np.mean(last) + 3 * np.std(last, ddof=1) if len(last) >= 4 else math.inf
    assert guard.limit() == pytest.approx(expected)
    assert SpikeGuard(TrainConfig(spike_window=8), norms).limit() == math.inf


@given(NORMS, st.integers(0, 90))
def test_skips_end_whatever_comes_and_wherever_the_run_resumes(norms, stop):
    train = TrainConfig(spike_sigmas=2, spike_window=4)
    norms = norms + [10.0**n for n in range(31, 61)]
    unbroken, first = SpikeGuard(train), SpikeGuard(train)
    expected, found = list(map(unbroken.record, norms)), list(map(first.record, norms[:stop]))
    found += map(SpikeGuard(train, first.norms, first.in_a_row).record, norms[stop:])
    assert found == expected
    finite = "".join("x" if x else "." for x, y in zip(found, norms, strict=True) if y < math.inf)
    assert "x" * MOST_IN_A_ROW in finite
    assert "x" * (MOST_IN_A_ROW + 1) not in finite


LAYOUTS = (
    "parallel.data=2",
    "parallel.data=2 parallel.zero=3",
    "parallel.pipeline=2 model.layers=2 train.dtype=bfloat16",  # ZeRO-1's other optimizer
)
KEYS = ("train.steps=5", "checkpoint.every=1")
GUARD = ("train.spike_sigmas=50", "train.spike_window=6")


def story(data, folder):
    from pretrain.training.forward_backward import ForwardBackward
    from pretrain.training.trainer import Trainer

    def train_step(trainer, step=Trainer.train_step, train=ForwardBackward.train):
        factor = 1000 if trainer.step + 1 == 4 else 1
        ForwardBackward.train = lambda self, x, scale, *more: train(self, x, factor * scale, *more)
        return step(trainer)

    Trainer.train_step = train_step
    for layout in LAYOUTS:
        run = Run(data, folder / layout, *KEYS, *layout.split())
        if layout == LAYOUTS[0]:
            Run(data, folder / "named", *run.keys).train("data.skip_batches=[4]")
            run.train("train.stop_after=3")  # the norms are kept even while it is off
        run.train(*GUARD)


def test_a_spike_leaves_weights_and_moments_as_they_were(data, tmp_path):
    launch(2, story, data, tmp_path)
    assert_same_state(tmp_path / LAYOUTS[0], tmp_path / "named")
    for run in (tmp_path / layout for layout in LAYOUTS):
        assert [row["spike"] for row in read_metrics(run)[3:]] == [1, 0]
        assert [row["step"] for row in read_rows(run / "skipped_batches.jsonl")] == [4]
        before, after = (Checkpoint(checkpoint_path(run, step)) for step in (3, 4))
        assert after.optimizer_steps == 3
        for state in ("weight", "exp_avg", "exp_avg_sq"):
            assert all(before.read(x, state).equal(after.read(x, state)) for x in before.names())
