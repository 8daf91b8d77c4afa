"""The time of a step, by the model in pretrain/planning/README.md. No GPU has checked it."""

from typing import NamedTuple

from pretrain.config import Config
from pretrain.training.sizes import ModelSizes

from .pairs import Pairs
from .rates import Rates
from .traffic import traffic


class StepTime(NamedTuple):
    """The parts of a step's time on the slowest rank, in seconds."""

    weights: float
    attention: float  # if it fell evenly on the ranks
    imbalance: float
    tensor: float  # this and the next three are the waits for traffic
    context: float
    zero: float
    pipeline: float
    host: float  # the wait for the host to issue the work
    idle: float  # while the pipeline fills and drains

    @property
    def total(self) -> float:
        return sum(self)


def step_time(model: ModelSizes, config: Config, pairs: Pairs, rates: Rates) -> StepTime:
    sizes, train, parallel = model.sizes, config.train, config.parallel
    tokens = train.global_batch * train.seq_len / parallel.ranks

    # A product is 2 FLOP a weight forward, and as much again for each of its two gradients.
    passes = 2 if train.only_gates else 3
    layers = (passes + bool(train.recompute)) * sizes.layers * model.layer_split
    head = passes * sizes.vocab_size * sizes.width * parallel.pipeline  # all on the last stage
    weights = 2 * tokens * (layers + head) / rates.weights

    flops = 4 * (3 + (train.recompute is True)) * model.q * tokens  # a pair has two products
    attention = busiest = remote = 0.0
    for kind in pairs.in_layout(config):
        seconds = flops / rates.decay
        if not kind.decays and config.attention.backend != "triton":
            seconds = flops * (kind.packed / rates.packed + (1 - kind.packed) / rates.dense)
        attention += seconds * kind.mean
        busiest += seconds * kind.busiest
        remote += seconds * kind.busiest * kind.remote

    tensor, context, zero, pipeline = _sending(model, config, rates)
    if parallel.context_method == "ring" and parallel.context > 1:
        # Each hop's transfer runs beside the hop before it, the first beside the rank's own block.
        first = min(context / (parallel.context - 1), busiest - remote)
        context = max(0, context - first - remote)
    passes_time = weights + busiest + tensor + context + pipeline
    issued = config.micro_batches * sizes.layers / parallel.pipeline
    host = max(0, issued * (3 + bool(train.recompute)) / 3 / rates.host - passes_time)
    idle = (passes_time + host) * (parallel.pipeline - 1) / config.micro_batches
    imbalance = busiest - attention
    return StepTime(weights, attention, imbalance, tensor, context, zero, pipeline, host, idle)


def _sending(model: ModelSizes, config: Config, rates: Rates) -> list[float]:
    """The seconds that each kind of `Traffic` takes."""
    parallel = config.parallel  # ranks are numbered by tensor, context, data, then pipeline
    tensor, replicas = parallel.tensor, parallel.context * parallel.data
    links = (
        rates.link(1, tensor, collective=True),
        rates.link(tensor, parallel.context, parallel.context_method == "all_gather"),
        rates.link(tensor, replicas, collective=True),
        rates.link(tensor * replicas, parallel.pipeline, collective=False),
    )
    return [size / link for size, link in zip(traffic(model, config), links, strict=True)]
