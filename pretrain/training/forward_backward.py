"""Run micro-batches through the model: by DeepSpeed alone, or by megatron-core's pipeline."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from pretrain.config import Config
from pretrain.data.batches import MicroBatch
from pretrain.model.attention import Packing
from pretrain.model.auxiliary_losses import AuxiliaryWeights
from pretrain.model.transformer import Transformer
from pretrain.parallel import patches
from pretrain.parallel.tied_embedding import TiedEmbedding

from .engine import build_engine
from .float32_gates import Float32Gates


class ForwardBackward:
    """Trains or evaluates on micro-batches. Only the last stage gets results, one for each."""

    def __init__(self, model: Transformer, config: Config) -> None:
        self._gates = Float32Gates(model)
        self.model, self.engine = model, build_engine(model, config)
        self._gates.set_masters(self.engine)
        self._config, self._tied = config, None
        if model.architecture.tie_embeddings and model.first_stage != model.last_stage:
            table: Any = model.head if model.last_stage else model.embedding
            self._tied = TiedEmbedding(table.weight, is_copy=model.last_stage)
            self._tied.share_weight()

    def train(
        self, batches: list[MicroBatch], scale: Tensor, weights: AuxiliaryWeights
    ) -> list[Tensor]:
        """Take an optimizer step on `scale` times the loss. Results are [cross-entropy, z-loss]."""
        if self._config.parallel.pipeline == 1:
            results = []
            for batch in batches:
                loss, parts = self.engine(*_model_inputs(batch, self._config, weights))
                self.engine.backward(loss * scale, scale_wrt_gas=False)
                self.engine.step()  # it counts the micro-batches, and acts after the last
                results.append(parts)
            self._gates.update(self.engine)
            return results
        results = run_pipeline_schedule(self.model, self._config, batches, scale, weights)
        if tied := self._tied if self._tied and self._tied.weight.requires_grad else None:
            tied.collect_gradient()
        for spare in self.model.spares:
            (0 * spare).sum().backward()  # ZeRO sets itself up in a parameter's gradient hook
        self.engine.step()
        self._gates.update(self.engine)
        if tied:
            tied.share_weight()
        return results

    @torch.no_grad()
    def evaluate(self, batches: list[MicroBatch], logits: bool = False) -> list[Tensor]:
        """Return each batch's [cross-entropy, z-loss], or this rank's columns of its logits."""
        if self._config.parallel.pipeline > 1:
            return run_pipeline_schedule(self.model, self._config, batches, logits=logits)
        return [self.engine(*_model_inputs(x, self._config, None, logits))[-1] for x in batches]

    def spread_master_weights(self) -> None:
        patches.spread_master_weights(self.engine)
        self._gates.update(self.engine)
        if self._tied:
            self._tied.share_weight()


def run_pipeline_schedule(
    model: Transformer,
    config: Config,
    batches: list[MicroBatch],
    scale: Tensor | None = None,
    weights: AuxiliaryWeights | None = None,
    logits: bool = False,
) -> list[Tensor]:
    """Run batches by megatron-core's schedule, without DeepSpeed; with no `scale`, only forward."""

    def forward(remaining: Iterator[MicroBatch], model: Transformer) -> tuple[Tensor, Any]:
        outputs = model(*_model_inputs(next(remaining), config, weights, logits))
        return outputs[0], lambda loss: (loss if scale is None else loss * scale, 0, outputs[-1])

    sequences, tokens = batches[0].tokens.shape
    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=tokens * config.parallel.context,
        micro_batch_size=sequences,
        forward_only=scale is None,
    )


def _model_inputs(
    batch: MicroBatch, config: Config, weights: AuxiliaryWeights | None, logits: bool = False
) -> tuple[Tensor, Packing, Tensor | None]:
    keeps = config.train.recompute == "keep_attention" and torch.is_grad_enabled()
    tokens, targets, doc_ids, positions, has_next, boundaries = batch
    packing = Packing(doc_ids, positions, has_next, boundaries, {} if keeps else None, weights)
    return tokens, packing, None if logits else targets
