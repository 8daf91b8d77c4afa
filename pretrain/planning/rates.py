"""How fast a GPU computes and its links carry: as assumed, or as a GPU check measured."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.errors import UserError

NODE = 8  # GPUs
GPU_BYTES = 80e9
_RESULTS = "results.json"
_DENSE_KERNELS = ("sdpa_ms", "cudnn_ms", "flash-attn_ms")


class Rates(NamedTuple):
    """FLOP and bytes a second, for one GPU. The defaults are round figures for an H100."""

    weights: float = 450e12  # the layers' products, with the time of all that lies between them
    decay: float = 300e12  # attention by our kernels
    dense: float = 500e12  # attention with no decay, by cuDNN
    packed: float = 250e12  # the same under a window or over several documents, by FlashAttention-2
    inside: float = 200e9  # a node
    between: float = 25e9  # nodes
    host: float = 12 / 25e-3  # layers a second that the host issues, forward and backward

    def link(self, stride: int, size: int, collective: bool) -> float:
        """Bytes a second for each rank, in a group of `size` ranks that lie `stride` apart.

        A gather or a reduction leaves a node by the links of all the group's ranks there.
        """
        if stride * size <= NODE:
            return self.inside
        return min(self.inside, self.between * (max(1, NODE // stride) if collective else 1))


class GpuCheck(NamedTuple):
    """What `plan` takes from the results of tools/gpu_check.py."""

    rates: dict[str, float]  # the fields of `Rates` that it measured
    small: bool  # it ran on a CPU, at tiny sizes


def read_gpu_check(path: Path) -> GpuCheck:
    """Read the measured rates from tools/gpu_check.py's folder, or from the results in it."""
    file = path / _RESULTS if path.is_dir() else path
    remedy = "give the --out folder of tools/gpu_check.py"
    try:
        results = json.loads(file.read_bytes())
        if results["format_version"] != 1:
            raise UserError(f"--gpu-check: {file} is not of format version 1; upgrade")
        check = GpuCheck(_measured(results["sections"]), results["small"])
    except OSError as error:
        raise UserError(f"--gpu-check: {file}: {error.strerror}; {remedy}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise UserError(f"--gpu-check: {file} is not a GPU check's results; {remedy}") from None
    if not check.rates:
        raise UserError(
            f"--gpu-check: {file} has no rates; run its sections attention and train_1.3b again"
        )
    return check


def _measured(sections: dict[str, Any]) -> dict[str, float]:
    steps, races = (sections.get(name, {}).get("rows", []) for name in ("train_1.3b", "attention"))
    step: dict[str, Any] = next(iter(steps), {})
    race: dict[str, Any] = next(iter(races), {})  # trained rates at 64K come first
    packed: dict[str, Any] = next((x for x in races if x.get("workload") == "packed"), {})
    rows = {"weights": step, "decay": race, "packed": packed}
    tflops = {name: row.get("computed_tflops") for name, row in rows.items()}
    if times := [race[name] for name in _DENSE_KERNELS if race.get(name)]:
        pairs = race["heads"] * race["length"] * (race["length"] + 1) / 2
        tflops["dense"] = 12 * race["head_size"] * pairs / min(times) / 1e9
    return {name: 1e12 * x for name, x in tflops.items() if x and 0 < x < math.inf}
