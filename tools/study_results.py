"""Print the tables of docs/results.md, and draw its figure, from the study's runs.

python tools/study_results.py runs/study --figure docs/study.png
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pretrain.evaluation.intervals import Estimate, mean
from pretrain.evaluation.store import RESULTS, SAMPLES, read_settings
from pretrain.evaluation.summary import gain_by_sample
from pretrain.report.figures import STYLE, tokens
from pretrain.report.runs import Group, load_groups
from pretrain.report.seeds import mean_gain, mean_score
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import Row, read_rows

LENGTHS, FAR = (128, 256, 512, 1024, 2048), (16_384, 65_536)
OURS, YARN, GAPE, HYBRID = "QDecay, our recipe", "RoPE with YaRN", "GAPE", "hybrid"
PLAIN, SIGMOID, RETROFIT = "QDecay", "QDecay, sigmoid gate", "RoPE, then GAPE"
UNROTATED = "GAPE on NoPE"
MAIN = (OURS, YARN, "NoPE", HYBRID, "FoX", GAPE, "RoPE", UNROTATED)
# The folders' names, up to the seed.
NAMES = {
    "encoding=alibi+qdecay,reach_penalty=0.3,qdecay.cutoff=12": OURS,
    "encoding=alibi+qdecay,qdecay.cutoff=12": "no penalty",
    "encoding=alibi+qdecay,reach_penalty=0.3,qdecay.cutoff=0": "no cutoff",
    "encoding=alibi+qdecay": PLAIN,
    "encoding=alibi+qdecay,qdecay.gate=sigmoid": SIGMOID,
    "encoding=alibi": "ALiBi",
    "encoding=rope": "RoPE",
    "encoding=nope": "NoPE",
    "encoding=fox": "FoX",
    "encoding=p-rope+gape": GAPE,
    "encoding=nope+gape": UNROTATED,
    "layer_encodings=*": HYBRID,
    "init_from=*": RETROFIT,
}
# The share of pairs that their masks leave at 64K. The hybrid's second layer has a window of 32.
UNDECAYED = {"RoPE": 1, YARN: 1, "NoPE": 1, HYBRID: (1 + 2 * 32 / FAR[-1]) / 2}


class Case(NamedTuple):
    """One figure of one model, over its seeds."""

    name: str
    task: str = "lookup"
    length: int = FAR[-1]
    scaled: bool = True
    floor: float | None = None
    decoder: str = "greedy"


class Study:
    def __init__(self, folder: Path) -> None:
        self.runs = {name: sorted(folder.glob(f"{key},seed=*/")) for key, name in NAMES.items()}
        self._samples: dict[Case, dict[str, dict[int, Row]]] = defaultdict(dict)
        self._results: dict[Case, dict[str, Row]] = defaultdict(dict)
        for name, runs in self.runs.items():
            for results in (x for run in runs for x in run.glob(f"evaluation-*/{RESULTS}")):
                self._read(name, results.parent)

    def _read(self, name: str, out: Path) -> None:
        settings, seed = read_settings(out), out.parent.name.rpartition("=")[2]
        name = YARN if settings["rope_scaling"] else name
        changes = settings["length_scale"] != "none", settings["gate_floor"]

        def case_of(row: Row) -> Case:
            return Case(name, row["task"], row["length"], *changes, row["decoder"])

        for row in read_rows(out / RESULTS):
            if self._results[case_of(row)].setdefault(seed, row) is not row:
                sys.exit(f"two folders have {case_of(row)}. Move {out} or the other away.")
        for row in read_rows(out / SAMPLES):
            self._samples[case_of(row)].setdefault(seed, {})[row["index"]] = row | {"prompt": ""}

    def rows(self, case: Case) -> list[Row]:
        """A result for each seed, or none if the study does not measure this."""
        if len(rows := list(self._results[case].values())) not in (0, 3, 5):
            sys.exit(f"{case} has {len(rows)} seeds. Let `pretrain sweep study` finish.")
        return rows

    def score(self, case: Case) -> Estimate | None:
        return mean_score(case.task, rows) if (rows := self.rows(case)) else None

    def difference(self, first: Case, second: Case) -> Estimate | None:
        """The first less the second, paired by seed and by sample. For perplexity, their ratio."""
        ours, theirs = self._samples[first], self._samples[second]
        pairs = ([(x, theirs[s][n]) for n, x in ours[s].items()] for s in ours.keys() & theirs)
        gains = [gain_by_sample(first.task, seed) for seed in pairs]
        return mean_gain(first.task, gains) if gains else None

    def between(self, case: Case, least: float, most: float) -> Estimate:
        """The score on the questions whose pairs lie between two depths, over the seeds."""

        def score(samples: dict[int, Row]) -> float:
            asked = (y for x in samples.values() for y in zip(x["depths"], x["right"], strict=True))
            return 100 * statistics.fmean(right for at, right in asked if least <= at <= most)

        return mean(list(map(score, self._samples[case].values())), 0, 100)

    def pairs(self, case: Case) -> list[float]:
        """The per cent of pairs that each seed computes, over all layers and tokens."""
        if case.name in UNDECAYED:
            return [100 * UNDECAYED[case.name]] * len(self.rows(case))
        return [100 * np.mean(x["pairs"]) for x in self.rows(case._replace(task="lookup:inside"))]


def scores(rows: Iterable[Row]) -> list[float]:
    return [row["score"] for row in rows]


def text(estimate: Estimate | None, digits: int = 0) -> str:
    if estimate is None:
        return ""
    score, low, high = (x is not None and f"{round(x, digits) + 0:.{digits}f}" for x in estimate)
    return (f"{score} [{low}, {high}]" if low else f"{score}").replace("-", "−")


def listed(values: Iterable[float], digits: int = 0) -> str:
    return ", ".join(f"{x:.{digits}f}" for x in values)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def by_length(
    title: str,
    cases: dict[str, Sequence[Case]],
    cell: Callable[..., Estimate | None],
    lengths: Sequence[int] = LENGTHS,
    digits: int = 0,
) -> None:
    """`cell` takes a row's cases, at each length in turn."""

    def row_of(label: str) -> list[str]:
        at = ([x._replace(length=n) for x in cases[label]] for n in lengths)
        return [label, *(text(cell(*arguments), digits) for arguments in at)]

    table(title, ["", *map(tokens, lengths)], map(row_of, cases))


