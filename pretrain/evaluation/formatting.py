"""Results, for people to read."""

import math
from collections.abc import Iterator
from typing import Any

from pretrain.runs.evaluations import COST, COSTS, variant
from pretrain.runs.rows import Row
from pretrain.tables import aligned

COST_TITLES = dict(zip(COSTS, ("seconds", "peak GB", "pairs"), strict=True))


def number(value: float, digits: int = 3) -> str:
    """Format a measurement to so many significant digits. A count keeps all of its own."""
    if isinstance(value, int):
        return f"{value:,}"
    value = float(f"{value:.{digits}g}") + 0  # which turns -0.0 into 0.0
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e7 else f"{value:.{digits}g}"


def with_interval(estimate: dict[str, Any], is_ratio: bool = False) -> str:
    """Format a score and its interval. The last digit is 1/40 to 1/4 of the interval's width."""
    score, low, high = (estimate[name] for name in ("score", "low", "high"))
    if score is None:
        return "missing"
    if low is None or high is None:
        return number(float(score))
    decimals = -math.floor(math.log10((high - low) / 4)) if 0 < high - low < math.inf else None

    def text(value: float) -> str:
        if decimals is None:
            return number(float(value))
        if not (rounded := round(value, max(decimals, 0))):
            return number(float(value), 1) if is_ratio else "0"  # no ratio is 0
        if 0 <= decimals <= 5:
            return f"{rounded:,.{decimals}f}"
        return number(float(rounded), max(2, math.floor(math.log10(abs(rounded))) + 1 + decimals))

    return f"{text(score)} [{text(low)}, {text(high)}]"


def cost_text(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if name == "pairs" else number(float(value))


def table(results: list[Row]) -> Iterator[str]:
    costs = {x: y for x, y in COST_TITLES.items() if any(x in z.get(COST, ()) for z in results)}
    lines = [["task", "length", "decoder", "samples", "score [95% interval]", *costs.values(), ""]]
    for row in results:
        notes = [row["missing"]] if "missing" in row else []
        notes += ["attention entropy in nats"] * ("entropy" in row)
        plain = "sampled" if row.get("temperature") else "greedy"
        notes += [f"against {plain} {with_interval(row['gain'])}"] if "gain" in row else []
        notes += [f"median rank {row['median_rank']:g}"] if "median_rank" in row else []
        if count := row.get("documents"):
            notes += [f"{count:,} documents" if count > 1 else "one document, so no interval"]
        if "chance" in row:
            notes += [f"{row['questions']:,} questions, chance {row['chance']:.1f}"]
        notes += ["sampled"] * any(x["do_sample"] for x in row.get("generation", {}).values())
        place = [row["task"], f"{row['length']:,}" if row["length"] else "", str(variant(row))]
        figures = [str(row.get("samples", 0)), with_interval(row)]
        figures += [cost_text(name, row.get(COST, {}).get(name)) for name in costs]
        lines.append([*place, *figures, "; ".join(notes)])
    return aligned(lines)
