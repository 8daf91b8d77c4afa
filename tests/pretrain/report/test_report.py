"""Real runs, evaluated, reported, and opened in a real browser."""

import csv
import html
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.stats import ttest_rel

from data_prep.prepare import prepare
from pretrain.cli.main import main
from pretrain.config.run import experiment_settings
from pretrain.report import cells
from pretrain.report.columns import SettingColumns
from pretrain.report.entries import Entry
from pretrain.report.history import Key, history_of, read_results
from pretrain.report.names import names_of
from pretrain.report.page import Page
from pretrain.report.paired import Baseline, _plainness
from pretrain.report.report import choose_baseline
from pretrain.report.runs import Group, RunResults, load_groups
from pretrain.runs.evaluations import Variant, variant
from pretrain.runs.folder import read_record, write_record
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import read_rows, replace_rows
from tests.pretrain.small_runs import in_layout, metrics_of, small_config
from tests.pretrain.steering import Run
from tests.ranks import on_ranks

HOSTILE = "=1+1 <img src=x onerror=document.title='hacked'> $x^$ _a"
KEY = Key("perplexity", 320)
YARN = {"rope_scaling": "yarn", "rope_factor": 4.0}
SCRIPT = "</span></div><script>document.title='hacked'</script> "


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    lines = (json.dumps({"text": f"{n} {SCRIPT * 8}"}) + "\n" for n in range(60))
    (folder / "raw.jsonl").write_text("".join(lines))
    data = prepare([folder / "raw.jsonl"], folder / "data", validation_share=0.2).path
    runs = {
        "encoding=alibi+qdecay,seed=0": ["seed=0"],
        "encoding=alibi+qdecay,seed=1": ["seed=1"],
        HOSTILE: ["model.encoding=rope+gape"],
        "never evaluated": ["model.encoding=rope"],
    }
    in_layout(metrics_of, [small_config(data, folder / "sweep" / x, *y) for x, y in runs.items()])
    tasks = "--task=perplexity,needle,needle:likelihood,perplexity:inside,inside,salience"
    for number, name in enumerate(list(runs)[:3]):
        line = ["eval", f"{folder}/sweep/{name}", tasks, "--samples=3", "--skip-impossible"]
        assert main([*line, f"--out={folder}/{number}"]) == 0
    line = ["report", f"{folder}/sweep", f"{folder}/0", f"{HOSTILE}={folder}/sweep/{HOSTILE}"]
    line += [f"--baseline={folder}/sweep/{HOSTILE}"]
    assert main([*line, f"--out={folder}/report.html"]) == 0
    return folder


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def score_text(group, key):
    return cells.score_text(Entry(group, (key.variant,)), key)


def difference_text(baseline, group, key, keys):
    return cells.difference_text(baseline, Entry(group, (key.variant,)), key, keys)


def sections(path):
    return re.findall("<h2[^>]*>(.*?)</h2>", path.read_text())


@pytest.mark.quick
def test_seeds_are_averaged_and_what_is_missing_is_not_zero(sweep):
    rows = {
        (x["run"], x["task"], x["length"]): x for x in table(sweep / "report-files/results.csv")
    }
    seeds = [
        next(
            x["score"]
            for x in read_rows(sweep / n / "results.jsonl")
            if (x["task"], x["length"]) == ("perplexity", 320)
        )
        for n in "01"
    ]
    averaged = rows["alibi+qdecay", "perplexity", "320"]
    assert (float(averaged["score"]), averaged["seeds"]) == (pytest.approx(sum(seeds) / 2), "2")
    assert (averaged["step"], averaged["model.encoding"]) == ("3", "alibi+qdecay")
    assert "rope" not in {run for run, _, _ in rows}  # which was never evaluated
    assert rows[f"'{HOSTILE}", "perplexity", "640"]["score"] == ""
    assert (
        "Missing: perplexity needs a document of 640 tokens" in (sweep / "report.html").read_text()
    )
    assert {"perplexity.pdf", "needle-by-depth.png", "gates.csv"} < {
        x.name for x in sweep.glob("report-files/*")
    }


