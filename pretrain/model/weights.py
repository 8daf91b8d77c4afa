"""How a rank's parameters relate to the whole model's tensors, which have Llama's names.

This one map serves initialisation, checkpoints and export, so none of them depends on the layout.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pretrain.config.model_options import USER_KEYS

from .architecture import AttentionParts

if TYPE_CHECKING:
    from .transformer import Transformer

_INITIAL_STD = 0.02
_MOST_THREADS = 8  # each holds a whole matrix in float32
_VOCAB_MULTIPLE = 64  # of each rank's rows, for the tensor cores


class Shard(NamedTuple):
    """A slice of a whole tensor along `dim`. A parameter is one or more shards, end to end."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    dim: int | None = None  # None: every tensor-parallel rank holds all of it
    start: int = 0
    size: int = 0

    def of(self, whole: Tensor) -> Tensor:
        return whole if self.dim is None else whole.narrow(self.dim, self.start, self.size)

    def numel(self) -> int:
        whole = math.prod(self.shape)
        return whole if self.dim is None else whole // self.shape[self.dim] * self.size


def vocabulary_rows(vocab_size: int, tensor_ranks: int) -> int:
    """How many rows of the embedding a rank holds, padding included."""
    return -(-vocab_size // (_VOCAB_MULTIPLE * tensor_ranks)) * _VOCAB_MULTIPLE


def shards(model: "Transformer") -> Iterator[tuple[nn.Parameter, list[Shard]]]:
    """Yield each parameter with its shards. Only the vocabulary's padding lies past them."""
    sizes, rank, ranks = model.architecture, model.tensor_group.rank(), model.tensor_group.size()
    width, mlp = sizes.width, sizes.mlp_width
    q, kv = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size

    def split(name: str, dim: int, *shape: int) -> Shard:
        size = shape[dim] // ranks
        return Shard(
            f"{name}.{'weight' if len(shape) == 2 else 'bias'}", shape, dim, rank * size, size
        )

    def whole(prefix: str, module: nn.Module) -> Iterator[tuple[nn.Parameter, list[Shard]]]:
        for name, parameter in module.named_parameters(prefix):
            yield parameter, [Shard(name, tuple(parameter.shape))]

    tables: dict[str, nn.Module] = {}
    if model.first_stage:
        tables["model.embed_tokens.weight"] = model.embedding
    if model.last_stage and not sizes.tie_embeddings:
        tables["lm_head.weight"] = model.head
    for name, table in tables.items():
        weight = table.get_parameter("weight")
        start, stop = (min(r * len(weight), sizes.vocab_size) for r in (rank, rank + 1))
        yield weight, [Shard(name, (sizes.vocab_size, width), 0, start, stop - start)]

    for layer in model.decoder.layers:
        prefix, attention = f"model.layers.{layer.layer_number - 1}", layer.self_attention
        yield from whole(f"{prefix}.input_layernorm", layer.input_layernorm)
        qkv = [(f"{prefix}.self_attn.{x}_proj", n) for x, n in (("q", q), ("k", kv), ("v", kv))]
        yield attention.qkv.weight, [split(name, 0, rows, width) for name, rows in qkv]
        if sizes.qkv_bias:
            yield attention.qkv.bias, [split(name, 0, rows) for name, rows in qkv]
        for name in ("q_norm", "k_norm"):
            yield from whole(f"{prefix}.self_attn.{name}", getattr(attention, name))
        parts = AttentionParts._make(getattr(attention, x) for x in AttentionParts._fields)
        for name, parameter in parts.named_parameters(attention.layer):
            yield parameter, [Shard(name, tuple(parameter.shape))]
        yield attention.output.weight, [split(f"{prefix}.self_attn.o_proj", 1, width, q)]
        yield from whole(f"{prefix}.post_attention_layernorm", layer.pre_mlp_layernorm)
        halves = [split(f"{prefix}.mlp.{half}_proj", 0, mlp, width) for half in ("gate", "up")]
        yield layer.mlp.linear_fc1.weight, halves
        yield layer.mlp.linear_fc2.weight, [split(f"{prefix}.mlp.down_proj", 1, width, mlp)]
    if model.last_stage:
        yield from whole("model.norm", model.decoder.final_layernorm)


def is_gate(name: str) -> bool:
    """Whether a parameter, or a module inside one, belongs to an encoding or to local mixing."""
    return any(f".self_attn.{key}." in name for key in USER_KEYS)


def is_hidden_matrix(shard: Shard) -> bool:
    return shard.name.endswith("_proj.weight") and not is_gate(shard.name)


def initialise(model: "Transformer") -> None:
    """Draw the matrices. Norms, biases and encodings come with their first values.

    A generator is serial, but each matrix has its own, so replicas and threads share the work.
    """
    sizes, replicas = model.architecture, model.replicas
    matrices = [
        (parameter.detach(), parts)
        for parameter, parts in shards(model)
        if parts[0].dim is not None and parameter.ndim == 2
    ]
    # Largest first, so that taking turns gives each replica about as much.
    matrices.sort(key=lambda matrix: -matrix[0].numel())

    def draw(shard: Shard) -> Tensor:
        # The matrices that write to the residual stream shrink with depth, as in GPT-2.
        std = _INITIAL_STD / math.sqrt(2 * sizes.layers) if shard.dim == 1 else _INITIAL_STD
        generator = torch.Generator().manual_seed(sizes.seed_for(shard.name))
        return (std * shard.of(torch.randn(shard.shape, generator=generator))).flatten()

    def fill(matrix: tuple[Tensor, list[Shard]]) -> None:
        weight, parts = matrix
        values = torch.cat([draw(part) for part in parts])
        weight.view(-1)[: len(values)] = values

    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(fill, matrices[replicas.rank() :: replicas.size()]))
    for number, (weight, _) in enumerate(matrices):
        dist.broadcast(weight, group=replicas, group_src=number % replicas.size())
