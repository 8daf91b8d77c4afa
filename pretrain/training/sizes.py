"""Count a model's parameters, and those of one rank, without building it."""

import functools
from typing import NamedTuple

import torch

from decay_attention.block import for_heads
from pretrain.config import Config
from pretrain.config.limits import layer_matrices
from pretrain.model.architecture import Architecture, UserClasses
from pretrain.model.encoding import Encoded
from pretrain.model.local_mixing import mixed, remembered
from pretrain.model.weights import is_gate, vocabulary_rows

from .optimizer import choose_optimizer

_TRIAL_TOKENS = 32


class ModelSizes:
    """A model's parameter counts and its encodings' costs, whatever its layout."""

    def __init__(self, config: Config, sizes: Architecture, custom: UserClasses) -> None:
        self.sizes, self._custom = sizes, custom
        self._dtype: torch.dtype = getattr(torch, config.train.dtype)
        self.itemsize = self._dtype.itemsize
        self.q, self.kv = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        parts = {
            name: parameter.numel()
            for layer in range(sizes.layers)
            for name, parameter in sizes.build_parts(layer, custom, self._dtype).named_parameters(
                layer
            )
        }
        self.gates = sum(count for name, count in parts.items() if is_gate(name))
        # Of one layer: what the tensor group splits, and what each of its ranks holds whole.
        hidden = layer_matrices(sizes)
        self.layer_split = hidden // sizes.layers + sizes.qkv_bias * (self.q + 2 * self.kv)
        self.layer_whole = 2 * sizes.width + 2 * sizes.head_size * sizes.qk_norm
        self.layer_whole += (sum(parts.values()) - self.gates) // sizes.layers
        self.embeddings = sizes.vocab_size * sizes.width * (1 if sizes.tie_embeddings else 2)
        layers = sizes.layers * (self.layer_split + self.layer_whole)
        self.parameters = self.embeddings + layers + self.gates + sizes.width
        self.trained = self.gates if config.train.only_gates else self.parameters
        states = [len(choose_optimizer(config.train).states_of(x)) for x in (False, True)]
        # Floats for each trained parameter, on average.
        self.optimizer_states = states[0] + (states[1] - states[0]) * hidden / self.parameters
        self.encodings = functools.cache(self._try_encodings)

    def _try_encodings(self, tensor: int, batch: int) -> list["EncodingCost"]:
        """Measure each layer's encoding. The first of a pattern stand for the rest."""
        period = len(self.sizes.layer_encodings) or 1
        costs = []
        for layer in range(period):  # the difference leaves out what does not grow with the tokens
            short, long = (self._try_layer(layer, tensor, batch, n * _TRIAL_TOKENS) for n in (1, 2))
            costs.append(short._replace(kept=2 * long.kept - short.kept))
        return costs * (self.sizes.layers // period)

    def _try_layer(self, layer: int, tensor: int, batch: int, tokens: int) -> "EncodingCost":
        """Measure one layer's encoding, ours or a user's, by watching autograd on a few tokens."""
        sizes = self.sizes
        encoding, mixing, *_ = sizes.build_parts(layer, self._custom, self._dtype, 0, tensor)
        x = torch.zeros(tokens, batch, sizes.width, dtype=self._dtype, requires_grad=True)
        x = x.transpose(0, 1)
        q, k, v = (
            x.new_zeros(tokens, batch, heads // tensor, sizes.head_size)
            .requires_grad_()
            .permute(1, 2, 0, 3)
            for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        )
        positions, looked_back = (torch.arange(tokens) + sizes.protected).expand(batch, -1), 0
        counted = [x, v, *encoding.parameters(), *(() if sizes.qk_norm else (q, k))]
        kept: list[torch.Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: x):
            if mixing is not None:
                before = torch.cat(remembered(mixing, q, k, v), 1)[:, :, None, :1]
                before = before.expand(-1, -1, -1, mixing.lookback, -1)
                counted += mixing.parameters()
                looked_back = before[0].numel()
                q, k, v = mixed(mixing, x, (q, k, v), before, positions)
                kept.append(v)
            encoded = encoding(x, q, k, positions)
        storages = (y.untyped_storage() for y in (*kept, *encoded) if y is not None)
        bytes_at = {storage.data_ptr(): storage.nbytes() for storage in storages}
        for known in counted:
            bytes_at.pop(known.untyped_storage().data_ptr(), None)
        return EncodingCost(
            sum(bytes_at.values()) / (tokens * batch),
            _decay_by_head(encoded),
            any(x is not None and x.requires_grad for x in encoded[2:]),
            encoded.exposure is not None,
            encoded.tick is not None,
            looked_back,
        )


def _decay_by_head(encoded: Encoded) -> tuple[float, ...]:
    _, _, rate, exposure, tick = encoded
    if rate is None:
        return ()
    gates = (for_heads(x, rate.shape[1]) for x in (rate, exposure, tick) if x is not None)
    return tuple(torch.stack([x.float().mean((0, 2)) for x in gates]).prod(0).tolist())


class EncodingCost(NamedTuple):
    """What one layer's encoding and local mixing keep, and which gates they give attention."""

    kept: float  # bytes a token that stay for the backward pass, q and k among them
    decay: tuple[float, ...]  # nats a token, by head, at the first gates; empty with no rate
    learned: bool  # whether training changes that decay
    exposure: bool
    clock: bool
    looked_back: int  # the values that local mixing takes from before a chunk


class PipelineStage:
    """What one rank of a pipeline stage holds, in elements, before ZeRO splits anything."""

    def __init__(self, model: ModelSizes, config: Config, index: int) -> None:
        sizes, parallel = model.sizes, config.parallel
        self.first, self.last = index == 0, index == parallel.pipeline - 1
        self.layers = sizes.layers // parallel.pipeline
        self.own_layers = range(index * self.layers, (index + 1) * self.layers)
        self.replicas = parallel.data * parallel.context
        self.tokens = config.micro_batch * config.train.seq_len // parallel.context  # in a pass
        # The schedule starts a backward pass once the last stage has had its first forward pass.
        self.passes_in_flight = min(parallel.pipeline - index, config.micro_batches)

        self.rows = vocabulary_rows(sizes.vocab_size, parallel.tensor)
        self.table = self.rows * sizes.width * (self.first or self.last)
        tables = 2 if self.first and self.last and not sizes.tie_embeddings else 1
        gates = model.gates // parallel.pipeline
        self.layer = model.layer_split // parallel.tensor + model.layer_whole
        self.parameters = tables * self.table + self.layers * self.layer + gates
        self.parameters += sizes.width * self.last
        self.trained = gates if config.train.only_gates else self.parameters


def pipeline_stages(model: ModelSizes, config: Config) -> list[PipelineStage]:
    return [PipelineStage(model, config, index) for index in range(config.parallel.pipeline)]