def test_costs_are_shown_and_never_set_a_result_apart(sweep, tmp_path):
    rows = {tuple(x.values())[:3]: x for x in table(sweep / "report-files/results.csv")}
    place = KEY.task, KEY.length
    results = (read_rows(sweep / n / "results.jsonl") for n in "01")
    costs = [x["cost"] for own in results for x in own if (x["task"], x["length"]) == place]
    means = {name: (costs[0][name] + costs[1][name]) / 2 for name in costs[0]}
    row, page = rows["alibi+qdecay", "perplexity", "320"], sweep / "report.html"
    assert {x: float(row[x]) for x in ("seconds", "memory_gb", "pairs")} == pytest.approx(means)
    assert f">{means['pairs']:.1%}<" in page.read_text()
    assert rows["alibi+qdecay", "perplexity", "640"]["seconds"] == ""

    again = shutil.copytree(sweep / "0", tmp_path / "again")
    rewrite(again / "results.jsonl", cost={"seconds": 1e6})
    (group,) = load_groups([sweep / "sweep/encoding=alibi+qdecay,seed=0", again, sweep / "0"])
    assert len(group.runs) == 1


def test_it_opens_on_the_comparison_and_has_no_empty_section(sweep, tmp_path, capsys):
    assert sections(sweep / "report.html") == [
        *("Comparison", "Recall", "Perplexity", "Salience", "Costs", "Training"),
        *("Gates over training", "Inside attention", "Runs and speed"),
    ]
    names = {Path(x["folder"]).name: x["run"] for x in table(sweep / "report-files/names.csv")}
    assert (names["never evaluated"], names[HOSTILE]) == ("rope", f"'{HOSTILE}")
    for path in sweep.glob("report-files/*.csv"):
        assert {(x["run"], x["model.encoding"]) for x in table(path)} <= {
            *(("rope", "rope"), ("alibi+qdecay", "alibi+qdecay"), (f"'{HOSTILE}", "rope+gape"))
        }
    assert "Not evaluated yet: rope." in (sweep / "report.html").read_text()
    line = ["report", f"{sweep}/sweep/never evaluated", f"--out={tmp_path}/one.html"]
    assert main(line) == 0
    assert sections(tmp_path / "one.html") == ["Summary", "Training", "Runs and speed"]
    assert "missing" not in (tmp_path / "one.html").read_text().partition("</style>")[2]
    assert main([*line, f"--baseline={sweep}/0"]) == 2
    assert "is not among the runs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        {"": "rope"},
        {"train.lr=0.1": "lr=0.1", "train.lr=0.2": "lr=0.2"},
        {"": "rope", "model.length_scale=length": "length_scale=length"},
        {
            "seed=3": "rope",
            "model.encoding=rope+gape": "rope+gape",
            "model.encoding=alibi+qdecay model.length_scale=reach": (
                "alibi+qdecay, length_scale=reach"
            ),
            "model.encoding=alibi+qdecay": "alibi+qdecay",
            "model.encoding=p-rope train.lr=1": "p-rope, lr=1.0",
            "model.layer_encodings=[rope,nope]": "rope,nope",
        },
        {
            "": "rope",
            "model.encoding=alibi": "alibi",
            "model.encoding=rope+gape model.gape.strength=3": "rope+gape, gape.strength=3.0",
        },
        {"data.path=/a/web": "data.path=web", "data.path=/a/code": "data.path=code"},
        {"data.path=/a/web": "data.path=a/web", "data.path=/b/web": "data.path=b/web"},
        {"data.inputs=[/a/x,/a/y]": "data.inputs=[x,y]", "data.inputs=/a/z": "data.inputs=[z]"},
    ],
)
def test_runs_are_named_by_what_differs(names):
    plain = ["model.encoding=rope", "model.length_scale=none"]
    configs = (load_config("tiny", [*plain, *x.split()]) for x in names)
    assert names_of([experiment_settings(x.record()) for x in configs]) == list(names.values())


