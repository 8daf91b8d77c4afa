"""`evaluations.jsonl`: the results of evaluating a run, which uploads and the report read."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pretrain.config.evaluation import Sampling
from pretrain.config.task_names import HARNESS

from .rows import Row

EVALUATIONS = "evaluations.jsonl"
EVALUATIONS_LOCK = ".publishing"  # its writers take turns: several evaluations may end at once
COST = "cost"  # the key of what a sample or a result took to compute
COSTS = ("seconds", "memory_gb", "pairs")  # what a result may have there


class Variant(NamedTuple):
    """A decoder, and whatever else sets a result apart from others of its task and length."""

    decoder: str = "greedy"
    chat: bool = False
    gate_floor: float | None = None
    length_scale: str | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None
    trained_length: int | None = None
    sampling: tuple[tuple[str, float], ...] = ()

    @property
    def scaling(self) -> str:
        """RoPE's scaling in words, as in `yarn x4`."""
        return f"{self.rope_scaling} x{self.rope_factor:.12g}" if self.rope_scaling else ""

    def __str__(self) -> str:
        """Its label in tables, CSV files and metric names."""
        words = [
            self.decoder,
            self.chat and "chat",
            self.gate_floor is not None and f"floor {self.gate_floor}",
            self.length_scale and f"scale {self.length_scale}",
            self.scaling,
            self.trained_length and f"from {self.trained_length}",
            *(f"{name.replace('_', '-')} {value}" for name, value in self.sampling),
        ]
        return " ".join(str(word) for word in words if word)


def variant(result: Row) -> Variant:
    fields = {name: result[name] for name in Variant._fields if result.get(name) is not None}
    if result["decoder"] == "greedy" and result.get("temperature"):
        fields["decoder"] = "sampled"
    sampling = tuple((x, result[x]) for x in Sampling.model_fields if result.get(x) is not None)
    return Variant(**fields, sampling=sampling)


def total_cost(rows: Sequence[Row]) -> Row:
    """A row with only the cost of all these. A figure that one of them lacks is left out."""
    costs = [row.get(COST, {}) for row in rows]
    total = {
        name: (max if name == "memory_gb" else math.fsum)(cost[name] for cost in costs)
        for name in next(iter(costs), ())
        if all(name in cost for cost in costs)
    }
    return {COST: total} if total else {}


def without_cost(result: Row) -> Row:
    """What must be equal for two results to be the same. The cost varies from run to run."""
    return {name: value for name, value in result.items() if name != COST}


def is_among(result: Row, others: Iterable[Row]) -> bool:
    """Whether `others` has this result, at any cost."""
    alike = (x for x in others if x["score"] == result["score"])
    return without_cost(result) in map(without_cost, alike)


def version_of(result: Row) -> int:
    """The format version of the evaluation that gave this result."""
    return result.get("format_version", 1)


def may_be_wrong(result: Row) -> bool:
    """Whether its format erred on its task: version 1 on any, 2 on perplexity and lm-eval."""
    erred_in_2 = result["task"] == "perplexity" or result["task"].startswith(f"{HARNESS}:")
    return version_of(result) < (3 if erred_in_2 else 2)


def basis_of(result: Row) -> str | None:
    """A digest that is equal for those results of a run that can be compared."""
    basis = result.get("basis")
    if may_be_wrong(result):
        basis = f"{basis}-v{version_of(result)}"
    return f"{basis}-{result['fewshot_seed']}" if "fewshot_seed" in result else basis
