"""The devices that torch sees, and why it may see none."""

import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from pretrain.config import Config

from .finding import Finding

_DRIVER = Path("/proc/driver/nvidia/version")


def check(config: Config) -> Iterator[Finding]:
    if torch.cuda.is_available():
        yield from _gpus(config)
    else:
        yield _cpu()
    if torch.cuda.is_available() or config.train.compile:
        yield from _compilers()


def _cpu() -> Finding:
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 1e9
    cpu = f"{cores} CPU cores and {memory:.0f} GB"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not _DRIVER.exists():
        return Finding("ok", f"{cpu}; {'CUDA_VISIBLE_DEVICES hides any' if hidden else 'no'} GPU")
    if torch.version.cuda is None:
        return Finding(
            "warn",
            f"{cpu}; this machine has NVIDIA's driver, but torch is the CPU build",
            "pip install --force-reinstall torch, from PyPI or one of PyTorch's CUDA indexes",
        )
    return Finding(
        "warn",
        f"{cpu}; this machine has NVIDIA's driver, but torch sees no GPU",
        f"ask Slurm or the container for one; if nvidia-smi shows a CUDA version below "
        f"{torch.version.cuda}, install the torch that is built for it",
    )


def _gpus(config: Config) -> Iterator[Finding]:
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    kinds = Counter(f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus)
    listing = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    yield Finding("ok", f"{listing}, CUDA {torch.version.cuda}")
    if any(gpu.major < 8 for gpu in gpus):
        yield Finding(
            "warn",
            "a GPU is older than Ampere: it has no bfloat16, and cannot run the Triton kernels",
            "use an A100 or newer, or train.dtype=float32 at a far lower speed",
        )
    if config.parallel.ranks > len(gpus):
        yield Finding(
            "warn",
            f"the config has {config.parallel.ranks} ranks, and this node {len(gpus)} GPUs",
            "use `pretrain submit` for several nodes, or a layout from "
            f"`pretrain plan --gpus {len(gpus)}`",
        )


def _compilers() -> Iterator[Finding]:
    """Look for what builds kernels: a C compiler for Triton, or C++ for torch.compile on a CPU."""
    variable, *names = ("CC", "gcc", "clang") if torch.cuda.is_available() else ("CXX", "g++")
    names = [os.environ[variable]] if os.environ.get(variable) else names
    if not any(map(shutil.which, names)):
        yield Finding(
            "FAIL",
            f"kernels are built at run time, and there is no {' or '.join(names)}",
            f"install a compiler, or name one in {variable}",
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield Finding(
            "FAIL",
            "kernels are built at run time, and there is no Python.h",
            "install Python's headers, as in apt install python3-dev",
        )
