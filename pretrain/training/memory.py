"""Estimate the peak memory of the fullest rank. tools/check_plan.py holds it to CPU runs."""

import statistics
from typing import NamedTuple

from pretrain.config import Config
from pretrain.model.loss import chunk_tokens
from pretrain.parallel.layout import bucket_size

from .sizes import ModelSizes, PipelineStage, pipeline_stages

# The libraries, before any tensor. On a GPU: the CUDA context, NCCL's buffers and cuBLAS's.
_RUNTIME = {"cpu": 0.55e9, "cuda": 2.5e9}
# What an allocator holds for each byte of short-lived tensors, with its gaps. Fitted on the CPU.
_FRAGMENTATION = 1.1


class Memory(NamedTuple):
    """The parts of a rank's peak memory, in bytes."""

    runtime: float
    weights: float
    optimizer: float
    gradients: float
    activations: float  # or what the start or the optimizer's step needs, if that is more
    saving: float  # the copy that a background save writes from; on a GPU it is the host's

    @property
    def total(self) -> float:
        return sum(self)


def memory(model: ModelSizes, config: Config, device: str) -> Memory:
    return max(
        (_of_stage(model, config, x, device) for x in pipeline_stages(model, config)), key=sum
    )


def _of_stage(model: ModelSizes, config: Config, stage: PipelineStage, device: str) -> Memory:
    zero, partition = config.zero_stage, 4 * stage.trained / stage.replicas
    optimizer = (1 + model.optimizer_states) * partition  # with the float32 master weights
    weights: float = model.itemsize * stage.parameters
    if zero == 3:  # with the layer at work, the next one, and a table
        weights = weights / stage.replicas + model.itemsize * (2 * stage.layer + stage.table)
    buckets = 4 * bucket_size(stage.parameters) * (2 if zero > 1 and stage.replicas > 1 else 1)
    gradients = buckets + (4 * stage.trained if zero == 1 else partition)
    scratch = max(_activations(model, config, stage, device), partition) * _FRAGMENTATION
    if zero == 3:  # a rank builds its whole share before ZeRO splits it
        scratch = max(scratch, model.itemsize * stage.parameters - optimizer - gradients)
    saving = optimizer if device == "cpu" else 0
    return Memory(_RUNTIME[device], weights, optimizer, gradients, scratch, saving)


def _activations(model: ModelSizes, config: Config, stage: PipelineStage, device: str) -> float:
    sizes, tensor, size = model.sizes, config.parallel.tensor, model.itemsize
    fused = bool(config.compile_mode(device))
    stream, q, kv = sizes.width / tensor, model.q / tensor, model.kv / tensor

    # Bytes a token. Unfused, a norm keeps float32 steps of its own, and SwiGLU two more halves.
    norm = size + (0 if fused else 4 if size == 4 else 8)
    layer = 2 * stream * (norm + size) + size * sizes.width * (tensor > 1)
    layer += size * (q + 2 * kv) + sizes.qk_norm * (q + kv) * (norm - size)
    layer += statistics.fmean(x.kept for x in model.encodings(tensor, config.micro_batch))
    layer += (2 + sizes.output_gate) * size * q
    layer += size * sizes.mlp_width / tensor * (3 if fused else 5)
    if config.parallel.context > 1 and config.parallel.context_method == "all_to_all":
        layer += size * kv  # v as it arrived; q and k replace their shards
    if config.train.recompute:
        between = size * stream
        if config.train.recompute == "keep_attention":  # its output, and two floats a row
            between += size * q + 8 * sizes.heads / tensor
        kept = stage.passes_in_flight * stage.layers * between + layer
    else:
        kept = stage.passes_in_flight * stage.layers * layer

    # The backward pass of attention works in float32.
    working = stage.tokens * (4 * 6 * (q + kv) + _visiting(config, kv, size))
    if stage.last:
        logits = chunk_tokens(stage.tokens, stage.rows, device) * stage.rows
        table = 0 if config.train.only_gates else (8 + size) * stage.table
        loss = 4 * stage.tokens * size * sizes.width + (2 * size + 4 * (not fused)) * logits + table
        working = max(working, loss)
    return stage.tokens * kept + working


def _visiting(config: Config, kv: float, size: int) -> float:
    """The bytes that other ranks' keys and their gradients take, for each of a rank's tokens."""
    ranks, method = config.parallel.context, config.parallel.context_method
    if ranks == 1 or method == "all_to_all":
        return 0
    if method == "ring":  # this hop's and the next one's
        return 4 * 6 * kv
    return ranks * 2 * kv * (size + 2 * 4)  # the gradients twice: as computed, and as sent
