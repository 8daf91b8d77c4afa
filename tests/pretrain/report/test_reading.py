"""What the page and its CSV files tell a reader, on runs whose results the tests choose."""

import html
import re

import pytest
from scipy.stats import ttest_rel

import pretrain
from pretrain.cli.main import main
from pretrain.evaluation.formatting import with_interval
from pretrain.evaluation.intervals import Estimate
from pretrain.report.page import Page
from pretrain.runs.evaluations import EVALUATIONS
from pretrain.runs.folder import open_run_folder
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import append_metrics
from pretrain.runs.rows import append_rows
from tests.pretrain.report.test_report import table

ROPE, ALIBI = "model.encoding=rope", "model.encoding=alibi"


@pytest.fixture(autouse=True)
def figures(tmp_path, monkeypatch):
    """The figures' axes by name. Drawing them would take most of the time."""
    found = {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Page, "figure", lambda _, name, x: found.update({name: x.axes[0]}))
    return found


def new_run(folder, *keys):
    sizes = ["train.seq_len=128", "train.steps=5", "model.length_scale=none"]
    config = load_config("tiny", [f"run_dir={folder}", *sizes, *keys])
    open_run_folder(config, 0)
    append_metrics(config.run_dir, {"step": 5, "loss": 2.0})
    return config.run_dir


def add(run, scores, task="lookup", **more):
    rows = [
        {"task": task, "length": n, "decoder": "greedy", "step": 5, "format_version": 3}
        | {"score": x, "low": x and x - 1, "high": x and x + 1, "samples": 8}
        | ({"chance": 4.2} if task == "lookup" else {})
        | more
        for n, x in scores.items()
    ]
    append_rows(run / EVALUATIONS, rows)


def report(tmp_path, *arguments):
    """The page's text, and its tables, each as a dict of its rows."""
    assert main(["report", *map(str, arguments)]) == 0
    page = (tmp_path / "report.html").read_text().partition("</style>")[2]

    def text(part):
        return html.unescape(re.sub("<[^>]*>", "", part.replace("<small>", " ")))

    def cells(row):
        return [" ".join(text(x).split()) for x in re.findall("<t[dh].*?</t[dh]>", row, re.S)]

    tables = (re.findall("<tr>.*?</tr>", x, re.S) for x in page.split("<table>")[1:])
    return text(page), [{name: rest for name, *rest in map(cells, rows)} for rows in tables]


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((94.271, 86.04, 100), "94 [86, 100]"),
        ((4.1667, 0.7, 70.2), "4 [1, 70]"),
        ((5.4321, 5.2049, 5.6693), "5.4 [5.2, 5.7]"),
        ((2.30012, 2.2961, 2.3041), "2.300 [2.296, 2.304]"),
        ((-0.04, -5.3, 5.22), "0 [-5, 5]"),
        ((1234.5, 312.3, 4881.9), "1,200 [310, 4,900]"),
        ((1234.56, 1231.2, 1237.9), "1,235 [1,231, 1,238]"),
        ((3.2109e-9, 1.14e-9, 5.37e-9), "3e-09 [1e-09, 5e-09]"),
        ((1.234e30, 1.01e30, 1.51e30), "1.2e+30 [1e+30, 1.5e+30]"),
        ((12345.6, None, None), "12,300"),
        ((0, 0, 0), "0 [0, 0]"),
        ((2.3456, 1, float("inf")), "2.35 [1, inf]"),
    ],
)
def test_a_score_has_the_digits_that_its_interval_supports(estimate, text):
    assert with_interval(Estimate(*estimate)._asdict()) == text


def test_a_small_ratio_is_not_rounded_to_nothing():
    assert with_interval(Estimate(0.031, 0.0012, 5.2)._asdict(), True) == "0.03 [0.001, 5]"


def test_chance_is_drawn_and_a_seed_that_has_not_learned_is_named(tmp_path, figures):
    for seed, score in ((1, 98), (2, 31)):
        add(new_run(f"runs/alibi{seed}", ALIBI, f"seed={seed}"), {64: 99, 128: score, 1024: 9})
        add(run := new_run(f"runs/rope{seed}", ROPE, f"seed={seed}"), {128: 97, 1024: 4})
        add(run, {128: 5}, rope_scaling="yarn", rope_factor=8)  # which is not the model's fault
        add(run, {128: 14, 1024: 13}, "facts")
        add(run, {128: 30}, "qa_1")
        add(run, {128: 2}, "needle")
        add(run, {1024: 2}, "kv")  # too long to tell
    text, (summary, *_) = report(tmp_path, "runs")
    assert re.findall(r"care: (\w+) was not learned.*: (.*) at 128 tokens", text) == [
        ("facts", "rope scores 14"),
        ("lookup", "alibi with seed 2 scores 31"),
        ("needle", "rope scores 2"),
    ]
    place = summary[""].index("lookup at 1K")
    assert summary["alibi"][place] == "9.0 [8.0, 10.0] (not learned by 1 of 2)"
    assert summary["rope"][place] == "4.0 [3.0, 5.0]"
    for task, level in (("lookup", 4.2), ("facts", 12.5)):
        legend = [x.get_text() for x in figures[task].figure.legends[0].get_texts()]
        assert set(figures[task].lines[legend.index("chance")].get_ydata()) == {level}


