"""Each patch is still needed: without it, training fails or goes wrong."""

import collections
import inspect
import os
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretrain.small_runs import new_trainer, small_config
from tests.ranks import on_ranks

pytestmark = pytest.mark.quick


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


def summed_gradients(config):
    """With DeepSpeed's own method and then ours: what it casts, and the sums before the step."""
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    theirs, results = BF16_Optimizer._update_hp_grad, []
    for patched in (False, True):
        trainer = new_trainer(config)
        zero, given, sums = trainer.engine.optimizer, collections.defaultdict(list), []
        add, casts = BF16_Optimizer._update_hp_grad if patched else theirs, Casts()

        def watched(parameter, *place, add=add, zero=zero, given=given, casts=casts, **options):
            given[place].append(parameter.grad.double().flatten())
            with casts:
                add(zero, parameter, *place, **options)

        zero._update_hp_grad, zero.clear_hp_grads = watched, lambda: None
        trainer.train_step()
        for (group, index), gradients in given.items():
            assert len(gradients) == config.micro_batches > 2
            sums.append((zero.fp32_groups_gradients[group][index], sum(gradients)))
        results.append((casts.count, *map(torch.cat, zip(*sums, strict=True))))
    return results


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._to_copy.default
        return function(*args, **kwargs or {})


def test_gradients_are_summed_to_the_same_bits_without_deepspeeds_copy(data, tmp_path):
    keys = "train.dtype=bfloat16 parallel.zero=1 train.micro_batch=1 train.seq_len=16 train.clip=0"
    config = small_config(data, tmp_path, *keys.split())
    (((their_casts, theirs, _), (our_casts, ours, exact)),) = on_ranks(1, summed_gradients, config)
    assert their_casts > 0 == our_casts
    assert torch.equal(ours, theirs)
    assert (ours - exact).norm() < 2**-24 * exact.norm()
