import argparse
import shlex
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.notices import plain_warnings
from pretrain.runs.evaluations import COST
from pretrain.tables import aligned

if TYPE_CHECKING:
    from pretrain.pipeline.demo import DemoRun

_RECALL, _PAIRS = "Lookups right, %", "Pairs computed, %"
_TITLES = {"lookup": _RECALL, "perplexity": "Perplexity"}
_NOTES = {
    _RECALL: "A lookup asks for the value of one of 32 keys, hidden in filler. A guess gets 4.",
    _PAIRS: "Pairs are of queries and keys, in whole tiles. A decay skips those that have faded.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="default: runs/demo")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="of the preset `demo`")


def run(options: argparse.Namespace) -> None:
    with plain_warnings():
        from pretrain.pipeline.demo import run_demo, text_losses

        runs = run_demo(options.out, options.overrides)
    if losses := text_losses(runs[0].config):
        loss, entropy = (f"{x:.2f}" for x in losses)
        print(f"\nOn text alone, the validation loss is {loss}; the unigram entropy is {entropy}.")
    print("", *_table(runs), *_speed_up(runs), sep="\n")
    print(f"\nThe report has the curves and the intervals: {options.out}/report.html\n\nNext:")
    for command in _next_commands(runs[0]):
        print(" ", shlex.join(command))


def _table(runs: "list[DemoRun]") -> Iterator[str]:
    from pretrain.pipeline.demo import name_of

    cells: dict[str, dict[str, dict[int | None, float]]] = {x: {} for x in _TITLES.values()}
    for config, _, results in runs:
        for row in (x for x in results if x["score"] is not None):
            task: str = row["task"]
            title, score = _TITLES.get(task, task), row["score"]
            if task.endswith("inside"):
                if "pairs" not in row:
                    continue
                title, score = _PAIRS, 100 * statistics.fmean(map(statistics.fmean, row["pairs"]))
            name = name_of(config) + f" with {row['rope_scaling']}" * bool(row["rope_scaling"])
            name += f", {row['decoder']}" * (row["decoder"] != "greedy")
            cells.setdefault(title, {}).setdefault(name, {})[row["length"]] = score
    found = {n for by_name in cells.values() for scores in by_name.values() for n in scores}
    lengths = sorted(found, key=lambda n: n or 0)
    lines = [["Tokens", "", *(f"{n:,}" if n else "" for n in lengths)]]
    for title, by_name in cells.items():
        for number, (name, scores) in enumerate(by_name.items()):
            texts = (_figure(title, scores[n]) if n in scores else "-" for n in lengths)
            lines.append(["" if number else title, name, *texts])
    first = runs[0].config
    scale = first.evaluation.length_scale or first.model.length_scale
    how = "" if scale == "none" else f", with the length scale `{scale}`"
    yield f"Trained on {first.train.seq_len:,} tokens at a time. Tested at these lengths{how}:\n"
    yield from aligned(lines)
    yield ""
    if any("-" in line for line in lines):
        yield "A dash was not measured."
    yield from (note for title, note in _NOTES.items() if cells.get(title))


def _speed_up(runs: "list[DemoRun]") -> Iterator[str]:
    """Compare the two models' times on the longest lookups."""
    from pretrain.pipeline.demo import name_of

    def seconds(run: "DemoRun") -> dict[int, float]:
        timed = (x for x in run.results if x["task"] == "lookup" and "seconds" in x.get(COST, {}))
        plain = (x for x in timed if x["decoder"] == "greedy" and not x["rope_scaling"])
        return {x["length"]: x[COST]["seconds"] / x["samples"] for x in plain}

    ours, dense = seconds(runs[0]), seconds(runs[-1])
    if len(runs) > 1 and (n := max(ours.keys() & dense, default=0)):
        yield (
            f"\nAt {n:,} tokens a sample took {name_of(runs[0].config)} {ours[n]:.3g} s, and rope "
            f"{dense[n]:.3g} s: a speed-up of {dense[n] / ours[n]:.1f}×, for the whole model."
        )


def _figure(title: str, score: float) -> str:
    if title == _PAIRS and score < 10:
        return f"{score:.1f}"
    return f"{score:.0f}" if title in _NOTES or score >= 100 else f"{score:.3g}"


def _next_commands(run: "DemoRun") -> Iterator[list[str]]:
    from pretrain.tracking import tracking_uri

    config, model, _ = run
    activate = Path(sys.prefix, "bin", "activate")
    if activate.exists() and shutil.which("pretrain") != str(activate.with_name("pretrain")):
        yield ["source", str(activate)]
    if config.tracking.uri is None:
        yield ["mlflow", "ui", "--backend-store-uri", tracking_uri(config)]
    yield ["pretrain", "generate", str(model), "--prompt", "import "]
    text = config.data.sources["text"].path
    yield ["pretrain", "train", "tiny", f"data.path={text}", "model.encoding=rope+gape"]
    yield ["pretrain", "prepare", "YOUR_TEXT", "--out", "data/mine"]
