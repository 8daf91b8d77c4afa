"""Connect to the other ranks, NCCL on GPUs and gloo on CPUs, and agree with them."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep.errors import NO_ROOM, DataError, failed_write
from pretrain.config.training import ParallelConfig
from pretrain.errors import UserError

from .rendezvous import master_address
from .watchdog import startup_timeout

Value = TypeVar("Value")


def collective_timeout(parallel: ParallelConfig) -> timedelta:
    """Return the collectives' timeout. The watchdog's is shorter, since its report says more."""
    return timedelta(seconds=startup_timeout(parallel.timeout) + 60)


def connect(
    parallel: ParallelConfig, rendezvous: str = "env://", shared: Path = Path()
) -> torch.device:
    """Join the other ranks, by RANK, LOCAL_RANK and WORLD_SIZE, and return this one's device.

    Under srun, the ranks find each other through `shared`, a folder that they all see.
    """
    if parallel.tensor > 1:
        # megatron-core hides a gather behind a product only if kernels start in the order given.
        # CUDA reads this as it starts. Other layouts overlap better with its several queues.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # Slurm may show each task only its own GPU.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed sets the device again, from this
    if dist.is_initialized():
        return device
    patience = 0.9 * startup_timeout(parallel.timeout)  # to speak before the watchdog does
    with master_address(shared, patience) if rendezvous == "env://" else contextlib.nullcontext():
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            rendezvous,
            timeout=collective_timeout(parallel),
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
        )
    return device


def all_reduce_sums(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Sum each over all ranks, in float64 and in one collective. The results are on the CPU."""
    flat = torch.cat([tensor.detach().double().flatten() for tensor in tensors.values()])
    dist.all_reduce(flat)
    parts = flat.cpu().split([tensor.numel() for tensor in tensors.values()])
    return {name: x.view(tensors[name].shape) for name, x in zip(tensors, parts, strict=True)}


class Channel:
    """A gloo group of all ranks, for Python values. Each thread needs its own."""

    def __init__(self, parallel: ParallelConfig) -> None:
        self._group = dist.new_group(backend="gloo", timeout=collective_timeout(parallel))

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A barrier at the block's end. A user's error on one rank is raised on all."""
        message = None
        try:
            yield
        except (UserError, DataError) as error:
            message = str(error)
        except OSError as error:
            if error.filename is None:
                raise
            message = f"{error.filename}: {error.strerror}"
            if error.errno in NO_ROOM:
                message = failed_write(error, f"write {error.filename}", "write elsewhere")
        if first := next(filter(None, self.gather(message)), None):
            raise SharedError(first)


class SharedError(UserError):
    """A user's error that every rank raises at once, so that only rank 0 needs to print it."""


def check_devices(channel: Channel, device: torch.device) -> None:
    """Refuse two ranks on one GPU, for which NCCL's own error is obscure."""
    if device.type == "cuda":
        gpus = channel.gather(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) < len(gpus):
            raise SharedError(
                f"{len(gpus)} ranks have only {len(set(gpus))} GPUs; ask for one for each task"
            )
