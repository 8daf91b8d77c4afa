"""Decoding steps on a workload's last tokens, for the benchmark and the GPU check."""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from decay_attention import attention, decoding_step, key_bounds

Side = Callable[[int], object]  # takes the number of keys so far


class Steps:
    """Each has its own query, since one whose decay is off costs many times the others."""

    def __init__(self, inputs: dict[str, Tensor], count: int, backend: str = "auto") -> None:
        self.inputs, self.backend = {name: x.detach() for name, x in inputs.items()}, backend
        self.bounds = key_bounds(self.inputs["k"], self.inputs.get("exposure"))
        n = self.inputs["k"].shape[2]
        self.lengths = range(max(2, n + 1 - count), n + 1)

    def at(self, n: int) -> dict[str, Tensor]:
        return {
            name: x[:, :, n - 1 : n] if name in ("q", "rate") else x[:, :, :n]
            for name, x in self.inputs.items()
        }

    def ours(self, n: int) -> tuple[Tensor, Tensor]:
        """The output and the keys read. Extending the bounds is part of the step."""
        inputs = self.at(n)
        newest = (inputs[name][:, :, -1:] for name in ("k", "exposure") if name in inputs)
        bounds = key_bounds(*newest, before=self.bounds)
        step = decoding_step(**inputs, bounds=bounds, backend=self.backend)
        return step.out, step.keys_read

    def sdpa(self, n: int) -> Tensor:
        """With no bias. Heads that share keys are the rows of one head, so it reads those once."""
        q, k, v = map(self.at(n).__getitem__, "qkv")
        return scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, k.shape[3]), k, v)

    def error(self) -> float:
        """The greatest in the last few outputs, against float64, over their greatest value."""
        lengths = self.lengths[-4:]
        wide = {name: x.double() for name, x in self.at(lengths[-1]).items()}
        for name in wide.keys() & {"q", "rate"}:
            wide[name] = self.inputs[name][:, :, -len(lengths) :].double()
        expected = attention(**wide, backend="reference")
        found = torch.cat([self.ours(n)[0] for n in lengths], 2)
        return ((found - expected).abs().max() / expected.abs().max()).item()

    def share_read(self) -> float:
        return sum(self.ours(n)[1].double().mean().item() for n in self.lengths) / sum(self.lengths)

    def seconds(self) -> tuple[float, float]:
        """A step's mean time, ours and SDPA's. They take turns, so ours finds no key in a cache."""
        totals = [0.0, 0.0]
        for n in self.lengths:
            for index, side in enumerate((self.ours, self.sdpa)):
                totals[index] += self._timed(side, n) / len(self.lengths)
        return totals[0], totals[1]

    def graph_seconds(self, side: Side) -> float:
        """The same in a CUDA graph, where launches cost the host nothing. Call `seconds` first."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for n in self.lengths:
                side(n)
        return min(self._timed(lambda _: graph.replay(), 0) for _ in range(3)) / len(self.lengths)

    def _timed(self, side: Side, n: int) -> float:
        wait = torch.cuda.synchronize if self.bounds.is_cuda else lambda: None
        # One thread's own time leaves out what other programs take.
        alone = self.bounds.is_cpu and torch.get_num_threads() == 1
        clock = time.thread_time if alone else time.perf_counter
        wait()
        start = clock()
        side(n)
        wait()
        return clock() - start
