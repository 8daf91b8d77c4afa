"""What the project is for, from text to scores, with attention in the Triton kernels."""

import collections
import math
import os

import pytest
import torch
import torch.distributed as dist

from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.config.evaluation import EvaluationConfig
from pretrain.evaluation.evaluate import evaluate
from pretrain.hf.exporting.export import export
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import read_rows
from pretrain.training.rank import run_rank
from tests.pretrain.small_runs import assert_same_curve, small_config
from tests.ranks import on_ranks

pytestmark = pytest.mark.quick

STEPS, LAYERS, RING = 6, 1, 2
JOB = (
    *("model.encoding=alibi+qdecay", f"model.layers={LAYERS}", "model.heads=2", "model.kv_heads=1"),
    *("model.local_mixing=kv_shift", "train.reach_penalty=0.1"),
    *(f"train.steps={STEPS}", "train.seq_len=256", "train.global_batch=1", "train.compile=false"),
    "validation.sequences=1",
)


def train_counting_launches(config, on_gpus):
    """Return how often this rank launched each Triton kernel."""
    if on_gpus:
        dist.destroy_process_group()  # the trainer then connects over NCCL
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    from triton.runtime import KernelInterface

    from tests.kernels.interpreter import speed_up

    speed_up()
    launches, launcher = collections.Counter(), KernelInterface.__getitem__

    def counted(kernel, grid):
        launches[kernel.fn.__name__] += 1
        return launcher(kernel, grid)

    KernelInterface.__getitem__ = counted
    run_rank(config, f"file://{config.run_dir}.rendezvous")
    return launches


def test_text_and_lookups_are_trained_on_in_a_triton_ring_exported_and_evaluated(texts, tmp_path):
    # Documents of about one and a half sequences, so that most sequences hold a boundary.
    (corpus := tmp_path / "corpus").mkdir()
    for path in texts.iterdir():
        (corpus / path.name).write_text(path.read_text(encoding="utf-8")[:400], encoding="utf-8")
    data = tmp_path / "data"
    prepare([corpus], data, validation_share=0.2, workers=1)

    prepare(["builtin:lookup/documents=40"], tmp_path / "lookups", validation_share=0, workers=1)
    job = [*JOB, f"data.sources.text.path={data}", "data.sources.text.weight=2"]
    job += [f"data.sources.lookups.path={tmp_path}/lookups"]

    alone = small_config(None, tmp_path / "cpu", *job, "attention.backend=cpu")
    ring = small_config(
        None, tmp_path / "triton", *job, "attention.backend=triton", f"parallel.context={RING}"
    )
    on_gpus = torch.cuda.device_count() >= RING
    assert on_ranks(1, train_counting_launches, alone, False) == [{}]
    for launches in on_ranks(RING, train_counting_launches, ring, on_gpus):
        blocks = STEPS * LAYERS * RING
        assert launches["query_backward_kernel"] == launches["key_backward_kernel"] == blocks
        assert launches["forward_kernel"] > blocks  # validation has no backward pass

    curve = read_metrics(ring.run_dir)
    assert_same_curve(curve, read_metrics(alone.run_dir))
    assert ["reach_penalty" in row for row in curve] == [False] * 3 + [True] * 3
    assert sum("context/lookups" in row for row in curve) == 2
    untrained = math.log(Dataset(data).vocab_size)
    assert curve[-1]["validation_loss"] < untrained - 1

    settings = EvaluationConfig(
        tasks=["perplexity", "lookup"],
        lengths=[256, 1024],
        samples=2,
        corpus=str(texts),
        dtype="float32",
    )
    losses, answers = [], []
    for run in (ring.run_dir, alone.run_dir):
        export(run, model := run.with_suffix(".model"))  # it holds the logits to the trainer's
        rows = evaluate(str(model), run.with_suffix(".scores"), settings, trust_remote_code=True)
        losses.append({x["length"]: math.log(x["score"]) for x in rows if x["task"] != "lookup"})
        samples = read_rows(run.with_suffix(".scores") / "samples.jsonl")
        answers.append([x["output"] for x in samples if x["task"] == "lookup"])
    assert answers[0] == answers[1] and len(answers[0]) == 4
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert list(losses[0]) == [256, 1024] and max(losses[0].values()) < untrained - 1
