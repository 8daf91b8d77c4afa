"""The mean of several steps' weights, one tensor at a time."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain.checkpoint.finding import find_checkpoint
from pretrain.checkpoint.format import Checkpoint
from pretrain.config.run import flattened
from pretrain.decoding.memory import release_freed_memory
from pretrain.errors import UserError
from pretrain.hf.rescaling import Rescaling
from pretrain.hf.weight_files import WeightFiles

_CHUNK = 1 << 20  # elements; to mix two dtypes, torch would copy a whole tensor
_FLOAT64_NOISE = 1e-12


def find_steps(source: Path, steps: Sequence[int], rescaling: Rescaling) -> list[Checkpoint]:
    """Open the steps' checkpoints, oldest first, or else the newest. All must be of one model."""
    if repeated := [step for step, times in Counter(steps).items() if times > 1]:
        raise UserError(f"--step names step {repeated[0]} more than once; name each step once")
    checkpoints = []
    for step in sorted(steps) if steps else [None]:
        checkpoint = find_checkpoint(source, step)
        if checkpoint is None:
            raise UserError(f"{source} has no checkpoint; give the run_dir of `pretrain train`")
        checkpoints.append(checkpoint)
    for older in checkpoints[:-1]:
        _check_alike(older, checkpoints[-1], rescaling)
    return checkpoints


def read_mean(checkpoints: Sequence[Checkpoint], name: str) -> Tensor:
    """Read the mean of one weight over the checkpoints.

    The result is float32. The sum is in float64, so a weight that was frozen keeps its bits.
    """
    if len(checkpoints) == 1:
        return checkpoints[0].read(name)
    total = torch.zeros(checkpoints[0].shape(name), dtype=torch.float64)
    _add(total, checkpoints, name)
    return total.div_(len(checkpoints)).float()


def check_mean(folder: Path, checkpoints: Sequence[Checkpoint]) -> None:
    files = WeightFiles.in_folder(folder)
    for name in checkpoints[0].names():
        if not _is_mean(files, checkpoints, name):
            raise UserError(
                f"the exported {name} is not the mean of the steps', so nothing was written. "
                "If no job was changing those checkpoints, please report this"
            )


def _is_mean(files: WeightFiles, checkpoints: Sequence[Checkpoint], name: str) -> bool:
    """Whether the written weight is the checkpoints' mean, but for its rounding."""
    steps = len(checkpoints)
    distances = files.read(name).double().mul_(-steps)
    _add(distances, checkpoints, name)
    written = files.read(name)
    dtype = torch.finfo(written.dtype)
    least = max(_FLOAT64_NOISE, dtype.smallest_normal * dtype.eps)
    return all(
        (distance.abs() / steps <= dtype.eps * mean.double().abs() + least).all()
        for distance, mean in _chunks(distances, written)
    )


def _check_alike(older: Checkpoint, newest: Checkpoint, rescaling: Rescaling) -> None:
    def model(checkpoint: Checkpoint) -> dict[str, Any]:
        sizes = rescaling.of(checkpoint.architecture, checkpoint.path)
        if not sizes.reads_trained_length:
            sizes = dataclasses.replace(sizes, trained_length=None)
        return flattened(dataclasses.asdict(sizes), "model.")

    first, last = model(older), model(newest)
    keys = [key for key in first | last if first.get(key) != last.get(key)]
    changes = [f"{key} is {first.get(key)} and {last.get(key)}" for key in keys]
    advice = "Name steps of one model"
    if older.user_sources() != newest.user_sources():
        changes.append("the file of a class of your own differs")
    elif set(keys) <= {"model.length_scale", "model.trained_length"}:
        advice = "Choose for the export, with --length-scale and --trained-length"
    if changes:
        raise UserError(
            f"cannot average {older.path} with step {newest.step}: {'; '.join(changes)}. {advice}"
        )


def _add(total: Tensor, checkpoints: Sequence[Checkpoint], name: str) -> None:
    for checkpoint in checkpoints:
        for part, addend in _chunks(total, checkpoint.read(name)):
            part += addend
        del addend
        release_freed_memory()  # or each step's tensor may leave a hole of its own in the heap


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(x.view(-1).split(_CHUNK) for x in tensors), strict=True)
