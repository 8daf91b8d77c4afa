"""One rank's model and optimizer, and what they do with a batch."""

import math
import resource
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from pretrain.data.batches import MicroBatch
from pretrain.data.loader import DataLoader, RingSharder
from pretrain.errors import UserError
from pretrain.model.auxiliary_losses import AUXILIARY_LOSSES, AuxiliaryWeights
from pretrain.model.counters import gate_metrics, imbalance
from pretrain.model.loss import IGNORED
from pretrain.model.transformer import Transformer
from pretrain.model.weights import initialise, shards
from pretrain.parallel import patches
from pretrain.parallel.world import all_reduce_sums

from .forward_backward import ForwardBackward
from .optimizer import choose_optimizer
from .preflight import RunSpec
from .schedule import learning_rate
from .spikes import SpikeGuard


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping; if it is not finite, the step was skipped
    pairs: list[float]  # query-key pairs computed by each layer, over all ranks
    metrics: dict[str, float]  # all other metrics, by name


class Trainer:
    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self.device = device
        self.step = self.optimizer_steps = 0  # they differ by the steps that were skipped
        self.ring = parallel_state.get_context_parallel_group()
        self.data_rank = parallel_state.get_data_parallel_rank()
        self.set_spec(spec)
        self.model = Transformer(spec.architecture, spec.user_code.classes, spec.config, device)
        self.replicas = self.model.replicas
        if spec.resume is None and spec.parent is None:
            initialise(self.model)
        self.shards = list(shards(self.model))  # now, since ZeRO-3 empties the parameters
        self.forward_backward = ForwardBackward(self.model, spec.config)
        self.engine = self.forward_backward.engine
        self.optimizer = choose_optimizer(spec.config.train)
        if spec.config.train.spike_sigmas:
            patches.limit_gradient_norm(self.engine, lambda: self.spikes.limit())

    def set_spec(self, spec: RunSpec) -> None:
        """Set up all that depends on which checkpoint the job begins with."""
        self.spec, config, begins = spec, spec.config, spec.metadata
        sharder = RingSharder(config, self.ring.rank(), spec.backend)
        self.loader = DataLoader(
            config, spec.sources, spec.phase, spec.mix, self.data_rank, sharder, self.device
        )
        self.spikes = SpikeGuard(config.train, begins.recent_norms, begins.spikes_in_a_row)

    def train_step(self) -> StepResult:
        config, counters = self.spec.config, self.model.counters
        self.step += 1
        lr = learning_rate(self.spec.schedule, self.step)
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr * group["lr_multiplier"]
        every = config.tracking.gates_every
        counters.watch_gates = every > 0 and (
            self.step % every == 0 or self.step in (1, config.train.steps)
        )
        counters.clear()

        batches, context = self.loader.training(self.step)
        dist.all_reduce(context, group=self.replicas)
        counted = context[0].sum().clamp(min=1)
        # ZeRO takes the mean over replicas, and we want the mean over counted tokens.
        scale, sizes = self.replicas.size() / counted, self.spec.architecture
        queries = context[2].sum().clamp(min=1) * sizes.layers * sizes.heads
        weights = AuxiliaryWeights(self.replicas.size() / queries, self._reach_penalty())
        losses = self.forward_backward.train(batches, scale, weights)

        is_finite = self.engine.was_step_applied()
        grad_norm = float(self.engine.get_global_grad_norm()) if is_finite else math.inf
        is_spike = self.spikes.record(grad_norm)
        self.optimizer_steps += is_finite and not is_spike
        loss, pairs, metrics = self._reduce_metrics(self._own_loss(losses) / counted, queries)
        if config.train.spike_sigmas:
            metrics["spike"] = int(is_spike)
        return StepResult(loss, grad_norm, pairs, metrics | self._context_metrics(context))

    def _reach_penalty(self) -> float:
        has_begun = self.step > self.spec.metadata.unpenalised_steps
        return self.spec.config.train.reach_penalty * has_begun

    def validation_losses(self) -> dict[str, float]:
        """Return each source's validation loss, and their mean by the sources' weights."""
        losses = {name: self.mean_loss(batches) for name, batches in self.loader.validation()}
        metrics = {}
        if weights := {x.name: x.weight for x in self.spec.mix.sources if x.name in losses}:
            weighted = sum(weight * losses[name] for name, weight in weights.items())
            metrics["validation_loss"] = weighted / sum(weights.values())
        if self.spec.config.data.sources:
            metrics |= {f"validation_loss/{name}": loss for name, loss in losses.items()}
        return metrics

    def mean_loss(self, batches: list[MicroBatch]) -> float:
        """Return the mean loss over all ranks' counted tokens, without training on them."""
        counted = torch.stack([(batch.targets != IGNORED).sum() for batch in batches]).sum()
        dist.all_reduce(counted, group=self.replicas)
        own = self._own_loss(self.forward_backward.evaluate(batches))
        return all_reduce_sums({"loss": own})["loss"][0].item() / max(1, counted.item())

    def _own_loss(self, losses: list[Tensor]) -> Tensor:
        """This rank's term of the total. The ranks of a tensor group agree, so one counts."""
        if losses and self.model.tensor_group.rank() == 0:
            return torch.stack(losses).double().sum(0)
        return torch.zeros(2, dtype=torch.float64, device=self.device)

    def _reduce_metrics(
        self, own_loss: Tensor, queries: Tensor
    ) -> tuple[float, list[float], dict[str, float]]:
        counters, parallel = self.model.counters, self.spec.config.parallel
        memory = own_loss.new_zeros(dist.get_world_size())
        memory[dist.get_rank()] = _peak_memory(self.device)
        pairs = own_loss.new_zeros(
            parallel.data, parallel.context, parallel.tensor, len(counters.pairs)
        )
        pairs[self.data_rank, self.ring.rank(), self.model.tensor_group.rank()] = counters.pairs
        own = {"losses": own_loss, "auxiliary": counters.losses.sum(0) / queries, "memory": memory}
        own |= {"pairs": pairs, "negative": counters.negative_gates}
        if counters.watch_gates:
            own |= {"gate_sums": counters.gate_sums, "gate_tokens": counters.gate_tokens}
        totals = all_reduce_sums(own)
        if totals["negative"].any():
            raise UserError(
                f"{self.spec.config.model.encoding} returned a negative rate, exposure or tick at "
                f"step {self.step}; pass it through softplus, exp or relu"
            )
        loss, z_loss = totals["losses"].tolist()
        metrics = {"memory_gb": totals["memory"].max().item() / 1e9} | imbalance(totals["pairs"])
        if self.spec.config.train.z_loss:
            metrics["z_loss"] = z_loss
        auxiliary = zip(AUXILIARY_LOSSES, totals["auxiliary"].tolist(), strict=True)
        metrics |= {name: value for name, value in auxiliary if value}
        if counters.watch_gates:
            metrics |= gate_metrics(totals["gate_sums"], totals["gate_tokens"])
        return loss, totals["pairs"].sum((0, 1, 2)).tolist(), metrics

    def _context_metrics(self, context: Tensor) -> dict[str, float]:
        tokens, seen, _, padding = context.tolist()
        train = self.spec.config.train
        metrics = {"context": sum(seen) / max(1, sum(tokens))}
        metrics["padding"] = sum(padding) / (self.ring.size() * train.global_batch * train.seq_len)
        if self.spec.config.data.sources:
            by_source = zip(self.spec.mix.sources, tokens, seen, strict=True)
            metrics |= {
                f"context/{x.name}": total / count for x, count, total in by_source if count
            }
        return metrics


def _peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
