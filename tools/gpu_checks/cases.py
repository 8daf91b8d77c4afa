"""Calls of attention in bfloat16, forward plus backward, and their results in float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from attention_workloads import workload
from bench_attention import DEVICE, TOLERANCE
from torch import Tensor

from decay_attention import choose_backend
from decay_attention.arguments import Inputs
from decay_attention.context.boundaries import Boundaries
from decay_attention.ring import attend

from .local_ring import LocalRing

ERROR_LIMIT = 2e-2
Results = list[Tensor]  # the output, then the gradients of q, k, v, the gates and the sinks


class Case(NamedTuple):
    workload: str
    head_size: int
    length: int
    batch: int = 1
    heads: int = 4
    kv_heads: int = 4
    documents: int = 1  # in a row, of unequal lengths
    padded: bool = False
    window: int | None = None
    sinks: bool = False
    ring: int = 1
    stock: bool = False  # whichever kernel the trainer gets for no decay, and not Triton's


class Call:
    def __init__(self, case: Case, device: torch.device = DEVICE) -> None:
        inputs, self.d_out = _draw(case, device)
        self.inputs, self.backend, self._ring = inputs, "triton", None
        self._window = case.window
        if case.stock:
            self.backend = choose_backend(inputs.q, decay=False, packed=True, bounded=True)
        self._run: Callable[[], Results]
        if case.ring > 1:
            self._run = self._ring = LocalRing(
                inputs, self.d_out, case.window, case.ring, self.backend
            )
        else:
            options = {"backend": "triton"}
            if case.stock:
                options = {"boundaries": Boundaries.of(inputs.doc_ids.cpu(), 0, 1).to(device)}
            self._run = functools.partial(
                _differentiated, inputs, self.d_out, case.window, **options
            )

    def __call__(self) -> Results:
        return self._run()

    def exact(self, device: torch.device = DEVICE) -> Results:
        def widened(x: Tensor | None) -> Tensor | None:
            if x is None or not x.is_floating_point():
                return x if x is None else x.to(device)
            return x.detach().to(device).double().requires_grad_()

        inputs = Inputs._make(map(widened, self.inputs))
        results = _differentiated(inputs, widened(self.d_out), self._window, backend="reference")
        return list(map(self._ring.in_shard_order, results)) if self._ring else results


def error(found: Results, expected: Results) -> float:
    """The worst of any result's greatest and RMS errors, each relative. NaN if there is one."""
    errors = []
    for x, y in zip(found, expected, strict=True):
        difference = x.to(y.device) - y
        errors += [difference.abs().max() / y.abs().max(), difference.norm() / y.norm()]
    return torch.stack(errors).max().item()


def same_bits(first: Results, second: Results) -> bool:
    return all(map(torch.equal, first, second))


def _differentiated(
    inputs: Inputs, d_out: Tensor, window: int | None, **options: object
) -> Results:
    out = attend(inputs, window=window, tolerance=TOLERANCE, **options).out
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]


def _draw(case: Case, device: torch.device) -> tuple[Inputs, Tensor]:
    n, batch = case.length, case.batch
    tensors = workload(
        case.workload, n, case.heads, case.head_size, torch.bfloat16, device, batch, case.kv_heads
    )
    if batch > 1:  # tokens outermost, as the trainer has them
        for name in "qkv":
            tensors[name] = tensors[name].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    tensors = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    if case.documents > 1 or case.stock:
        starts = torch.randint(1, n, (batch, case.documents - 1, 1))
        tensors["doc_ids"] = (torch.arange(n) >= starts).sum(1).to(device)
    if case.padded:
        tensors["key_mask"] = (torch.arange(n) >= torch.randint(1, n // 2, (batch, 1))).to(device)
    d_out = torch.randn(tensors["q"].shape).to(device, torch.bfloat16)
    if case.sinks:  # each takes a fair share of its rows
        tensors["sinks"] = (3 + torch.randn(case.heads)).to(device).requires_grad_()
    return Inputs._make(map(tensors.get, Inputs._fields)), d_out
