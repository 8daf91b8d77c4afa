"""Fit a run to this machine: choose its dtype and micro-batch, or refuse it if it cannot fit."""

import psutil
import torch

from pretrain.config import Config
from pretrain.config.limits import layer_matrices
from pretrain.config.run import PASS_TOKENS
from pretrain.errors import UserError

from .memory import memory
from .sizes import ModelSizes

USABLE_MEMORY = 0.8  # of a GPU's; the rest is a margin, since `memory` has been up to 15% off
_MOST_PASS_TOKENS = 65_536  # more would take memory and save no time
_PROCESS = 0.15e9  # bytes that a rank shares with no other, before its first tensor
_BATCH_TOKEN = 32  # bytes: its id, target, document and position


def with_dtype(config: Config, for_gpu: bool | None = None) -> Config:
    """The config with `train.dtype=auto` decided: for this machine, unless `for_gpu` is given."""
    if config.train.dtype != "auto":
        return config
    if for_gpu is None:  # older GPUs have no bfloat16 products
        for_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
    train = config.train.model_copy(update={"dtype": "bfloat16" if for_gpu else "float32"})
    return config.model_copy(update={"train": train})


def filling_gpu(config: Config, model: ModelSizes, gpu_bytes: float) -> Config:
    """The config with the largest default micro-batch that is estimated to fit `gpu_bytes`."""
    parallel, evaluation_gpu = config.parallel, config.evaluation.gpu
    # Fewer micro-batches would leave a pipeline idle, and an evaluation needs room on its GPU.
    is_held_back = parallel.pipeline > 1 or evaluation_gpu in range(parallel.ranks)
    config = config.with_pass_tokens(PASS_TOKENS if is_held_back else _MOST_PASS_TOKENS)
    while not config.train.micro_batch and config.micro_batch > 1:
        if memory(model, config, "cuda").total <= USABLE_MEMORY * gpu_bytes:
            break
        tokens = config.micro_batch * config.train.seq_len // parallel.context
        config = config.with_pass_tokens(tokens - 1)
    return config


def check_fit(config: Config, vocab_size: int, ranks_here: int) -> None:
    """Refuse a run whose lower bound on memory is more than this machine has."""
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
    weights = itemsize / (replicas if config.zero_stage == 3 else 1)
    optimizer = 0 if train.only_gates else 8 / replicas  # master weights, and one state or more
    # Even with recompute: each layer's input, and both halves of one MLP.
    kept = 0 if train.only_gates else model.layers // parallel.pipeline * model.width
    floats = (kept + 2 * (model.mlp_width or 0)) / parallel.tensor
    tokens = config.micro_batch * train.seq_len / parallel.context
    return {
        "the weights (model.layers, model.width)": parameters * (weights + optimizer),
        "the activations (train.seq_len, train.micro_batch)": tokens * floats * itemsize,
    }


def _check(needs: dict[str, float], ranks: int, available: int, holder: str) -> None:
    if (total := ranks * sum(needs.values())) > available:
        raise UserError(
            f"this run needs at least {total / 1e9:,.1f} GB, most of it for "
            f"{max(needs, key=needs.__getitem__)}, and {holder} has {available / 1e9:,.1f} GB; "
            "lower those, or see `pretrain plan` for a layout on more GPUs"
        )