def test_differences_are_paired_by_seed_and_by_sample(sweep, tmp_path):
    ours, theirs = (sweep / "sweep" / x for x in ("encoding=alibi+qdecay,seed=0", HOSTILE))
    key, losses = Key("perplexity", 320), []
    for folder in (sweep / "0", sweep / "2"):
        samples = read_rows(folder / "samples.jsonl")
        losses.append([x["score"] for x in samples if (x["task"], x["length"]) == key[:2]])
    ratio = math.exp(np.mean(losses[0]) - np.mean(losses[1]))

    # Those samples lie outside the runs, and seed 1 has no partner.
    rows = table(sweep / "report-files/differences.csv")
    rows = {(x["task"], x["length"]): x for x in rows if x["run"] == "alibi+qdecay"}
    found = rows["perplexity", "320"]
    assert float(found["difference"]) == pytest.approx(ratio)
    assert (found["low"], found["seeds"], found["paired by"]) == ("", "1", "seed")
    first, second = (read_metrics(run)[-1]["validation_loss"] for run in (ours, theirs))
    assert float(rows["validation_loss", ""]["difference"]) == pytest.approx(first - second)

    runs = [shutil.copytree(x, tmp_path / str(n)) for n, x in enumerate((ours, theirs))]
    for run, name in zip(runs, "02", strict=True):
        shutil.copytree(sweep / name, run / "evaluation")
    group, other = load_groups(runs)
    found = Baseline(other).difference(group, key, key)
    expected = [ratio, *np.exp(ttest_rel(*losses).confidence_interval())]
    assert [found[x] for x in ("score", "low", "high")] == pytest.approx(expected)
    first, second = (np.array([x["loss"] for x in read_metrics(run)]) for run in runs)
    assert Baseline(other).curve(group, "loss").values[0] == pytest.approx(first - second)

    # Other samples, and other batches, make no pairs.
    samples, settings = runs[0] / "evaluation/samples.jsonl", runs[0] / "config.yaml"
    replace_rows(samples, [x | {"prompt": "another"} for x in read_rows(samples)])
    settings.write_text(settings.read_text().replace("global_batch: 4", "global_batch: 8"))
    group, other = load_groups(runs)
    assert Baseline(other).difference(group, key, key) is None
    assert Baseline(other).curve(group, "loss") is None


def two_runs(sweep, folder):
    """Copies of those whose evaluations are `0` and `2`."""
    names = ("encoding=alibi+qdecay,seed=0", HOSTILE)
    return [shutil.copytree(sweep / "sweep" / x, folder / f"r{n}") for n, x in enumerate(names)]


def rewrite(path, **changes):
    replace_rows(path, [row | changes for row in read_rows(path)])


@pytest.mark.parametrize("kind", ["new", "of version 2", "never added to the run"])
def test_an_evaluation_is_part_of_its_run_wherever_it_lies(sweep, tmp_path, kind):
    runs = two_runs(sweep, tmp_path)
    folders = [shutil.copytree(sweep / x, tmp_path / x) for x in "20"]
    if kind == "of version 2":
        for path in (*tmp_path.glob("*/results.jsonl"), *tmp_path.glob("*/evaluations.jsonl")):
            rewrite(path, run=None, format_version=2)
    elif kind != "new":
        (runs[0] / "evaluations.jsonl").unlink()
    group, other = groups = load_groups([*folders, *runs])
    assert [x.runs[0].evaluations for x in groups] == [(folders[1],), (folders[0],)]
    assert choose_baseline(groups, folders[0]) is other
    found = Baseline(other).difference(group, KEY, KEY)
    ours, theirs = (x.estimate(KEY)["score"] for x in groups)
    assert found["score"] == pytest.approx(ours / theirs)
    assert (found["paired_by"], found["low"] < found["high"]) == ("seed and sample", True)

    group, other = load_groups([*runs, folders[1]])
    assert difference_text(Baseline(other), group, KEY, [KEY]).endswith("(not by sample)")
    assert len(load_groups([runs[0], folders[0]])) == 2  # which is of the other run
    group, other = load_groups(folders)
    assert Baseline(other).difference(group, KEY, KEY)["paired_by"] == "sample"