def with_the_scale(study: Study) -> None:
    cases = {x: Case(x) for x in (*MAIN, "ALiBi", "no penalty", "no cutoff", PLAIN, SIGMOID)}
    cases["no length scale"] = Case(OURS, scaled=False)
    lengths, ends = (*LENGTHS[::4], *FAR), LENGTHS[::4]

    def row_of(label: str) -> list[str]:
        case = cases[label]
        return [
            label,
            *(text(study.score(case._replace(length=n))) for n in lengths),
            *(listed(scores(study.rows(case))), listed(study.pairs(case), 1)),
            *(text(study.score(case._replace(task="perplexity", length=n)), 1) for n in ends),
        ]

    header = ["", *map(tokens, lengths), "64K by seed", "Pairs at 64K, %"]
    table("Lookup", [*header, "Perplexity at 128", "at 2K"], map(row_of, cases))
    leads = {label: [cases[OURS], case] for label, case in list(cases.items())[1:]}
    by_length("Our recipe's lead", leads, study.difference, lengths)
    ratios = {x: [y._replace(task="perplexity") for y in pair] for x, pair in leads.items()}
    by_length("Our recipe's perplexity over theirs", ratios, study.difference, ends, 2)


def as_in_the_papers(study: Study) -> None:
    names = (PLAIN, "ALiBi", GAPE, UNROTATED, "RoPE", YARN, RETROFIT)
    cases = {x: Case(x, scaled=False) for x in names}
    by_length("Lookup, with no scale", {x: [y] for x, y in cases.items()}, study.score)
    gains = {f"{PLAIN} − {x}": [cases[PLAIN], cases[x]] for x in ("ALiBi", "RoPE", YARN)}
    gains[f"{RETROFIT} − RoPE"] = [cases[RETROFIT], cases["RoPE"]]
    gains[f"scaled: {PLAIN} − its floor"] = [Case(PLAIN), Case(PLAIN, floor=1)]
    gains[f"scaled: {PLAIN} − sigmoid"] = [Case(PLAIN), Case(SIGMOID)]
    for ratio in ("1e-4", "0.01"):
        pcd = cases["RoPE"]._replace(decoder=f"pcd:ratio={ratio}")
        gains[f"{pcd.decoder} − greedy"] = [pcd, cases["RoPE"]]
    by_length("Differences in lookup", gains, study.difference)
    depths = {"first fifth": (0, 0.2), "last fifth": (0.8, 1)}
    for place, ends in depths.items():
        by_length(
            place,
            {x: [cases[x]] for x in (GAPE, UNROTATED)},
            lambda x, ends=ends: study.between(x, *ends),
        )

    texts = {name: case._replace(task="perplexity") for name, case in cases.items()}
    by_length(
        "Perplexity over its own at 128",
        {name: [case] for name, case in texts.items()},
        lambda case: study.difference(case, case._replace(length=LENGTHS[0])),
        LENGTHS[1:],
        2,
    )
    ratios = {f"{x} / RoPE": [texts[x], texts["RoPE"]] for x in (PLAIN, RETROFIT)}
    by_length("Ratios of perplexity", ratios, study.difference, digits=2)


