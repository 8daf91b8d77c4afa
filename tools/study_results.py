"""Print the tables of docs/results.md, and draw its figure, from the study's runs.

python tools/study_results.py runs/study --figure docs/study.png
"""

import argparse
import functools
import math
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np

from pretrain.evaluation.intervals import Estimate, mean, over_seeds
from pretrain.evaluation.store import RESULTS, SAMPLES, read_settings
from pretrain.evaluation.summary import gain_by_sample
from pretrain.report.figures import STYLE, Line, lines, tokens
from pretrain.report.runs import Group, load_groups
from pretrain.report.seeds import mean_gain, mean_score
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import Row, read_rows

LENGTHS = (128, 256, 512, 1024, 2048)
SEEDS = 3
FAR, FARTHEST = 16_384, 65_536
QDECAY, GAPE = "alibi+qdecay", "p-rope+gape"
YARN, HYBRID, RETROFIT = "`rope` with YaRN", "the 3:1 hybrid", "`rope`, then GAPE"
MAIN = ("rope", YARN, "nope", HYBRID, "alibi", "fox", QDECAY, "fox+qdecay", GAPE, RETROFIT)
ONE_SEED = ("p-rope", "rope+gape", "nope+gape")
GATES = tuple(f"{QDECAY},qdecay.{x}" for x in ("gate=softplus", "gate=sigmoid", "floor=1"))
DRAWN = ("rope", YARN, HYBRID, "alibi", QDECAY, GAPE)
_NO_DOCUMENTS = (
    "some perplexities are of format version 2 or older, so their intervals take each passage "
    "for a document of its own; evaluate them again"
)


class Case(NamedTuple):
    """One figure of one model, over its seeds."""

    name: str
    task: str
    length: int
    scaled: bool = False
    floor: float | None = None
    decoder: str = "greedy"


class Study:
    def __init__(self, folder: Path) -> None:
        self.folders: dict[str, list[Path]] = defaultdict(list)
        self._samples: dict[Case, dict[Path, dict[int, Row]]] = defaultdict(dict)
        self._results: dict[Case, dict[Path, Row]] = defaultdict(dict)
        for run in sorted(folder.glob("*=*/")):
            name = run.name.removeprefix("encoding=").partition(",seed=")[0]
            name = {"layers": HYBRID, "init_from": RETROFIT}.get(name.partition("=")[0], name)
            self.folders[name].append(run)
            for results in sorted(run.glob(f"evaluation-*/{RESULTS}")):
                self._read(name, run, results.parent)

    def _read(self, name: str, run: Path, out: Path) -> None:
        settings = read_settings(out)
        name = YARN if settings["rope_scaling"] else name
        changes = (bool(settings["length_scale"]), settings["gate_floor"])

        def case_of(row: Row) -> Case:
            return Case(name, row["task"], row["length"], *changes, row["decoder"])

        for row in read_rows(out / RESULTS):
            first = self._results[case_of(row)].setdefault(run, row)
            if not math.isclose(first["score"], row["score"], rel_tol=1e-4):
                sys.exit(f"{run} has two scores for {case_of(row)}. Move {out} or the other away.")
        for row in read_rows(out / SAMPLES):  # one that two evaluations have is the same in both
            if row["task"] == "perplexity" and "document" not in row:
                warnings.warn(_NO_DOCUMENTS, stacklevel=1)
                row["document"] = row["index"]
            self._samples[case_of(row)].setdefault(run, {})[row["index"]] = row | {"prompt": ""}

    def rows(self, case: Case) -> list[Row]:
        """A result for each seed, or none if the study does not measure this."""
        rows = list(self._results[case].values())
        if len(rows) not in (0, 1 if case.name in ONE_SEED else SEEDS):
            sys.exit(f"{case} has {len(rows)} seeds. Let `pretrain sweep study` finish.")
        return rows

    def samples(self, case: Case) -> list[list[Row]]:
        """For each seed, in the order of their indexes."""
        return [[rows[n] for n in sorted(rows)] for rows in self._samples[case].values()]

    def score(self, case: Case) -> Estimate | None:
        rows = self.rows(case)
        return mean_score(case.task, rows) if rows else None

    def difference(self, first: Case, second: Case) -> Estimate | None:
        """The first less the second, paired by seed and by sample. For perplexity, their ratio."""
        if not (self.rows(first) and self.rows(second)):
            return None
        pairs = zip(self.samples(first), self.samples(second), strict=True)
        gains = [gain_by_sample(first.task, list(zip(x, y, strict=True))) for x, y in pairs]
        return mean_gain(first.task, gains)


