"""A step's speed: tokens per second, pairs computed, and the use of the devices."""

import torch

from .preflight import RunSpec

# Dense bfloat16 FLOP/s, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_FLOPS = {
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((flops for model, flops in _PEAK_FLOPS.items() if model in name), None)


def speed(
    spec: RunSpec, pairs: list[float], seconds: float, peak: float | None
) -> dict[str, float]:
    """Return a step's speed metrics. Only `mfu` and `model_tflops` count pruned pairs too."""
    sizes, train = spec.architecture, spec.config.train
    tokens = train.global_batch * train.seq_len
    triangle = sizes.heads * tokens * (train.seq_len + 1) / 2
    projections = 2 * (sizes.heads + sizes.kv_heads) * sizes.head_size + 3 * sizes.mlp_width
    weights = sizes.width * (sizes.layers * projections + sizes.vocab_size)

    def flops_per_device(pair_count: float) -> float:
        # A multiply-add is 2 FLOP and the backward pass twice the forward; a pair has two products.
        flops = 6 * (weights * tokens + 2 * sizes.head_size * pair_count)
        return flops / seconds / spec.config.parallel.ranks

    conventional, real = flops_per_device(sizes.layers * triangle), flops_per_device(sum(pairs))
    figures = {
        "tokens_per_second": tokens / seconds,
        "model_tflops": conventional / 1e12,
        "computed_tflops": real / 1e12,
    }
    if peak:
        figures |= {"mfu": conventional / peak, "utilisation": real / peak}
    return figures | {f"pairs/layer_{layer}": count / triangle for layer, count in enumerate(pairs)}