def test_results_that_a_run_cannot_show_keep_a_row_of_their_own(sweep, tmp_path):
    other = shutil.copytree(sweep / "0", tmp_path / "other")
    rows = read_results(other / "results.jsonl")
    replace_rows(other / "results.jsonl", [x | {"basis": "b"} for x in rows if x["task"] == KEY[0]])
    run, rest = load_groups([two_runs(sweep, tmp_path)[0], sweep / "0", other])
    assert run.rows(KEY)[0]["basis"] == "b" != rest.rows(KEY)[0]["basis"]
    assert {key[0] for key in rest.runs[0].results} == {"perplexity"}


def test_a_stale_score_shows_its_step_and_meets_no_other_step(sweep, tmp_path):
    def cells(*paths):
        first, second = load_groups(paths)
        pairs = ((first, second), (second, first))
        differences = [difference_text(Baseline(x), y, KEY, [KEY]) for x, y in pairs]
        return "step 2" in score_text(first, KEY), [x[:1] for x in differences]

    runs, folder = two_runs(sweep, tmp_path), shutil.copytree(sweep / "0", tmp_path / "0")
    rewrite(runs[0] / "evaluations.jsonl", step=2)
    rewrite(folder / "results.jsonl", step=2)
    assert cells(*runs) == cells(folder, sweep / "2") == (True, ["", ""])
    replace_rows(runs[0] / "metrics.jsonl", read_metrics(runs[0])[:2])  # it is still training
    assert cells(*runs) == (True, ["", ""])
    settings = runs[0] / "config.yaml"
    before = settings.read_text()
    settings.write_text(before.replace("  steps: 3\n", "  steps: 2\n"))  # a shorter run, finished
    assert cells(*runs) == (False, ["×", "×"])
    settings.write_text(before)
    rewrite(runs[1] / "evaluations.jsonl", step=2)
    assert cells(*runs) == (True, ["×", "×"])


def add_a_source(folder, first, second):
    keys = ("train.steps=2", "checkpoint.every=1", "data.allow_repeats=true")
    run = Run(None, folder, *keys, f"data.sources.a.path={first}")
    run.train("train.stop_after=1")
    run.train(f"data.sources.b.path={second}", change=True)


def test_perplexity_after_a_source_is_added_is_another_curve(sweep, data, tmp_path):
    run = tmp_path / "run"
    on_ranks(1, add_a_source, run, data, sweep / "data")
    for step in (1, 2):
        line = ["eval", str(run), "--task=perplexity", "--lengths=32", "--samples=2"]
        assert main([*line, f"--step={step}", f"--out={tmp_path}/{step}"]) == 0
    first, second = (
        [x["answers"] for x in read_rows(tmp_path / n / "samples.jsonl")] for n in "12"
    )
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)
    assert list(load_groups([run])[0].runs[0].history) == [2]
    unchanged = shutil.copytree(run, tmp_path / "unchanged")
    record = read_record(unchanged)
    write_record(unchanged, record.model_copy(update={"phases": record.phases[1:]}))
    assert load_groups([run, unchanged])[0].name == "b.weight=0.0 until step 1"
    rewrite(run / "evaluations.jsonl", basis="the first passage's", format_version=2)
    assert list(load_groups([run])[0].runs[0].history) == [2]
    rows = read_results(run / "evaluations.jsonl")
    assert list(history_of(rows, read_record(run).phases[:1])) == [1, 2]


