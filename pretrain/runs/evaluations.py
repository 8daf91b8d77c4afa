"""`evaluations.jsonl`: the results of evaluating a run, which MLflow and the report read."""

from pretrain.config.evaluation import Sampling
from pretrain.config.task_names import HARNESS

from .rows import Row

EVALUATIONS = "evaluations.jsonl"
EVALUATIONS_LOCK = ".publishing"  # its writers take turns: several evaluations may end at once


def variant(result: Row) -> str:
    """A result's label: its decoder, and the options that set it apart from others of its task."""
    floor = result.get("gate_floor")
    notes = [*["chat"] * bool(result.get("chat")), *[f"floor {floor}"] * (floor is not None)]
    if scale := result.get("length_scale"):
        notes.append(f"scale {scale}")
    if scaling := result.get("rope_scaling"):
        notes.append(f"{scaling} x{result['rope_factor']:.12g}")
    if length := result.get("trained_length"):
        notes.append(f"from {length}")
    given = (name for name in Sampling.model_fields if result.get(name) is not None)
    notes += [f"{name.replace('_', '-')} {result[name]}" for name in given]
    is_sampled = result["decoder"] == "greedy" and result.get("temperature")
    return " ".join(["sampled" if is_sampled else result["decoder"], *notes])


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
