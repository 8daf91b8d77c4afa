"""Measure what a batch of samples costs: time, peak memory and query-key pairs."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain.decoding.batch import left_padded
from pretrain.decoding.memory import release_freed_memory
from pretrain.decoding.prefill import chunked_logits
from pretrain.runs.rows import Row

from .pairs import Call, watching_calls

_PROCESS = Path("/proc/self")


class Meter:
    def __init__(self, model: Any) -> None:
        self._model, self._cell = model, tuple[Any, ...]()
        self._began: float | None = None
        self._has_peak = self._decays = False
        self._pairs: list[tuple[Tensor, Tensor]] = []  # read at the end, so that no GPU waits

    @contextlib.contextmanager
    def measuring(self, cell: tuple[Any, ...], samples: int = 1) -> Iterator[Row]:
        """Yield a cost, which is filled in at the end with each sample's share of the block.

        It counts from the model's first call, and so leaves out the making of prompts.
        """
        if not self._cell:  # or the first cell would pay for lazy imports and for reading weights
            list(chunked_logits(self._model, *left_padded(self._model, [[0, 0]])))
        if cell != self._cell:
            release_freed_memory()  # what earlier cells freed would still count as resident
        self._cell, self._began, self._pairs = cell, None, []
        cost: Row = {}
        with (
            self._model.get_input_embeddings().register_forward_pre_hook(self._begin),
            watching_calls(self._model, self._count),
        ):
            yield cost
        self._begin()
        cost["seconds"] = (time.perf_counter() - (self._began or 0)) / samples
        if self._has_peak:
            cost["memory_gb"] = _peak_memory() / 1e9
        if self._decays:
            computed, causal = (sum(int(x[n]) for x in self._pairs) / samples for n in (0, 1))
            cost |= {"computed_pairs": computed, "causal_pairs": causal}

    def _begin(self, *_: Any) -> None:
        if self._began is None:
            self._has_peak, self._began = _reset_peak_memory(), time.perf_counter()

    def _count(self, call: Call) -> None:
        self._decays |= call.arguments.get("rate") is not None
        self._pairs.append((call.computed.sum(), call.causal.sum() * call.computed.shape[1]))


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def _reset_peak_memory() -> bool:
    """Start a new peak, and return whether this system can."""
    for gpu in _gpus():
        torch.cuda.reset_peak_memory_stats(gpu)
    try:
        return bool(_gpus() or (_PROCESS / "clear_refs").write_text("5"))
    except OSError:
        return False


def _peak_memory() -> int:
    """In bytes: the sum of the GPUs' peaks, or else the most that was resident."""
    if _gpus():
        return sum(map(torch.cuda.max_memory_allocated, _gpus()))
    return 1024 * int((_PROCESS / "status").read_text().split("VmHWM:")[1].split()[0])
