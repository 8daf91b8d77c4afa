"""Sharded safetensors, as transformers lays them out."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from torch import Tensor

from data_prep.tokenization.model_files import INDEX, SINGLE_FILE
from pretrain.checkpoint.pieces import save_tensors
from pretrain.errors import UserError
from pretrain.model.weights import is_gate

Shapes = Mapping[str, tuple[int, ...]]


def write_weights(
    folder: Path, shapes: Shapes, read: Callable[[str], Tensor], dtype: torch.dtype, shard_size: int
) -> None:
    """Write the weights as safetensors shards, with an index if there are several.

    It holds one shard at a time. A tensor of more than `shard_size` bytes has a shard to itself.
    """
    dtypes = {name: torch.float32 if is_gate(name) else dtype for name in shapes}
    plan = split_state_dict_into_shards_factory(
        {name: math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items()},
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_size,
    )
    for file, names in plan.filename_to_tensors.items():
        names.sort(key=lambda name: -math.prod(shapes[name]))  # the largest while there is room
        tensors = {name: _narrowed(name, read(name), dtypes[name]) for name in names}
        save_tensors(folder / file, tensors, {"format": "pt"})
        tensors.clear()
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.numel() and not torch.stack(tensor.aminmax()).to(dtype).isfinite().all():
        raise UserError(
            f"{name} has values that are not finite in {str(dtype).removeprefix('torch.')}; "
            "give `pretrain export` a wider --dtype, or an earlier --step"
        )
    return tensor.to(dtype)


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise UserError(f"{index} does not map tensors to files beside it; fetch the model again")


class _Stored(NamedTuple):
    file: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str  # in safetensors' spelling, such as BF16


class WeightFiles:
    """Reads one tensor at a time, and keeps no file mapped."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.tensors: dict[str, _Stored] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118  # it cannot be iterated
                        view = opened.get_slice(name)
                        if name in self.tensors:
                            raise ValueError(f"{name} is in {self.tensors[name].file.name} too")
                        self.tensors[name] = _Stored(
                            file, name, tuple(view.get_shape()), view.get_dtype()
                        )
            except (OSError, SafetensorError, ValueError) as error:
                raise UserError(
                    f"cannot read {file} ({error}); fetch the model again, with Git LFS if it is "
                    "a clone"
                ) from None

    @classmethod
    def in_folder(cls, folder: Path) -> "WeightFiles":
        """Open a folder's weights. As in transformers, a single file wins over an index."""
        single = (folder / SINGLE_FILE).exists()
        return cls(folder / x for x in ([SINGLE_FILE] if single else shard_names(folder / INDEX)))

    def read(self, name: str) -> Tensor:
        with safe_open(self.tensors[name].file, "pt") as opened:
            return opened.get_tensor(self.tensors[name].name)
