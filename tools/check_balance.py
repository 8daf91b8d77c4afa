"""Count how ALiBi's slopes load the ranks that split the heads, by the Triton kernels' schedule.

    python tools/check_balance.py [CONFIG [KEY=VALUE ...]]

The gates are at their first values, on one document. With no GPU it takes a few minutes.
"""

import os
import sys

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from attention_pairs import scheduled_pairs
from attention_workloads import workload

from pretrain.model.builtin_encodings import alibi_slopes
from pretrain.planning.plan import make_plan
from pretrain.planning.rates import Rates
from pretrain.runs.loading import load_config


def main(preset: str = "64k-64xh100", *overrides: str) -> None:
    config = load_config(preset, overrides)
    parallel, sizes, n = config.parallel, make_plan(config).model.sizes, config.train.seq_len
    by_heads = parallel.context_method == "all_to_all"
    blocks = parallel.tensor * (parallel.context if by_heads else 1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    inputs = workload("alibi", n, 1, sizes.head_size, torch.float32, device)
    # Under QK-norm a head's pairs depend on its slope alone, so one count serves both orders.
    pairs = {
        slope.item(): scheduled_pairs(
            inputs | {"rate": slope.to(device).expand(1, 1, n)},
            config.attention.tolerance,
            1 if by_heads else parallel.context,
        )[0].item()
        for slope in alibi_slopes(sizes.heads)
    }
    share = sum(pairs.values()) / (sizes.heads * n * (n + 1) / 2)
    for order in ("standard", "balanced"):
        by_head = torch.tensor([pairs[x] for x in alibi_slopes(sizes.heads, order).tolist()])
        by_rank = by_head.view(blocks, -1).double().sum(1)
        ordered = load_config(preset, [*overrides, f"model.slope_order={order}"])
        planned = make_plan(ordered).estimator(Rates()).pairs
        (layers,) = planned.in_layout(ordered)
        print(
            f"{order}: the busiest of {blocks} has {by_rank.max() / by_rank.mean():.2f}× the mean, "
            f"of {share:.1%} of the triangle; planned, {layers.busiest / layers.mean:.2f}× of "
            f"{planned.share:.1%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
