"""Each patch is still needed: without it, training fails or goes wrong."""

import inspect
import os
import re

import pytest

from tests.pretrain.small_runs import new_trainer, small_config
from tests.ranks import on_ranks


def first_step_without(patch, config):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import deepspeed.comm.torch

    from pretrain.parallel import patches

    if patch:
        setattr(patches, patch, lambda *_, **__: None)
    if patch == "skip_native_builds":
        deepspeed.ops._probe_compatible_ops = lambda: 1 / 0
    try:
        return new_trainer(config).train_step().grad_norm
    except Exception as error:
        return repr(error)


@pytest.fixture(scope="module")
def without(data, tmp_path_factory):
    def first_step(patch, layout="parallel.tensor=2"):
        config = small_config(data, tmp_path_factory.mktemp("run"), *layout.split())
        return on_ranks(config.parallel.ranks, first_step_without, patch, config)[0]

    return first_step


@pytest.mark.parametrize(
    ("patch", "symptom", "layout"),
    [
        ("allocate_on_cpu", "CUDA|NVIDIA", ""),
        ("schedule_on_cpu", "CUDA|NVIDIA", "parallel.pipeline=2"),
        ("skip_rng_tracker", "rng state", "parallel.tensor=2"),
        ("skip_native_builds", "ZeroDivision", ""),
        ("allow_under_zero", "untested", "train.optimizer=muon"),
        ("pass_layer_input_by_position", "size of tensor", "parallel.data=2 parallel.zero=3"),
    ],
)
def test_training_fails_without(without, patch, symptom, layout):
    assert any(word in str(without(patch, layout)) for word in symptom.split("|"))


def test_deepspeed_still_forces_its_memory_report():
    from deepspeed.runtime import bf16_optimizer

    assert re.search(r"see_memory_usage\(.*force=True", inspect.getsource(bf16_optimizer))


def test_deepspeed_still_asks_for_mlflow():
    from deepspeed.autotuning import autotuner

    assert "import mlflow" in inspect.getsource(autotuner)


def test_the_gradient_is_wrong_without_reconciling(without):
    assert without("reconcile_tensor_parallelism") < 0.99 * without(None)
