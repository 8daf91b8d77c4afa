"""Divide this machine among processes that work apart."""

import math
import os

import torch

_GPU_SHARERS = "DECAY_PRETRAIN_GPU_SHARERS"  # how many processes may use each GPU at once


def share_of_machine(slot: int, slots: int, gpus: int) -> dict[str, str]:
    """The variables that give one of `slots` its share of the cores, and `gpus` GPUs if any."""
    if slots == 1:
        return {}
    share = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // slots))}
    if count := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = visible.split(",") if visible else list(map(str, range(count)))
        own = (devices[n % count] for n in range(slot * gpus, (slot + 1) * gpus))
        share["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        if slots * gpus > count:
            share[_GPU_SHARERS] = str(math.ceil(slots * gpus / count))
    return share


def available_bytes(gpu: torch.device) -> float:
    """The memory of a GPU that is free, up to this process's share of it."""
    free, total = torch.cuda.mem_get_info(gpu)
    return min(free, total / int(os.environ.get(_GPU_SHARERS, 1)))
