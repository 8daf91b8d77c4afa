"""Training on GPUs, against one process on the CPU. With no GPU, the same bodies run over gloo."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

from pretrain.runs.metrics import read_metrics
from tests.devices import on_devices
from tests.pretrain.small_runs import SMALL, command, small_config
from tests.ranks import on_ranks

MODEL = "model.encoding=fox+qdecay"
LIMITS = {"float32": 1e-3, "bfloat16": 3e-2}
LAYOUTS = [
    "parallel.zero=2",
    "parallel.tensor=2",
    "parallel.context=2",
    "parallel.pipeline=2",
    *(f"parallel.data=2 parallel.zero={stage} train.micro_batch=1" for stage in (1, 2, 3)),
    "train.optimizer=muon",
    "train.optimizer=muon parallel.data=2 parallel.zero=1",
]


@pytest.fixture(scope="module")
def cpu_losses(data, tmp_path_factory):
    @functools.cache
    def losses(optimizer):
        run = tmp_path_factory.mktemp("cpu") / "run"
        keys = [f"data.path={data}", f"run_dir={run}", f"train.optimizer={optimizer}"]
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        done = command("train", "tiny", *SMALL, MODEL, "tracking.uri=off", *keys, env=hidden)
        assert done.returncode == 0, done.stderr
        return [row["loss"] for row in read_metrics(run)]

    return losses


def trained(config):
    """Connect anew, as a job does: over NCCL if there is a GPU."""
    from pretrain.training.rank import run_rank

    dist.destroy_process_group()
    return run_rank(config, f"file://{config.run_dir}.rendezvous")


def device_and_backend(config):
    trainer = trained(config)
    return trainer.device.type, trainer.spec.backend


@on_devices(
    "layout dtype",
    cpu=[(layout, "bfloat16") for layout in LAYOUTS],
    cuda=[(layout, dtype) for layout in LAYOUTS for dtype in LIMITS],
)
def test_a_run_follows_one_cpu_process(data, tmp_path, cpu_losses, device, layout, dtype):
    config = small_config(data, tmp_path / "run", MODEL, f"train.dtype={dtype}", *layout.split())
    ranks = config.parallel.ranks
    if device == "cuda" and ranks > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    backend = "triton" if device == "cuda" else "cpu"
    assert on_ranks(ranks, device_and_backend, config) == [(device, backend)] * ranks
    found = [row["loss"] for row in read_metrics(config.run_dir)]
    assert found == pytest.approx(cpu_losses(config.train.optimizer), rel=LIMITS[dtype])


def copies_pinned_and_equal(config):
    from pretrain.training.held import held_pieces
    from pretrain.training.state import copy_pieces

    trainer = trained(config)
    held = held_pieces(trainer.engine, trainer.shards, trainer.optimizer)
    pairs = zip(copy_pieces(trainer), held, strict=True)
    return {(x.is_pinned(), torch.equal(x, y.cpu())) for (_, x), (_, y) in pairs}


@on_devices("pinned", cpu=[(False,)], cuda=[(True,)])
def test_a_save_copies_every_piece_and_pins_those_of_a_gpu(data, tmp_path, device, pinned):
    config = small_config(data, tmp_path / "run", "train.steps=1")
    assert on_ranks(1, copies_pinned_and_equal, config) == [{(pinned, True)}]