def test_perplexity_on_another_number_of_samples_is_not_on_the_curve():
    row = dict(task=KEY.task, length=KEY.length, decoder="greedy", score=9, low=8, high=10)
    rows = [row | {"step": n, "samples": x} for n, x in enumerate((32, 8, 32), 1)]
    assert list(Group("", [RunResults("", {}, {}, history_of(rows))]).by_step(KEY)) == [1, 3]


def test_an_older_evaluation_never_hides_its_runs_corrected_score(sweep, tmp_path):
    old = shutil.copytree(sweep / "0", tmp_path / "old")
    rewrite(old / "results.jsonl", format_version=2, basis="old", score=1)
    run, rest = load_groups([two_runs(sweep, tmp_path)[0], old])
    assert run.rows(KEY)[0] in read_results(sweep / "0/results.jsonl")
    assert rest.rows(KEY)[0]["score"] == 1


def test_children_of_a_grown_grid_are_averaged(sweep, tmp_path):
    """The grid had one cell at first, so seed 0's folder names no key."""
    parents = {"run": 0, "encoding=alibi+qdecay,seed=1": 1, "other": 1}
    for name, seed in parents.items():
        for folder in (name, f"children/{name}"):
            run = shutil.copytree(next(sweep.glob(f"sweep/*seed={seed}")), tmp_path / folder)
        settings = run / "config.yaml"
        parent = f"init_from: {tmp_path / name}"
        settings.write_text(settings.read_text().replace("init_from: null", parent))
    settings = tmp_path / "other/config.yaml"
    settings.write_text(settings.read_text().replace("global_batch: 4", "global_batch: 8"))
    found = [(x.name, len(x.runs)) for x in load_groups([tmp_path / "children"])]
    assert found == [("from encoding=alibi+qdecay", 2), ("from other", 1)]


def test_the_baselines_scale_is_the_one_that_is_off():
    off = Variant(length_scale="none")
    variants = [Variant(length_scale="length"), off, off._replace(**YARN), Variant("pcd")]
    assert min(variants, key=_plainness) == off


def test_another_run_meets_the_baseline_under_the_same_length_scale():
    def group(*variants):
        results = {Key("facts", 128, x): {"task": "facts", "score": 50} for x in variants}
        return Group("", [RunResults("", {}, {}, {0: results})])

    plain, scaled, other = (Variant(length_scale=x) for x in (None, "reach", "length"))
    rope, ours = group(plain, scaled, scaled._replace(**YARN)), group(plain, scaled, other)
    keys = list(rope.runs[0].results | ours.runs[0].results)

    def against(group, variant):
        return Baseline(rope).key_for(group, Key("facts", 128, variant), keys).variant

    assert [against(ours, x) for x in (plain, scaled, other)] == [plain, scaled, plain]
    assert against(rope, scaled) == plain  # which shows what the scale does


def test_a_variants_label_is_what_stored_metrics_are_named_by():
    row = {"decoder": "greedy", "chat": True, "gate_floor": 0.0, "length_scale": "reach"} | YARN
    row |= {"trained_length": 64, "temperature": 0.5, "top_k": 3, "top_p": None}
    label = "sampled chat floor 0.0 scale reach yarn x4 from 64 temperature 0.5 top-k 3"
    assert str(variant(row)) == label
    assert variant({"decoder": "greedy", "chat": False, "gate_floor": None}) == Variant()


def test_the_baseline_is_rope_unless_that_has_no_scores(sweep, tmp_path):
    runs = [next(sweep.glob("sweep/*seed=0")), sweep / "sweep" / "never evaluated"]
    assert choose_baseline(load_groups(runs), None).runs[0].folder == runs[0]
    runs[1] = shutil.copytree(runs[1], tmp_path / "rope")
    shutil.copy(runs[0] / "evaluations.jsonl", runs[1])
    assert choose_baseline(load_groups(runs), None).name == "rope"


