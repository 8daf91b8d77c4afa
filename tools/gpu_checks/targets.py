"""The three speed targets, worked out from the sections' rows."""

from typing import Any

Row = dict[str, Any]


def judge(rows: dict[str, list[Row]]) -> list[Row]:
    """Each figure is the peer's time over ours. `rows` are by section."""
    attention = rows.get("attention", [])
    trained = [x["faster_than_dense"] for x in attention if x["workload"] == "recall"]
    unpruned = [x["faster_than_flex"] for x in attention if x.get("tolerance") == 0]
    ours, llama = (
        next((x["step_seconds"] for x in rows.get(name, []) if "step_seconds" in x), None)
        for name in ("train_1.3b", "llama")
    )
    return [
        _verdict(
            "trained rates at 64K, over the best dense kernel with no bias",
            6.0,
            trained[0] if trained else None,
        ),
        _verdict(
            "unpruned, over FlexAttention with the same bias: the least of three lengths",
            1.3,
            min(unpruned) if len(unpruned) == 3 and None not in unpruned else None,
        ),
        _verdict(
            "a 1.3b step at 4K, over a compiled Llama's", 1.0, ours and llama and llama / ours
        ),
    ]


def _verdict(target: str, wanted: float, measured: float | None) -> Row:
    verdict = "not measured" if measured is None else "met" if measured >= wanted else "missed"
    return {"speed-up": target, "wanted": wanted, "measured": measured, "verdict": verdict}
