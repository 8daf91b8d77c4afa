"""The Llama-style model that the trainer runs, assembled from megatron-core's parallel layers."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import (
    VocabParallelEmbedding,
    gather_from_sequence_parallel_region,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from pretrain.config import Config

from .architecture import Architecture, UserClasses
from .attention import Packing, ParallelAttention
from .compiling import compile_aligned
from .counters import Counters
from .loss import summed_cross_entropy
from .mlp import mlp_spec
from .norm import RMSNorm
from .weights import shards, vocabulary_rows


class LayerRMSNorm(RMSNorm):
    """RMSNorm with megatron-core's arguments. Its own norm refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)


class Head(nn.Module):
    """The output layer and the loss. ZeRO-3 gathers a weight only around its module's call."""

    def __init__(
        self, weight: nn.Parameter, vocab_size: int, z_loss: float, compiled: bool
    ) -> None:
        super().__init__()
        self.weight, self.vocab_size = weight, vocab_size
        self.z_loss, self.compiled = z_loss, compiled

    def forward(self, hidden: Tensor, targets: Tensor | None) -> tuple[Tensor, ...]:
        if targets is None:
            return (hidden.float() @ self.weight.float().T,)
        group = parallel_state.get_tensor_model_parallel_group()
        return summed_cross_entropy(
            hidden.flatten(0, 1), self.weight, targets.T.flatten(),
            self.vocab_size, group, self.compiled, self.z_loss,
        )  # fmt: skip


class Transformer(nn.Module):
    """One rank's part of a pipeline stage.

    Its matrices are zero until `initialise` in weights.py, or a checkpoint, fills them.
    """

    model_type = ModelType.encoder_or_decoder  # the pipeline schedule reads this, and `config`

    def __init__(
        self,
        architecture: Architecture,
        custom: UserClasses,
        settings: Config,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.architecture, self.counters = architecture, Counters(architecture, device)
        self.tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        self.first_stage = parallel_state.is_pipeline_first_stage()
        self.last_stage = parallel_state.is_pipeline_last_stage()
        self.spares = nn.ParameterList()  # `build_engine` adds them where ZeRO needs one
        train = settings.train
        compile_mode = settings.compile_mode(device.type)
        compiled = bool(compile_mode)
        self.config = config = _megatron_config(architecture, settings, compiled)
        rows = vocabulary_rows(architecture.vocab_size, self.tensor_group.size())

        arguments = dict(
            architecture=architecture,
            custom=custom,
            settings=settings.attention,
            method=settings.parallel.context_method,
            counters=self.counters,
        )
        layer = TransformerLayerSubmodules(
            input_layernorm=LayerRMSNorm,
            self_attention=ModuleSpec(ParallelAttention, params=arguments),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=LayerRMSNorm,
            mlp=mlp_spec(settings, device.type),
            mlp_bda=get_bias_dropout_add,
        )
        layers = [ModuleSpec(TransformerLayer, submodules=layer)] * (
            architecture.layers // settings.parallel.pipeline
        )
        if self.first_stage:
            self.embedding = VocabParallelEmbedding(
                rows * self.tensor_group.size(), architecture.width,
                config=config, init_method=config.init_method, reduce_scatter_embeddings=True,
            )  # fmt: skip
        self.decoder = TransformerBlock(
            config, TransformerBlockSubmodules(layers, LayerRMSNorm),
            pre_process=self.first_stage, post_process=self.last_stage,
        )  # fmt: skip
        if self.last_stage:
            if architecture.tie_embeddings and self.first_stage:
                weight = self.embedding.weight
            else:
                weight = nn.Parameter(
                    torch.zeros(rows, architecture.width, dtype=config.params_dtype)
                )
            self.head = Head(weight, architecture.vocab_size, train.z_loss, compiled)
        for parameter, (part, *_) in shards(self):
            if part.dim is not None:
                parameter.detach().zero_()
        self.to(device)
        if compiled:
            self._compile(whole_layers=compile_mode == "layers")

    def forward(
        self, tokens: Tensor, packing: Packing, targets: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Run this stage on [batch, tokens] of this rank's zigzag shard.

        The last stage returns what `summed_cross_entropy` does; with no targets, this rank's
        columns of the logits, [tokens, batch, rows]. Another stage returns the next one's input.
        """
        # Recompute and ZeRO-3 hook into the input's gradient, even if the embedding is frozen.
        x = self.embedding(tokens).requires_grad_() if self.first_stage else None
        x = self.decoder(x, attention_mask=None, packed_seq_params=packing)
        if not self.last_stage:
            return (x,)
        return self.head(gather_from_sequence_parallel_region(x, group=self.tensor_group), targets)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(*received)

    def attention_layers(self) -> list[ParallelAttention]:
        return [layer.self_attention for layer in self.decoder.layers]

    def _compile(self, whole_layers: bool) -> None:
        norms = [self.decoder.final_layernorm] if self.last_stage else []
        for layer in self.decoder.layers:
            if whole_layers:
                _compile_around_attention(layer)
                continue
            norms += [layer.input_layernorm, layer.pre_mlp_layernorm]
            attention = layer.self_attention
            parts = (attention.q_norm, attention.k_norm, attention.encoding, attention.local_mixing)
            attention.prepare = compile_aligned(attention.prepare, *filter(None, parts))
        for norm in norms:
            norm.forward = compile_aligned(norm.forward, norm)


def _compile_around_attention(layer: Any) -> None:
    """Compile a layer as one graph before attention and one after, which all layers share.

    Attention stays out, since its counters differ by layer. With megatron-core's own `forward`,
    that graph break would split every enclosing call too.
    """
    attention = layer.self_attention

    def before(x: Tensor, positions: Tensor, is_penalised: bool) -> Any:
        return attention.project(layer.input_layernorm(x), positions, is_penalised)

    def after(x: Tensor, out: Tensor, gate: Tensor | None) -> Tensor:
        x = x + attention.combine(out, gate)
        return x + layer.mlp(layer.pre_mlp_layernorm(x))[0]

    projecting = (x for x in attention.children() if x is not attention.output)
    first = compile_aligned(before, layer.input_layernorm, *projecting)
    second = compile_aligned(after, attention.output, layer.pre_mlp_layernorm, layer.mlp)

    def forward(x: Tensor, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        packing = packed_seq_params
        prepared, gate = first(x, packing.positions, packing.is_penalised)
        return second(x, attention.attend(prepared, packing), gate), None

    layer.forward = forward


def _megatron_config(architecture: Architecture, settings: Config, compiled: bool) -> Any:
    tensor, dtype = settings.parallel.tensor, getattr(torch, settings.train.dtype)
    each_layer = {
        "recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1
    }  # fmt: skip
    return TransformerConfig(
        num_layers=architecture.layers,
        hidden_size=architecture.width,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_size,
        ffn_hidden_size=architecture.mlp_width,
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_eps,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        bias_activation_fusion=compiled,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor,
        sequence_parallel=tensor > 1,
        params_dtype=dtype,
        perform_initialization=False,
        pipeline_model_parallel_size=settings.parallel.pipeline,
        pipeline_dtype=dtype,
        batch_p2p_sync=False,  # it guards against a race in old versions of torch, and needs CUDA
        calculate_per_token_loss=True,  # so that the schedule leaves the loss as we scale it
        **(each_layer if settings.train.recompute else {}),
    )