def test_seeds_that_start_from_their_own_runs_are_averaged(sweep, tmp_path):
    for seed in (0, 1):
        run = shutil.copytree(next(sweep.glob(f"sweep/*seed={seed}")), tmp_path / str(seed))
        parent = f"init_from: /grid/encoding=rope,seed={seed}"
        settings = (run / "config.yaml").read_text().replace("init_from: null", parent)
        (run / "config.yaml").write_text(settings)
    found = [(x.name, len(x.runs)) for x in load_groups([tmp_path, *sweep.glob("sweep/*seed=0")])]
    assert found == [("from encoding=rope", 2), ("alibi+qdecay", 1)]


def test_a_seed_that_stopped_early_does_not_cut_the_others_curve_short(sweep, tmp_path):
    runs = [shutil.copytree(x, tmp_path / x.name) for x in sorted(sweep.glob("sweep/*seed=*"))]
    replace_rows(runs[1] / "metrics.jsonl", read_metrics(runs[1])[:1])
    (group,) = load_groups(runs)
    assert group.curve("loss") == {row["step"]: row["loss"] for row in read_metrics(runs[0])}


def test_a_long_curve_is_thinned_to_steps_that_were_trained_and_keeps_its_spikes(sweep, tmp_path):
    run = shutil.copytree(sweep / "sweep" / "never evaluated", tmp_path / "run")
    settings = (run / "config.yaml").read_text().replace("  steps: 3\n", "  steps: 1201\n")
    (run / "config.yaml").write_text(settings)
    rows = [{"step": n, "loss": {500: 9000, 800: None}.get(n, n)} for n in range(1, 1202)]
    for row in rows[499::500]:
        row["validation_loss"] = row["step"]
    for row in rows[-100:]:
        row |= {f"gates/layer_1/head_{n}/off": row["step"] + n for n in range(2)}
        row |= {"pairs/layer_0": 1, "pairs/layer_1": 0.5}
    replace_rows(run / "metrics.jsonl", rows)
    (group,) = load_groups([run])
    assert list(group.curve("loss").items())[-2:] == [(1200, 1199), (1201, 1201)]
    assert (group.curve("loss")[801], group.curve("pairs")[1201]) == (800, 0.75)
    assert group.curve("validation_loss") == {500: 500, 1000: 1000}
    assert group.curve("gates/off")[1200] == 1199.5
    heads = group.full_curve("heads/off")
    assert heads.steps[-2] == 1200
    np.testing.assert_equal(heads.values[0, -2], [[math.nan] * 2, [1199, 1200]])
    extremes = group.full_curve("loss").extremes()
    assert (extremes[500], len(extremes) < 820) == (9000, True)
    assert group.full_curve("validation_loss").extremes() == {}


def test_results_reach_the_runs_own_mlflow_once(sweep, texts, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    run = shutil.copytree(sweep / "sweep" / "encoding=alibi+qdecay,seed=0", tmp_path / "run")
    assert main(["sync", str(run)]) == 0
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{sweep}/another.db")
    line = ["eval", str(run), "--task=needle_far", "--lengths=200", "--samples=2"]
    assert main([*line, f"--out={sweep}/more"]) == main([*line, f"--out={sweep}/anew"]) == 0
    line = ["eval", str(run), "--task=perplexity", "--lengths=100,160", f"--corpus={texts}"]
    assert main([*line, "--samples=2", f"--out={tmp_path}/other"]) == 0
    assert not (sweep / "another.db").exists()

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run}/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("decay-pretrain").experiment_id])
    history = client.get_metric_history(found.info.run_id, "eval/needle_far/greedy/200")
    assert [(x.step, x.value) for x in history] == [(3, 0)]
    cost = next(read_rows(sweep / "more/results.jsonl"))["cost"]
    for name in ("seconds", "memory_gb", "pairs"):
        metric = f"eval_cost/{name}/needle_far/greedy/200"
        history = client.get_metric_history(found.info.run_id, metric)
        assert [(x.step, x.value) for x in history] == [(3, cost[name])]
    name, (_, other) = "eval/perplexity/greedy/160", read_rows(tmp_path / "other" / "results.jsonl")
    assert "eval/perplexity/greedy/100" not in found.data.metrics
    first = next(x for x in read_rows(sweep / "0" / "results.jsonl") if x["task"] == "perplexity")
    assert found.data.metrics[name] == first["score"] != other["score"]
    assert found.data.metrics[f"{name}/{other['basis']}"] == other["score"]


