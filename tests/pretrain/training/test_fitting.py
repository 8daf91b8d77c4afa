"""The defaults that depend on the device: dtype, micro-batch and ZeRO stage."""

from unittest import mock

import pytest
import torch

from pretrain.config import Config
from pretrain.config.model_options import ModelOptions
from pretrain.parallel.devices import available_bytes, share_of_machine
from pretrain.planning.plan import make_plan
from pretrain.runs.loading import load_config
from pretrain.training.fitting import with_dtype
from pretrain.training.memory import memory
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import small_config


def on_gpu(preset, keys="", gigabytes=80):
    return make_plan(load_config(preset, keys.split()), gpu_bytes=gigabytes * 1e9)


@pytest.mark.parametrize(("major", "dtype"), [(0, "float32"), (7, "float32"), (8, "bfloat16")])
def test_a_gpu_that_has_bfloat16_gets_it(monkeypatch, major, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: major > 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert with_dtype(Config()).train.dtype == dtype
    assert with_dtype(Config(train={"dtype": "float32"})).train.dtype == "float32"


@pytest.mark.parametrize("gigabytes", [12, 24, 40, 80])
def test_the_micro_batch_is_the_largest_that_leaves_a_margin(gigabytes):
    plan = on_gpu("360m", gigabytes=gigabytes)
    doubled = load_config("360m", [f"train.micro_batch={2 * plan.config.micro_batch}"])
    assert memory(plan.model, doubled, "cuda").total > 0.8 * gigabytes * 1e9
    assert plan.on_gpu.total <= 0.8 * gigabytes * 1e9 or plan.config.micro_batch == 1


@pytest.mark.parametrize(
    ("keys", "micro_batch", "zero"),
    [
        ("", 16, 1),
        ("train.global_batch=16", 16, 2),
        ("train.global_batch=34", 2, 1),
        ("train.micro_batch=64", 64, 1),
        ("parallel.pipeline=2", 2, 1),
        ("evaluation.every=500 evaluation.gpu=0", 2, 1),
        ("evaluation.every=500 evaluation.gpu=1", 16, 1),
        ("parallel.zero=null", 16, 1),
        ("parallel.zero=3", 16, 3),
    ],
)
def test_the_micro_batch_and_the_zero_stage_follow_the_config(keys, micro_batch, zero):
    config = on_gpu("125m", keys).config
    assert (config.micro_batch, config.zero_stage) == (micro_batch, zero)


def test_a_run_stores_its_dtype_and_not_its_gpus_micro_batch(data, tmp_path):
    spec = preflight(small_config(data, tmp_path, "train.global_batch=256"), for_gpu=True)
    filled = spec.filling_gpu(80e9).config
    assert (spec.config.micro_batch, filled.micro_batch) == (32, 256)
    assert filled.record() == spec.metadata.settings
    assert [filled.record()["train"][x] for x in ("dtype", "micro_batch")] == ["bfloat16", None]


def test_runs_that_share_a_gpu_each_count_on_their_part(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70e9, 80e9))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for slots, expected in ((2, 70e9), (3, 40e9), (8, 20e9)):
        with mock.patch.dict("os.environ", share_of_machine(0, slots, 1)):
            assert available_bytes(torch.device("cuda")) == expected


def test_new_models_get_balanced_slopes_but_not_those_with_measured_results():
    assert Config().model.slope_order == load_config("125m").model.slope_order == "balanced"
    assert ModelOptions().slope_order == "standard"  # what an export without the key has
    for preset in ("tiny", "demo", "study", "recall"):
        config = with_dtype(load_config(preset), for_gpu=False)
        found = config.model.slope_order, config.zero_stage, config.train.dtype
        assert found == ("standard", 2, "float32")
