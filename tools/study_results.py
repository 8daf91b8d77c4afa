"""Print the tables of docs/results.md, and draw its figure, from the study's runs.

    python tools/study_results.py runs/study --figure docs/study.png

Run tools/study_extras.sh first.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np

from pretrain.evaluation.intervals import Estimate, mean, over_seeds, paired_gain
from pretrain.evaluation.store import SAMPLES
from pretrain.report.figures import STYLE, Line, lines
from pretrain.report.runs import Group, load_groups
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import Row, read_rows

LENGTHS = (128, 256, 512, 1024, 2048)
TIMES = [f"{length // LENGTHS[0]}×" for length in LENGTHS]
QDECAY, GAPE = "alibi+qdecay", "p-rope+gape"
MAIN = ("rope", "alibi", QDECAY, GAPE)
OTHERS = ("nope", "p-rope", "fox", "fox+qdecay", "rope+gape", "nope+gape")
GATES = tuple(f"{QDECAY},qdecay.{x}" for x in ("gate=softplus", "gate=sigmoid", "floor=1"))
RETROFIT = "`rope`, with GAPE added afterwards"


class Study:
    def __init__(self, folder: Path) -> None:
        self.folders: dict[str, list[Path]] = {}
        self.groups: dict[str, Group] = {}
        for group in load_groups([folder]):
            name = group.label.removeprefix("encoding=")
            self.groups[name] = group
            self.folders[name] = [folder / run.name for run in group.runs]
        self.folders["retrofit"] = sorted(folder.parent.glob("retrofit-*"))
        retrofits = [run for group in load_groups(self.folders["retrofit"]) for run in group.runs]
        self.groups["retrofit"] = Group("retrofit", retrofits)

    def score(self, name: str, task: str, length: int, decoder: str = "greedy") -> Estimate:
        found = self.groups[name].estimate((task, length, decoder))
        return Estimate(found["score"], found["low"], found["high"])

    def rows(self, name: str, task: str, length: int, decoder: str = "greedy") -> list[Row]:
        """One result for each seed."""
        return self.groups[name].rows((task, length, decoder))

    def samples(self, name: str, task: str, length: int, out: str = "evaluation-*") -> list[Any]:
        """For each seed, the rows of greedy decoding, in the order of their indexes."""
        found, key = [], (task, length, "greedy")
        for run in self.folders[name]:
            (path,) = run.glob(f"{out}/{SAMPLES}")
            rows = (x for x in read_rows(path) if (x["task"], x["length"], x["decoder"]) == key)
            found.append(sorted(rows, key=lambda row: row["index"]))
        return found


def shown(name: str) -> str:
    encoding, _, option = name.partition(",qdecay.")
    return RETROFIT if name == "retrofit" else f"`{encoding}`{option and ', '}{option}"


def scores(rows: Iterable[Row]) -> list[float]:
    return [row["score"] for row in rows]


def difference(first: list[Any], second: list[Any], most: float = 100) -> Estimate:
    """Paired by seed and by sample."""
    pairs = zip(first, second, strict=True)
    return over_seeds([paired_gain(scores(x), scores(y), most) for x, y in pairs], -most, most)


def ratio(first: list[Any], second: list[Any]) -> Estimate:
    """Of two perplexities, whose samples hold losses."""
    if first == second:
        return Estimate(1, None, None)
    return Estimate._make(map(math.exp, difference(first, second, math.inf)))


def text(estimate: Estimate, digits: int = 0) -> str:
    score, low, high = (x is not None and f"{round(x, digits) + 0:.{digits}f}" for x in estimate)
    return (f"{score} [{low}, {high}]" if low else f"{score}").replace("-", "−")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def by_length(title: str, rows: dict[str, Callable[[int], Estimate]], digits: int = 0) -> None:
    body = ([name, *(text(cell(n), digits) for n in LENGTHS)] for name, cell in rows.items())
    table(title, ["", *TIMES], body)


def recall_and_perplexity(study: Study) -> None:
    names = (*MAIN, *OTHERS, *GATES, "retrofit")
    recall = {shown(x): lambda n, x=x: study.score(x, "facts", n) for x in names}
    recall[f"`{QDECAY}`, floor=1 in evaluation only"] = lambda n: study.score(
        QDECAY, "facts", n, "greedy floor 1.0"
    )
    by_length("Recall", recall)
    for name in names:
        seeds = [[round(x) for x in scores(study.rows(name, "facts", n))] for n in LENGTHS]
        print(f"{name}, by seed: {seeds}")
    perplexity = {shown(x): lambda n, x=x: study.score(x, "perplexity", n) for x in names}
    by_length("Perplexity", perplexity, 1)

    def facts(name: str, length: int, out: str = "evaluation-*") -> list[Any]:
        return study.samples(name, "facts", length, out)

    gains = {
        f"{QDECAY} − {x}": lambda n, x=x: difference(facts(QDECAY, n), facts(x, n))
        for x in ("rope", "alibi", GAPE, *GATES)
    }
    gains["− floor in evaluation"] = lambda n: difference(
        facts(QDECAY, n), facts(QDECAY, n, "floor")
    )
    gains["retrofit − rope"] = lambda n: difference(facts("retrofit", n), facts("rope", n))
    by_length("Differences in recall", gains)

    def losses(name: str, length: int) -> list[Any]:
        return study.samples(name, "perplexity", length)

    ratios = {
        f"{x} / its 1×": lambda n, x=x: ratio(losses(x, n), losses(x, LENGTHS[0])) for x in MAIN
    }
    for name in (QDECAY, "retrofit"):
        ratios[f"{name} / rope"] = lambda n, x=name: ratio(losses(x, n), losses("rope", n))
    by_length("Ratios of perplexity", ratios, 2)

    def between(least: float, most: float, length: int) -> Estimate:
        seeds = (scores(x for x in y if least <= x["depth"] <= most) for y in facts(GAPE, length))
        return over_seeds([mean(values, 0, 100) for values in seeds], 0, 100)

    depths = {"far": lambda n: between(0, 0.2, n), "near": lambda n: between(0.8, 1, n)}
    by_length(f"{GAPE} by depth", depths)


def inside(study: Study) -> None:
    def entropy(name: str, length: int) -> str:
        return text(mean(scores(study.rows(name, "perplexity:inside", length)), 0), 1)

    def skipped(name: str, task: str) -> str:
        rows = study.rows(name, f"{task}:inside", LENGTHS[-1])
        if "pairs" not in rows[0]:
            return "no decay"
        return text(mean([100 * (1 - np.mean(row["pairs"])) for row in rows], 0))

    def row_of(name: str) -> list[str]:
        entropies = [entropy(name, n) for n in LENGTHS[::4]]
        return [shown(name), *entropies, skipped(name, "perplexity"), skipped(name, "facts")]

    header = ["", "Entropy, 1×", "16×", "Skipped at 16×, text", "facts"]
    table("Inside", header, map(row_of, (*MAIN, *OTHERS, *GATES)))

    def show(title: str, values: Iterable[float], least: float = 0, most: float = math.inf) -> None:
        values = list(values)
        print(f"{title}: {text(mean(values, least, most), 2)}, of {np.round(values, 2)}")

    print()
    rows = study.rows(GAPE, "perplexity:inside", LENGTHS[0])
    show("GAPE, least mean g of a head", (np.min(x["gate"]) for x in rows))
    show("GAPE, greatest", (np.max(x["gate"]) for x in rows))
    for layer in range(2):
        show(f"GAPE, mean g of layer {layer}", (np.mean(x["gate"][layer]) for x in rows))
    for length in LENGTHS[::4]:
        rows = study.rows(GAPE, "perplexity:inside", length)
        pairs = ((np.ravel(x["gate"]), np.ravel(x["entropy"])) for x in rows)
        correlations = (statistics.correlation(*pair) for pair in pairs)
        show(f"GAPE, correlation of g and entropy over heads at {length}", correlations, -1, 1)
        rows = study.rows(GAPE, "facts:inside", length)
        show(
            f"GAPE, % of keys protected at {length}", (100 * np.mean(x["landmarks"]) for x in rows)
        )
    show("GAPE, mean g at step 500", map(gate_at_500, study.folders[GAPE]))
    for task in ("perplexity", "facts"):
        rows = study.rows(QDECAY, f"{task}:inside", LENGTHS[-1])
        show(f"QDecay, % of queries off, {task}", (100 * np.mean(x["off"]) for x in rows))


def decoding(study: Study) -> None:
    def row_of(name: str, decoder: str, length: int) -> list[str]:
        def gain(task: str, most: float) -> Estimate:
            gains = [Estimate(**row["gain"]) for row in study.rows(name, task, length, decoder)]
            return over_seeds(gains, -most, most)

        top = statistics.fmean(100 * x["top_8"] for x in study.rows(name, "facts:salience", length))
        return [
            *(f"`{name}`", f"`{decoder}`", TIMES[LENGTHS.index(length)]),
            text(study.score(name, "facts:salience", length), 2),
            f"{top:.0f}",
            text(gain("facts:salience", 1), 2),
            text(gain("facts", 100)),
        ]

    header = [
        "",
        "Decoder",
        "Length",
        "Salience",
        "In the top 8, %",
        "PCD's gain in salience",
        "in recall",
    ]
    for length in LENGTHS[:3]:
        by_seed = np.round(scores(study.rows("rope", "facts:salience", length)), 2)
        print(f"rope, salience at {length} by seed: {by_seed}")
    cases = (("rope", "pcd"), ("rope", "pcd:ratio=0.01"), (QDECAY, "pcd"))
    table("PCD", header, (row_of(*case, n) for case in cases for n in LENGTHS[:3]))


def defaults(folder: Path) -> None:
    def row_of(group: Group) -> list[str]:
        recall = (statistics.fmean(scores(run.results.values())) for run in group.runs)
        gates = (gate_at_500(folder / run.name) for run in group.runs)
        return [
            group.label,
            ", ".join(f"{x:.0f}" for x in recall),
            ", ".join(f"{x:.1f}" for x in gates),
        ]

    table("Defaults", ["", "Recall", "Mean g at step 500"], map(row_of, load_groups([folder])))


def gate_at_500(run: Path) -> float:
    return statistics.fmean(x for key, x in read_metrics(run)[499].items() if key.endswith("/mean"))


def draw(study: Study, path: Path) -> None:
    series = []
    for colour, name in enumerate(MAIN):
        seeds = {n: scores(study.rows(name, "facts", n)) for n in LENGTHS}
        means = {n: statistics.fmean(values) for n, values in seeds.items()}
        series.append(
            Line(name, means, colour, band={n: (min(x), max(x)) for n, x in seeds.items()})
        )
    series.append(Line("a guess", dict.fromkeys(LENGTHS, 12.5), colour=7, dash=1))
    with matplotlib.rc_context(STYLE):
        figure = lines(series, "length in tokens", "recall, %", lengths=True, marks=LENGTHS[:1])
        figure.suptitle("Recall of unseen facts: the mean and the range of three seeds")
        figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="of `pretrain sweep study`")
    parser.add_argument("--figure", type=Path, help="a .png, .svg or .pdf file")
    options = parser.parse_args()
    study = Study(options.folder)
    recall_and_perplexity(study)
    inside(study)
    decoding(study)
    if (tuning := options.folder.with_name("study-defaults")).exists():
        defaults(tuning)
    if options.figure:
        draw(study, options.figure)


if __name__ == "__main__":
    main()