def shown(name: str) -> str:
    encoding, _, option = name.partition(",qdecay.")
    return name if " " in name else f"`{encoding}`{option and ', '}{option}"


def headings(columns: Iterable[tuple[int, bool]]) -> list[str]:
    return ["", *(tokens(length) + ", with the scale" * scaled for length, scaled in columns)]


def scores(rows: Iterable[Row]) -> list[float]:
    return [row["score"] for row in rows]


def text(estimate: Estimate | None, digits: int = 0) -> str:
    if estimate is None:
        return ""
    score, low, high = (x is not None and f"{round(x, digits) + 0:.{digits}f}" for x in estimate)
    return (f"{score} [{low}, {high}]" if low else f"{score}").replace("-", "−")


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


def recall(study: Study) -> None:
    for scaled in (False, True):
        title = f"Recall, {'with' if scaled else 'without'} the length scale"
        lengths = (*LENGTHS[::2], FAR, FARTHEST)[: 4 + scaled]
        own = {name: Case(name, "facts", 0, scaled) for name in MAIN}
        by_length(title, {shown(name): [case] for name, case in own.items()}, study.score, lengths)
        cases = {shown(x): [own[QDECAY], case] for x, case in own.items() if x != QDECAY}
        by_length(f"{title}: {QDECAY}'s lead", cases, study.difference, (*LENGTHS, *lengths[3:]))

    columns = [(LENGTHS[0], False), *((n, x) for x in (False, True) for n in (LENGTHS[-1], FAR))]

    def row_of(name: str) -> list[str]:
        return [
            shown(name),
            *(text(study.score(Case(name, "facts_multikey", *x))) for x in columns),
        ]

    table("With distractors", headings(columns), map(row_of, MAIN))


def ablations(study: Study) -> None:
    plain = {x: Case(x, "facts", 0) for x in (QDECAY, *GATES, *ONE_SEED, "rope", RETROFIT)}
    floor = {f"`{QDECAY}`, floor=1 in evaluation only": plain[QDECAY]._replace(floor=1)}
    others = {shown(x): plain[x] for x in (QDECAY, *GATES, *ONE_SEED)} | floor
    columns = [*((n, False) for n in LENGTHS), (LENGTHS[-1], True)]

    def row_of(label: str) -> list[str]:
        cases = (others[label]._replace(length=n, scaled=scaled) for n, scaled in columns)
        return [label, *(text(study.score(case)) for case in cases)]

    table("Ablations", headings(columns), map(row_of, others))
    changed = {shown(x): plain[x] for x in GATES} | floor
    gains = {f"{QDECAY} − {label}": [plain[QDECAY], x] for label, x in changed.items()}
    gains["retrofit − rope"] = [plain[RETROFIT], plain["rope"]]
    by_length("Differences in recall", gains, study.difference)

    def between(least: float, most: float, case: Case) -> Estimate:
        seeds = (scores(x for x in y if least <= x["depth"] <= most) for y in study.samples(case))
        return over_seeds([mean(values, 0, 100) for values in seeds], 0, 100)

    for place, depths in {"far": (0, 0.2), "near": (0.8, 1)}.items():
        cases = {GAPE: [Case(GAPE, "facts", 0)]}
        by_length(f"{place} facts", cases, functools.partial(between, *depths))


def held_out_text(study: Study) -> None:
    first, last = LENGTHS[::4]

    def row_of(name: str) -> list[str]:
        base = Case(name, "perplexity", first)
        ratios = (
            study.difference(base._replace(length=last, scaled=x), base) for x in (False, True)
        )
        rows = study.rows(Case(name, "perplexity:inside", last))
        pairs = [100 * np.mean(row["pairs"]) for row in rows if "pairs" in row]
        share = text(mean(pairs, 0)) if pairs else ""
        return [shown(name), text(study.score(base), 1), *(text(x, 2) for x in ratios), share]

    header = ["", "Perplexity at 128", "2K over 128", "with the scale", "Pairs computed at 2K, %"]
    table("Held-out text", header, map(row_of, (*MAIN, *GATES, *ONE_SEED)))
    rope = Case("rope", "perplexity", 0)
    ratios = {f"{x} / rope": [rope._replace(name=x), rope] for x in (QDECAY, RETROFIT)}
    by_length("Ratios of perplexity", ratios, study.difference, digits=2)


