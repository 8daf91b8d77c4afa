"""Refuse a run that surely cannot fit this machine. `plan` estimates; these are lower bounds."""

import psutil
import torch

from pretrain.config import Config
from pretrain.config.limits import layer_matrices
from pretrain.errors import UserError

_PROCESS = 0.15e9  # bytes that a rank shares with no other, before its first tensor
_BATCH_TOKEN = 32  # bytes: its id, target, document and position


def check_fit(config: Config, vocab_size: int, ranks_here: int) -> None:
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    train, parallel = config.train, config.parallel
    tokens = train.global_batch * train.seq_len / (parallel.data * parallel.context)
    on_host = {
        "the ranks (parallel.data × context × tensor × pipeline)": _PROCESS,
        "a step's batch (train.global_batch, in sequences and not tokens)": _BATCH_TOKEN * tokens,
    }
    tensors = _least_bytes(config, vocab_size)
    if torch.cuda.is_available():
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        _check(tensors, 1, max(gpu.total_memory for gpu in gpus), "a GPU")
        tensors = {}
    _check(on_host | tensors, ranks_here, host, "this machine, with its swap,")


def _least_bytes(config: Config, vocab_size: int) -> dict[str, float]:
    """What each rank holds at once, by what sets its size."""
    model, train, parallel = config.model, config.train, config.parallel
    itemsize, replicas = getattr(torch, train.dtype).itemsize, parallel.data * parallel.context
    # The stages in the middle of a pipeline have no table.
    table = vocab_size * model.width * (parallel.pipeline == 1)
    parameters = (layer_matrices(model) / parallel.pipeline + table) / parallel.tensor
    weights = itemsize / (replicas if parallel.zero_stage == 3 else 1)
    optimizer = 0 if train.only_gates else 8 / replicas  # master weights, and one state or more
    # Even with recompute: each layer's input, and both halves of one MLP.
    kept = 0 if train.only_gates else model.layers // parallel.pipeline * model.width
    floats = (kept + 2 * (model.mlp_width or 0)) / parallel.tensor
    tokens = config.micro_batch * train.seq_len / parallel.context
    return {
        "the weights (model.layers, model.width)": parameters * (weights + optimizer),
        "the activations (train.seq_len, train.micro_batch)": tokens * floats * itemsize,
    }


def _check(needs: dict[str, float], ranks: int, memory: int, holder: str) -> None:
    if (total := ranks * sum(needs.values())) > memory:
        raise UserError(
            f"this run needs at least {total / 1e9:,.1f} GB, most of it for "
            f"{max(needs, key=needs.__getitem__)}, and {holder} has {memory / 1e9:,.1f} GB; lower "
            "those, or see `pretrain plan` for a layout on more GPUs"
        )
