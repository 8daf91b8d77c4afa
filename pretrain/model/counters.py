"""What the attention layers count during a step, on the device, for the trainer to add up."""

import torch
from torch import Tensor

from .architecture import Architecture
from .auxiliary_losses import AUXILIARY_LOSSES
from .encoding import Encoded, Encoding

GATE_STATISTICS = ("mean", "off", "landmarks", "forget", "rate")
LANDMARK_EXPOSURE = 0.1  # a key below this is a landmark


class Counters:
    """A step's pairs, auxiliary losses and gate statistics. A rank fills in its own share."""

    def __init__(self, sizes: Architecture, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(sizes.layers, *shape, dtype=torch.float64, device=device)

        self.pairs, self.negative_gates = zeros(), zeros()
        self.losses = zeros(len(AUXILIARY_LOSSES))
        self.gate_sums = zeros(len(GATE_STATISTICS), sizes.heads)
        self.gate_tokens = torch.zeros_like(self.gate_sums)
        self.watch_gates = False

    def clear(self) -> None:
        for tensor in (
            self.pairs,
            self.negative_gates,
            self.losses,
            self.gate_sums,
            self.gate_tokens,
        ):
            tensor.zero_()

    def add_loss(self, name: str, layer: int, total: Tensor) -> None:
        self.losses[layer, AUXILIARY_LOSSES.index(name)] += total.detach()

    @torch.no_grad()
    def add_gates(self, encoding: Encoding, encoded: Encoded, counted: Tensor) -> None:
        """Add a layer's gates to the statistics, where `counted`, [batch, tokens], is True."""
        site, (_, _, rate, exposure, tick) = encoding.site, encoded

        def add(name: str, heads: slice, values: Tensor) -> None:
            place = (site.layer, GATE_STATISTICS.index(name), heads)
            self.gate_sums[place] += values.double().where(counted[:, None], 0).sum((0, 2))
            self.gate_tokens[place] += counted.sum()

        if rate is not None and (gate := encoding.query_gate(rate)) is not None:
            add("mean", site.own_heads, gate)
            add("off", site.own_heads, rate == 0)
        if rate is not None and rate.requires_grad:  # a gate may look healthy on a rate near 0
            add("rate", site.own_heads, rate)
        if exposure is not None:
            add("landmarks", site.own_kv_heads, exposure < LANDMARK_EXPOSURE)
        if tick is not None:
            add("forget", site.own_heads, (-tick).exp())


def gate_metrics(sums: Tensor, tokens: Tensor) -> dict[str, float]:
    """Return each head's gate statistics, from all ranks' `gate_sums` and `gate_tokens`."""
    places, means = tokens.nonzero().tolist(), (sums / tokens)[tokens > 0].tolist()
    return {
        f"gates/layer_{layer}/head_{head}/{GATE_STATISTICS[statistic]}": mean
        for (layer, statistic, head), mean in zip(places, means, strict=True)
    }


def imbalance(pairs: Tensor) -> dict[str, float]:
    """Return the busiest rank's work over the mean, from [data, context, tensor, layers] pairs."""
    return {
        f"imbalance/{name}": (pairs.amax(dim).sum() / pairs.mean(dim).sum()).item()
        for name, dim in (("tensor", 2), ("context", 1))
        if pairs.shape[dim] > 1
    }
