"""Plot the PCD paper's simulation: one attention layer's score against distance.

    python tools/plot_pcd_decay.py --out docs/pcd_decay.png [--base 1e6] [--decoder pcd:beta=1]

The query and the key are all ones, so the score at distance D, as a share of the score at 0, is the
mean of cos(D·θ_j) over the pairs.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from pretrain.decoding import PCD, decoder_named
from pretrain.decoding.local_pass import over_rotation
from pretrain.errors import UserError

COLORS = {"contrasted": "#D55E00", "standard": "#444444", "over-rotated": "#0072B2"}
WINDOW = 257  # distances in the moving mean


def scores(pcd: PCD, length: int, dimension: int, base: float) -> dict[str, Tensor]:
    """Each is [length]."""
    pairs = dimension // 2
    frequencies = base ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    faster = frequencies * over_rotation(
        pairs, pcd.alpha, pcd.ratio_for([base]), frequencies.device
    )
    distances = torch.arange(length)[:, None]
    standard, local = ((distances * theta).cos().mean(1) for theta in (frequencies, faster))
    contrasted = (1 + pcd.beta) * standard - pcd.beta * local
    return {"contrasted": contrasted, "standard": standard, "over-rotated": local}


def plot(curves: dict[str, Tensor], title: str) -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, score in curves.items():
        means = score.unfold(0, WINDOW, 1).mean(1)
        axes.plot(score, color=COLORS[name], alpha=0.2, linewidth=0.4)
        axes.plot(torch.arange(len(means)) + WINDOW // 2, means, color=COLORS[name], label=name)
    axes.set(xlabel="distance in tokens", ylabel="score, as a share of that at distance 0")
    axes.set_title(title, fontsize=10)
    axes.margins(x=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title=f"mean of {WINDOW} distances", frameon=False, ncols=3, loc="upper right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, help="a .png, .svg or .pdf file")
    parser.add_argument("--length", type=int, default=16_384)
    parser.add_argument("--dimension", type=int, default=512)
    parser.add_argument("--base", type=float, default=1e6)
    parser.add_argument("--decoder", default="pcd", help="PCD's options, as `generate` takes them")
    options = parser.parse_args()
    if options.length < WINDOW or options.dimension < 2 or not options.base > 1:
        parser.error(f"--length must be at least {WINDOW}, --dimension 2, and --base above 1")
    try:
        pcd = decoder_named(options.decoder)
        if not isinstance(pcd, PCD):
            parser.error("--decoder must be pcd, with or without options")
        smaller = options.base * pcd.ratio_for([options.base])
        title = (
            f"One attention layer: d = {options.dimension}, B = {options.base:,.0f}, "
            f"B′ = {smaller:g}, α = {pcd.alpha:g}, β = {pcd.beta:g}"
        )
        curves = scores(pcd, options.length, options.dimension, options.base)
        plot(curves, title).savefig(options.out, dpi=110)
        for name, score in curves.items():
            print(f"{name}: {score[options.length // 2 :].mean():z.2f} over the farther half")
    except (UserError, OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