def in_browser(page, size, folder):
    """Open the page, and return its DOM and a screenshot."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    (folder / "alone.html").write_text(page)
    line = [browser, "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]
    line += [f"--user-data-dir={folder}/profile", "--host-resolver-rules=MAP * ~NOTFOUND"]
    line += [f"--window-size={size}", f"--screenshot={folder}/page.png"]
    line += [(folder / "alone.html").as_uri()]
    dom = subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
    return dom, imread(folder / "page.png")


def test_only_a_table_that_scrolls_has_a_shadow_at_its_edge(tmp_path):
    page = Page(tmp_path / "report.html", SettingColumns([]))
    for columns in (2, 40):
        page.table([""] * columns, [["a"] + ["1"] * (columns - 1)] * 4)
    page.write()
    places = (
        "<style>table { position: fixed; left: 0; width: 328px; margin: 0; top: 100px }"
        "table + table { top: 300px }</style>"
    )
    _, image = in_browser(page.path.read_text() + places, "600,600", tmp_path)
    fits, scrolls = (np.median(image[top + 20 : top + 100, 322:328, :3]) for top in (100, 300))
    assert (fits, scrolls < 0.8) == (1, True)


def test_no_pdf_has_a_type_3_font(sweep):
    files = [path.read_bytes() for path in sweep.glob("report-files/*.pdf")]
    assert len(files) > 15
    assert all(b"/FontFile2" in x and b"/Type3" not in x for x in files)


def test_in_a_browser_text_stays_text_and_the_page_stands_alone(sweep, tmp_path):
    # Without its policy, so that the escaping is tested and not the second line of defence.
    page = re.sub('<meta http-equiv="Content-Sec.*', "", (sweep / "report.html").read_text())
    probe = (
        "document.body.dataset.broken = [...document.images].filter(x => !x.naturalWidth).length;"
        "document.querySelectorAll('details').forEach(x => x.open = true);"
        "document.body.style.width = '328px';"  # a phone's, which is below any window's
        "document.body.dataset.overflow = document.body.scrollWidth - document.body.clientWidth"
    )
    page += f"<script>onload = () => {{{probe}}}</script>"
    dom, image = in_browser(page, "1200,2000", tmp_path)
    assert "<title>Long-context report</title>" in dom
    assert 'data-broken="0" data-overflow="0"' in dom
    assert dom.count("<img alt=") > 15
    text = html.unescape(re.sub("<[^>]*>", "", dom))
    assert HOSTILE in text
    assert SCRIPT in text
    assert image.std() > 0.02


def test_what_cannot_be_compared_is_kept_apart(sweep, texts, tmp_path):
    runs = [
        shutil.copytree(path, tmp_path / path.name) for path in sorted(sweep.glob("sweep/*seed=*"))
    ]
    line = [
        "eval",
        str(runs[0]),
        "--task=perplexity",
        "--lengths=64",
        f"--corpus={texts}",
        "--samples=2",
    ]
    assert main([*line, f"--out={tmp_path}/other"]) == 0
    path = runs[1] / "evaluations.jsonl"
    path.write_text(path.read_text().replace('"step": 3', '"step": 2'))
    first, second = load_groups(runs)
    assert [key[1] for key in first.runs[0].results if key[0] == "perplexity"] == [64]
    assert [first.name, second.name] == [f"alibi+qdecay ({run.name})" for run in runs]
