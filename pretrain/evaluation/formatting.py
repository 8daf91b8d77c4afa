"""Results, for people to read."""

from collections.abc import Iterator
from typing import Any

from pretrain.runs.evaluations import COST, COSTS, variant
from pretrain.runs.rows import Row
from pretrain.tables import aligned

COST_TITLES = dict(zip(COSTS, ("seconds", "peak GB", "pairs"), strict=True))


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def with_interval(estimate: dict[str, Any]) -> str:
    if estimate["score"] is None:
        return "missing"
    known = estimate["low"] is not None and estimate["high"] is not None
    interval = f" [{number(estimate['low'])}, {number(estimate['high'])}]" if known else ""
    return number(estimate["score"]) + interval


def cost_text(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if name == "pairs" else f"{value:,.2f}"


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
