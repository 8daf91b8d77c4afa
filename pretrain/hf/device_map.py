"""`--device-map`: spread a model over GPUs, the CPU and the disk, through accelerate."""

import re
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int, get_max_memory

from pretrain.errors import UserError

_WEIGHTS_SHARE = 0.7  # of free memory, under `auto`; accelerate would leave the cache no room
_LIMIT = re.compile(r"(cpu|\d{1,4})=(\d{1,15}(?:\.\d+)?[KMG]i?B)", re.IGNORECASE)


def memory_limits(device_map: str) -> dict[int | str, int]:
    """Each device's bytes for weights, from `auto` or limits such as `0=20GiB,cpu=60GiB`."""
    if device_map == "auto":
        return {device: int(_WEIGHTS_SHARE * free) for device, free in get_max_memory().items()}
    limits: dict[int | str, int] = {}
    for item in device_map.split(","):
        if not (match := _LIMIT.fullmatch(item.strip())):
            raise UserError(
                f"--device-map cannot read {item!r}; give auto, or the memory that the weights may "
                "take on each GPU and the CPU, as in 0=20GiB,1=20GiB,cpu=60GiB"
            )
        device = int(match[1]) if match[1].isdigit() else "cpu"
        if device in limits:
            raise UserError(f"--device-map names {device} twice; name each device once")
        if isinstance(device, int) and device >= (count := torch.cuda.device_count()):
            raise UserError(
                f"--device-map names GPU {device}, and this machine has {count}, numbered from 0; "
                "leave it out"
            )
        limits[device] = convert_file_size_to_int(match[2])
    return limits


def placement(device_map: str, scratch: str) -> dict[str, Any]:
    """Options for `from_pretrained`. What passes the limits is read from the disk at each call.

    That is from the model's own files, but for weights that transformers converts, as it does a
    mixture of experts'. It writes those to `scratch`.
    """
    limits = memory_limits(device_map)
    return {"device_map": "auto", "max_memory": limits, "offload_folder": scratch}
