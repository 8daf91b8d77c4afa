"""Count the pairs of each rank that takes a block of heads, under both orders of the slopes.

    python tools/check_balance.py [CONFIG [KEY=VALUE ...]]

It runs the first layer's encoding and attention, on one device, at the gates' first values and on
one document of random tokens.
"""

import sys

import torch
from torch.nn.functional import rms_norm

from decay_attention import attention
from pretrain.config import Config
from pretrain.planning.contexts import one_document
from pretrain.planning.pairs import Pairs
from pretrain.planning.plan import Plan, make_plan
from pretrain.runs.loading import load_config

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def pairs_of(plan: Plan, rank: int, ranks: int) -> int:
    sizes, n = plan.model.sizes, plan.config.train.seq_len
    encoding = sizes.build_encoding(0, None, rank, ranks).to(DEVICE)
    q, k = (
        rms_norm(
            torch.randn(1, heads // ranks, n, sizes.head_size, device=DEVICE), [sizes.head_size]
        )
        for heads in (sizes.heads, sizes.kv_heads)
    )
    x = torch.randn(sizes.width, device=DEVICE).expand(1, n, -1)  # the gates' weights start at 0
    q, k, rate, exposure, tick = encoding(x, q, k, torch.arange(n, device=DEVICE)[None])
    clock = None if tick is None else tick.double().cumsum(-1)
    _, stats = attention(
        q, k, k, rate=rate, exposure=exposure, clock=clock, window=sizes.window(0),
        tolerance=plan.config.attention.tolerance, return_stats=True,
    )  # fmt: skip
    return int(stats.pairs.sum())


def report(config: Config) -> str:
    plan, parallel, n = make_plan(config), config.parallel, config.train.seq_len
    ranks = parallel.tensor * (parallel.context if parallel.context_method == "all_to_all" else 1)
    torch.manual_seed(0)
    pairs = [pairs_of(plan, rank, ranks) for rank in range(ranks)]
    share = sum(pairs) / (config.model.heads * n * (n + 1) / 2)
    planned = Pairs(plan.model, config, one_document(config))
    first = planned.in_layout(config)[0]
    return (
        f"the busiest of {ranks} has {max(pairs) * ranks / sum(pairs):.2f}× the mean, of "
        f"{share:.1%} of the triangle; planned, {first.busiest / first.mean:.2f}× of "
        f"{planned.share:.1%}"
    )


if __name__ == "__main__":
    preset, *overrides = sys.argv[1:] or ["64k-64xh100", "parallel.tensor=4"]
    for order in ("standard", "balanced"):
        config = load_config(preset, [*overrides, f"model.slope_order={order}"])
        print(f"{order}: {report(config)}", flush=True)
