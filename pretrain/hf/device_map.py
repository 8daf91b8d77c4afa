"""`--device-map`: spread a model over GPUs, the CPU and the disk, through accelerate."""

from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int, get_max_memory

from pretrain.config.evaluation import device_limits
from pretrain.errors import UserError

_WEIGHTS_SHARE = 0.7  # of free memory, under `auto`; accelerate would leave the cache no room


def memory_limits(device_map: str) -> dict[int | str, int]:
    """Each device's bytes for weights, from `auto` or limits such as `0=20GiB,cpu=60GiB`."""
    try:
        limits = device_limits(device_map)
    except ValueError as error:
        raise UserError(f"--device-map {error}") from None
    for device in limits:
        if isinstance(device, int) and device >= (count := torch.cuda.device_count()):
            raise UserError(
                f"--device-map names GPU {device}, and this machine has {count}, numbered from 0; "
                "leave it out"
            )
    if not limits:
        return {device: int(_WEIGHTS_SHARE * free) for device, free in get_max_memory().items()}
    return {device: convert_file_size_to_int(size) for device, size in limits.items()}


def placement(device_map: str, scratch: str) -> dict[str, Any]:
    """Options for `from_pretrained`. What passes the limits is read from the disk at each call.

    That is from the model's own files, but for weights that transformers converts, as it does a
    mixture of experts'. It writes those to `scratch`.
    """
    limits = memory_limits(device_map)
    return {"device_map": "auto", "max_memory": limits, "offload_folder": scratch}