def gates(study: Study) -> None:
    def show(title: str, values: Iterable[float], least: float = 0, most: float = math.inf) -> None:
        values = list(values)
        print(f"{title}: {text(mean(values, least, most), 2)}, of {np.round(values, 2)}")

    print()
    rows = study.rows(Case(GAPE, "perplexity:inside", LENGTHS[0]))
    show("GAPE, least mean g of a head", (np.min(x["gate"]) for x in rows))
    show("GAPE, greatest", (np.max(x["gate"]) for x in rows))
    for layer in range(2):
        show(f"GAPE, mean g of layer {layer}", (np.mean(x["gate"][layer]) for x in rows))
    pairs = ((np.ravel(x["gate"]), np.ravel(x["entropy"])) for x in rows)
    correlations = (statistics.correlation(*pair) for pair in pairs)
    show("GAPE, correlation of g and entropy over heads", correlations, -1, 1)
    rows = study.rows(Case(GAPE, "facts:inside", LENGTHS[-1]))
    show("GAPE, % of keys protected", (100 * np.mean(x["landmarks"]) for x in rows))
    show("GAPE, mean g at step 500", map(gate_at_500, study.folders[GAPE]))
    for task in ("perplexity", "facts"):
        rows = study.rows(Case(QDECAY, f"{task}:inside", LENGTHS[-1]))
        show(f"QDecay, % of queries off, {task}", (100 * np.mean(x["off"]) for x in rows))


def decoding(study: Study) -> None:
    def row_of(name: str, decoder: str, length: int) -> list[str]:
        def gain(task: str) -> Estimate | None:
            greedy = Case(name, task, length)
            return study.difference(greedy._replace(decoder=decoder), greedy)

        salience = Case(name, "facts:salience", length)
        top = statistics.fmean(100 * x["top_8"] for x in study.rows(salience))
        return [
            *(f"`{name}`", f"`{decoder}`", tokens(length)),
            *(text(study.score(salience), 2), f"{top:.0f}"),
            *(text(gain("facts:salience"), 2), text(gain("facts"))),
        ]

    for length in LENGTHS[:3]:
        by_seed = np.round(scores(study.rows(Case("rope", "facts:salience", length))), 2)
        print(f"rope, salience at {length} by seed: {by_seed}")
    header = ["", "Decoder", "Length", "Salience", "In the top 8, %"]
    header += ["PCD's gain in salience", "in recall"]
    cases = (("rope", "pcd:ratio=1e-4"), ("rope", "pcd:ratio=0.01"), (QDECAY, "pcd"))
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
    lengths, series = (*LENGTHS, FAR, FARTHEST), []
    for colour, name in enumerate(DRAWN):
        found = {n: scores(study.rows(Case(name, "facts", n, scaled=True))) for n in lengths}
        seeds = {n: values for n, values in found.items() if values}
        means = {n: statistics.fmean(values) for n, values in seeds.items()}
        band = {n: (min(x), max(x)) for n, x in seeds.items()}
        series.append(Line(name.replace("`", ""), means, colour, band=band))
    series.append(Line("a guess", dict.fromkeys(lengths, 12.5), colour=7, dash=1))
    with matplotlib.rc_context(STYLE):
        figure = lines(series, "length in tokens", "recall, %", marks=LENGTHS[:1])
        figure.suptitle("With the length scale: mean and range of three seeds")
        figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="of `pretrain sweep study`")
    parser.add_argument("--figure", type=Path, help="a .png, .svg or .pdf file")
    options = parser.parse_args()
    study = Study(options.folder)
    if missing := [x for x in (*MAIN, *GATES, *ONE_SEED) if x != YARN and x not in study.folders]:
        parser.error(f"{options.folder} has no run of {missing[0]}. Run `pretrain sweep study`.")
    recall(study)
    ablations(study)
    held_out_text(study)
    gates(study)
    decoding(study)
    if (tuning := options.folder.with_name("study-defaults")).exists():
        defaults(tuning)
    if options.figure:
        draw(study, options.figure)


if __name__ == "__main__":
    main()
