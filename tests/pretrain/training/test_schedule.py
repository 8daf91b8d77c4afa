import math

import pytest

from pretrain.config.training import TrainConfig
from pretrain.runs.folder import read_record
from pretrain.runs.metrics import read_metrics
from pretrain.training.notices import without_effect
from pretrain.training.schedule import learning_rate
from tests.pretrain.steering import Run, launch

pytestmark = pytest.mark.quick


def test_schedule():
    train = TrainConfig(steps=13, warmup=0.15, lr=2, final_lr=0.1)
    assert [learning_rate(train, step) for step in (1, 2, 3, 8, 13)] == pytest.approx(
        [1, 2, 2, 1.1, 0.2]
    )


def test_warmup_stable_decay():
    train = TrainConfig(steps=10, schedule="wsd", warmup=0.2, cooldown=0.4, lr=2, final_lr=0.5)
    assert [learning_rate(train, step) for step in range(1, 11)] == pytest.approx(
        [1, 2, 2, 2, 2, 2, 1.75, 1.5, 1.25, 1]
    )


def test_steps_take_the_place_of_shares(data, tmp_path):
    keys = {"steps": 6, "schedule": "wsd", "lr": 2, "final_lr": 0}
    train = TrainConfig(**keys, warmup_steps=1, cooldown_steps=2)
    assert [learning_rate(train, step) for step in range(1, 7)] == [2, 2, 2, 2, 1, 0]
    with pytest.raises(ValueError, match=r"warmup_steps \(7\) is above"):
        TrainConfig(**keys, warmup_steps=7)
    with pytest.raises(ValueError, match=r"longer than train\.steps"):
        TrainConfig(**keys, warmup=0.5, cooldown_steps=4)
    spec = Run(data, tmp_path).spec(
        "train.warmup=1", "train.warmup_steps=1", "train.cooldown_steps=1"
    )
    assert [x.split()[0] for x in without_effect(spec)] == ["train.warmup", "train.cooldown_steps"]


def extend(run):
    run.train("train.steps=8", "train.stop_after=4")
    return [run.train("train.steps=80", f"train.stop_after={stop}") for stop in (5, 6)]


def test_an_extended_run_keeps_its_warm_up(data, tmp_path):
    run = Run(data, tmp_path, "train.warmup=0.25", "train.final_lr=0")
    first, second = launch(1, extend, run)
    expected = [0.01 * (1 + math.cos(math.pi * (step - 3) / 77)) / 2 for step in (5, 6)]
    assert [row["lr"] for row in read_metrics(tmp_path)[4:]] == pytest.approx(expected)
    assert "from step 5 on:\n  train.steps: 8 -> 80\n" in first
    assert "the learning rate was 0.00905, and is now 0.01" in first
    assert "keeps its warm-up of 2 steps" in second
    assert read_record(tmp_path).starts[1].changes["train.steps"] == "80"
    assert run.spec("train.steps=80", "train.warmup=0.5").schedule.warmup_steps == 40
    assert run.spec("train.steps=80", "train.warmup_steps=9").schedule.warmup_steps == 9
