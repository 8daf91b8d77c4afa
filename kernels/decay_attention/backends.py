"""Which backend serves a call."""

import functools
import importlib
import os
from typing import cast

import torch
from torch import Tensor

from .block import Backend
from .cpu.backend import __name__ as _CPU  # noqa: N812  (an export has it under another name)

BACKENDS = ("auto", "reference", "cpu", "triton", "flash")
LARGEST_GPU_HEAD = 256
# Imported by name, so that triton and flash-attn stay optional and exports can leave them out.
_MODULES = dict(cpu=_CPU, triton=".triton.backend", flash=".stock.flash", varlen=".stock.varlen")
_HALF = (torch.float16, torch.bfloat16)


def choose_backend(
    q: Tensor,
    *,
    backend: str = "auto",
    decay: bool,
    padded: bool = False,
    packed: bool = False,
    plain: bool = False,
    bounded: bool = False,
    windowed: bool = False,
    sinks: bool = False,
) -> str:
    """Name the backend that computes attention for queries like `q`, or say why none can.

    `decay`, `padded` and `packed` tell whether the call passes `rate`, `key_mask` and `doc_ids`,
    and `windowed` and `sinks` whether it passes `window` and `sinks`.
    `plain` tells that it has no cached keys, no ring and no stats, and `bounded` that the host
    knows where the documents lie. torch's own kernels, "sdpa" or "varlen", can then be the answer.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if backend == "auto":
        # Above a head size of 128, torch lacks a fused backward pass on some devices.
        if q.shape[-1] <= 128 and _obstacle("sdpa", q, decay, padded) is None:
            # SDPA takes no window, and does not return the log-sum-exp that sinks need.
            if plain and not (packed or windowed or sinks):
                return "sdpa"
            is_known = bounded or (plain and not packed)
            if is_known and _obstacle("varlen", q, decay, padded) is None:  # exports lack it
                return "varlen"
        # With documents, the flash backend launches the Triton kernels as well as its own.
        candidates = () if q.is_cpu else ("triton",) if packed else ("flash", "triton")
        for name in candidates:
            if _obstacle(name, q, decay, padded) is None:
                return name
        return "cpu"  # it runs anywhere: off the CPU it takes plain torch for its fused kernel
    if obstacle := _obstacle(backend, q, decay, padded):
        raise ValueError(f"the {backend} backend {obstacle}; use backend='auto'")
    return backend


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name], __package__))


def architecture(device: torch.device) -> int:
    """The compute capability, as in 90 for an H100. It is 0 for what is not a GPU."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


def _obstacle(name: str, q: Tensor, decay: bool, padded: bool) -> str | None:
    if name in ("reference", "cpu"):
        return None
    if name in ("flash", "sdpa") and (decay or padded):
        return "has no decay and no key_mask"
    if name in ("flash", "sdpa") and (q.dtype not in _HALF or q.shape[-1] % 8):
        return "needs float16 or bfloat16, and a head size that is a multiple of 8"
    if q.dtype == torch.float64 or q.shape[-1] > LARGEST_GPU_HEAD:
        return f"takes no float64 and no head larger than {LARGEST_GPU_HEAD}"
    return _machine_obstacle(name, q.device)


def _machine_obstacle(name: str, device: torch.device) -> str | None:
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted and architecture(device) < 80:
        return "needs a GPU of compute capability 8.0 or more"
    return None if name == "sdpa" else _import_obstacle(name)


# What torch.compiler.assume_constant_result does, without its slow import of dynamo and Triton.
_machine_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _import_obstacle(name: str) -> str | None:
    try:
        load_backend(name)
    except ImportError as error:
        return f"cannot be imported ({error})"
    return None