def test_a_difference_is_marked_if_its_interval_excludes_zero(tmp_path):
    rope, alibi = {128: (90, 95, 99), 256: (60, 70, 80)}, {128: (94, 93, 99), 256: (50, 61, 69)}
    for encoding, scores in ((ROPE, rope), (ALIBI, alibi)):
        for seed in range(3):
            run = new_run(f"runs/{encoding}{seed}", encoding, f"seed={seed}")
            for task in ("lookup", "perplexity"):
                add(run, {n: x[seed] for n, x in scores.items()}, task)
    assert [ttest_rel(alibi[n], rope[n]).pvalue < 0.05 for n in rope] == [False, True]
    _, tables = report(tmp_path, "runs")
    paired = [x["alibi"] for x in tables if x[""] == ["128", "256"] and "rope" not in x]
    assert [[cell.split()[0] for cell in row] for row in paired] == [
        *(["+1", "-10*"], ["×1.01", "×0.86*"])
    ]
    rows = table(tmp_path / "report-files/differences.csv")
    assert [x["clear"] for x in rows] == ["False", "True"] * 2


def test_yarn_has_one_row_unless_two_factors_meet_at_a_length(tmp_path, figures):
    add(rope := new_run("rope", ROPE), {128: 99, 2048: 4})
    add(rope, {128: 80, 2048: 30}, rope_scaling="yarn", rope_factor=16)
    add(rope, {65536: 5}, rope_scaling="yarn", rope_factor=512)
    add(alibi := new_run("alibi", ALIBI), {128: 99, 65536: 7})
    add(alibi, {2048: None}, missing="it is impossible")

    def by_length():
        return next(x for x in report(tmp_path, rope, alibi)[1] if x[""] == ["128", "2K", "64K"])

    rows = by_length()
    assert list(rows) == ["", "rope", "rope, yarn x16 to x512", "alibi"]
    factors = [cell.partition("(")[2] for cell in rows["rope, yarn x16 to x512"]]
    assert factors == ["yarn x16)", "yarn x16)", "yarn x512)"]
    assert (rows["rope"][2], rows["alibi"][1]) == ("", "missing")  # only the second was asked for
    assert list(figures["lookup"].lines[1].get_ydata()) == [80, 30, 5]
    results = table(tmp_path / "report-files/results.csv")
    own = [(x["length"], x["evaluation.rope_factor"]) for x in results if x["run"] == "rope"]
    assert own == [("128", ""), ("128", "16"), ("2048", ""), ("2048", "16"), ("65536", "512")]
    add(rope, {2048: 6}, rope_scaling="yarn", rope_factor=512)
    assert list(by_length())[2:4] == ["rope, yarn x16", "rope, yarn x512"]


def test_runs_take_the_names_that_they_are_given(tmp_path, capsys):
    for encoding in ("alibi", "rope"):
        for seed in (1, 2):
            keys = f"model.encoding={encoding}", f"seed={seed}"
            add(new_run(f"sweep/encoding={encoding},seed={seed}", *keys), {128: 90 + seed})
    add(new_run("fast", ALIBI, "train.lr=0.5"), {128: 90})
    first, second = (f"sweep/encoding=rope,seed={seed}" for seed in (1, 2))

    def names(*arguments):
        summary = report(tmp_path, *arguments)[1][0]
        found = [x["run"] for x in table(tmp_path / "report-files/results.csv")]
        assert found == list(summary)[1:]
        return found

    def baseline():
        return table(tmp_path / "report-files/differences.csv")[0]["baseline"]

    assert names(first, second) == ["rope"]
    assert names("sweep", f"θ=10,000={first}") == ["alibi", "θ=10,000"]
    assert baseline() == "θ=10,000"
    assert names("old=sweep", "new=fast", "--baseline=old, alibi")[1:] == ["old, rope", "new"]
    assert baseline() == "old, alibi"
    rows = table(tmp_path / "report-files/results.csv")
    assert (rows[2]["train.lr"], rows[2]["model.encoding"]) == ("0.5", "alibi")
    pretrain.write_report({"RoPE": [first, second], "ALiBi": "fast"})
    rows = table(tmp_path / "report-files/results.csv")
    assert [(x["run"], x["seeds"]) for x in rows] == [("RoPE", "2"), ("ALiBi", "1")]

    for arguments, advice in [
        ((f"a={first}", f"b={second}"), "would be named both 'a' and 'b'"),
        (("a=fast", "b=fast"), "is named both 'a' and 'b'"),
        (("=fast",), "is empty"),
        (("a=slow",), "a=slow is neither a run"),
    ]:
        assert main(["report", *arguments]) == 2
        assert advice in capsys.readouterr().err


def test_equal_runs_in_folders_of_one_name_are_told_apart(tmp_path):
    for place in "ab":
        add(new_run(f"{place}/run", ROPE), {128: 90})
    add(new_run("c", ALIBI), {128: 90})
    assert list(report(tmp_path, "a", "b")[1][0])[1:] == ["rope (a/run)", "rope (b/run)"]
    assert list(report(tmp_path, "a", "rope=c")[1][0])[1:] == ["rope (run)", "rope"]


def test_a_sweep_whose_baseline_never_started_still_gets_its_report(tmp_path):
    add(new_run("grid/encoding=rope", ROPE), {128: 90})
    (jobs := tmp_path / "grid/encoding=alibi/slurm/jobs.json").parent.mkdir(parents=True)
    jobs.write_text("{}")
    assert main(["report", "grid", "--baseline", "grid/encoding=alibi"]) == 0
    assert "cannot compare with encoding=alibi" in (tmp_path / "report.html").read_text()
    assert main(["report", "grid", "--baseline", "other/encoding=alibi"]) == 2


def test_two_names_for_one_folder_are_refused_however_it_is_spelled(capsys):
    new_run("run", ROPE)
    assert main(["report", "a=run", "b=./run/"]) == 2
    assert "named both 'a' and 'b'" in capsys.readouterr().err