def gapes_gates(study: Study) -> None:
    rows = study.rows(Case(GAPE, "lookup:inside", LENGTHS[0]))
    pairs = ((np.ravel(x["gate"]), np.ravel(x["entropy"])) for x in rows)
    by_seed = {
        "least mean g of a head": (np.min(x["gate"]) for x in rows),
        "greatest": (np.max(x["gate"]) for x in rows),
        "correlation of g and entropy over heads": (statistics.correlation(*x) for x in pairs),
        "% of keys protected": (100 * np.mean(x["landmarks"]) for x in rows),
        "mean g at step 500": map(gate_at_500, study.runs[GAPE]),
    }
    table("GAPE's gates", ["", "By seed"], ([x, listed(y, 2)] for x, y in by_seed.items()))


def defaults(folder: Path) -> None:
    def row_of(group: Group) -> list[str]:
        recall = (statistics.fmean(scores(run.results.values())) for run in group.runs)
        gates = (gate_at_500(folder / run.name) for run in group.runs)
        return [group.name, listed(recall), listed(gates, 1)]

    table("Defaults", ["", "Recall", "Mean g at step 500"], map(row_of, load_groups([folder])))


def gate_at_500(run: Path) -> float:
    return statistics.fmean(x for key, x in read_metrics(run)[499].items() if key.endswith("/mean"))


def draw(study: Study) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    cost, quality = figure.subplots(1, 2, sharey=True)
    for name, marker in zip(MAIN, "os^Dv<X>", strict=True):
        recall = scores(study.rows(Case(name)))
        perplexity = scores(study.rows(Case(name, "perplexity", LENGTHS[-1])))
        cost.scatter(study.pairs(Case(name)), recall, marker=marker, alpha=0.7, label=name)
        quality.scatter(perplexity, recall, marker=marker, alpha=0.7)
    for axes in (cost, quality):
        chance = axes.axhline(study.rows(Case(OURS))[0]["chance"], color="black", lw=1, ls="--")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    chance.set_label("chance")
    quality.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    quality.minorticks_off()
    cost.set(xlabel="attention's pairs computed at 64K, %", ylabel="lookups right at 64K, %")
    quality.set(xlabel="perplexity at 2K")
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle("Trained at 128 tokens. Each mark is a seed, and the top left is best.")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="of `pretrain sweep study`")
    parser.add_argument("--figure", type=Path, help="a .png, .svg or .pdf file")
    options = parser.parse_args()
    study = Study(options.folder)
    if missing := [name for name, runs in study.runs.items() if not runs]:
        parser.error(f"{options.folder} has no run of {missing[0]}. Run `pretrain sweep study`.")
    with_the_scale(study)
    as_in_the_papers(study)
    gapes_gates(study)
    if (tuning := options.folder.with_name("study-defaults")).exists():
        defaults(tuning)
    if options.figure:
        with matplotlib.rc_context(STYLE):
            draw(study).savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
