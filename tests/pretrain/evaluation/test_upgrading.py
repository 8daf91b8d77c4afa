"""Stored evaluations still open. Never make these fixtures anew.

Version 1's has a tiny model twice, `plain` and `penalised`, the second with a repetition penalty in
its generation_config.json, and an evaluation of each. Every output of `qa_1` has one of two
alternative answers. Version 2's has an evaluation of `plain` that samples. Version 3's has one
with perplexity on two documents.
"""

import json
import tarfile
from pathlib import Path

import pytest

from pretrain.cli.main import main
from pretrain.evaluation import upgrading
from pretrain.report.history import history_of, read_results
from pretrain.report.runs import Group, RunResults, load_groups
from pretrain.runs.rows import read_rows, replace_rows
from tests.pretrain.evaluation.test_evaluate import run

NEEDLE = ("--task=needle", "--lengths=160", "--samples=3", "--include-path=tasks")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    for version in (1, 2, 3):
        path = Path(__file__).parents[2] / "fixtures" / f"evaluations-{version}.tar.xz"
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.json*")}


def outputs(samples, task="needle"):
    return [row["output"] for row in samples if row["task"] == task]


def test_right_outputs_are_kept_and_scored_again(capsys):
    before, old = contents("of-plain"), list(read_rows(Path("of-plain/samples.jsonl")))
    results, samples = run("plain", "of-plain", *NEEDLE)
    assert contents("of-plain/version-1") == before
    kept = [row for row in old if row["task"] != "lm-eval:sampling"]
    assert samples == [row | {"score": 100} if row["task"] == "qa_1" else row for row in kept]
    assert {row["score"] for row in old if row["task"] == "qa_1"} == {50}
    assert [row["task"] for row in results if row.get("corrected")] == ["qa_1"]
    assert (results[0]["task"], results[0]["high"]) == ("lm-eval:choice/acc", 1)  # it was 1.32
    assert "lm-eval:sampling must be run again" in capsys.readouterr().err
    assert run("plain", "of-plain", *NEEDLE) == [results, samples]
    assert "again" not in capsys.readouterr().err


@pytest.mark.parametrize("killed_at", [None, "samples.jsonl", "evaluation.json"])
def test_outputs_under_a_hidden_penalty_are_set_aside_and_made_again(monkeypatch, killed_at):
    before, write = contents("of-penalised"), upgrading.replace_rows

    def dying(path, rows):
        if path.name == killed_at:
            raise KeyboardInterrupt
        write(path, rows)

    if killed_at:
        with monkeypatch.context() as patch:
            patch.setattr(upgrading, "replace_rows", dying)
            run("penalised", "of-penalised", *NEEDLE, status=130)
    results, samples = run("penalised", "of-penalised", *NEEDLE)
    assert contents("of-penalised/version-1") == before
    assert {row["task"]: row.get("corrected") for row in results} == {
        "lm-eval:choice/acc": None,
        "needle": True,
        "needle:likelihood": None,
    }
    old, right = (
        read_rows(Path(x, "samples.jsonl")) for x in ("of-penalised/version-1", "of-plain")
    )
    assert outputs(old) != outputs(samples) == outputs(right)


def test_a_refused_command_changes_nothing():
    before = contents("of-penalised")
    run("penalised", "of-penalised", *NEEDLE, "--repetition-penalty=5", status=2)
    assert contents("of-penalised") == before


def test_a_report_never_mixes_old_scores_with_corrected_ones():
    new = run("plain", "of-plain", *NEEDLE)[0]
    old = list(read_rows(Path("of-plain/version-1/results.jsonl")))
    rows = [*(x | {"step": 1} for x in old), *(x | {"step": 2} for x in new)]
    steps = Group("", [RunResults("", {}, {}, history_of(rows))])
    assert list(steps.by_step(("qa_1", 160, "greedy"))) == [2]
    assert list(steps.by_step(("needle", 160, "greedy"))) == [1, 2]

    paths = (Path(x, "results.jsonl") for x in ("of-plain", "of-plain/version-1"))
    seeds = Group("", [RunResults("", {}, {}, history_of(read_results(path))) for path in paths])
    found = [seeds.estimate((task, 160, "greedy")) for task in ("qa_1", "needle")]
    assert [(x["score"], x["seeds"]) for x in found] == [(100, 1), (0, 2)]

    assert main(["report", "of-plain", "of-penalised"]) == 0
    page = Path("report.html").read_text()
    assert "the scores of penalised (of-penalised) are from an earlier release" in page
    assert "the scores of plain" not in page
    assert ("1.32" in Path("report-files/results.csv").read_text(), "0.6667" in page) == (
        False,
        True,
    )


def test_version_3_goes_on_and_is_reported():
    before = list(read_rows(Path("third/results.jsonl")))
    (needle, perplexity), _ = run("plain", "third", *NEEDLE)
    assert (needle["samples"], perplexity["samples"], perplexity["documents"]) == (3, 5, 2)
    estimate = load_groups([Path("third")])[0].estimate(("perplexity", 32, "greedy"))
    for name in ("score", "low", "high"):
        assert estimate[name] == pytest.approx(before[1][name])


def test_an_old_perplexity_loses_its_interval_and_is_made_again(capsys):
    for name in ("evaluation.json", "samples.jsonl", "results.jsonl"):
        rows = [{k: x[k] for k in x if "document" not in k} for x in read_rows(Path("third", name))]
        replace_rows(Path("third", name), [x | {"format_version": 2} for x in rows])
    before = contents("third")
    estimate = load_groups([Path("third")])[0].estimate(("perplexity", 32, "greedy"))
    assert (estimate["score"], estimate["low"]) == (rows[1]["score"], None)

    line = ["--task=perplexity", "--lengths=32", "--samples=5", "--corpus=books"]
    (needle, perplexity), _ = run("plain", "third", *line)
    assert "perplexity must be run again" in capsys.readouterr().err
    assert contents("third/version-2") == before
    assert (needle["samples"], perplexity["documents"]) == (2, 2)
    assert perplexity["score"] == pytest.approx(rows[1]["score"], rel=1e-4)


def test_version_2_goes_on_only_with_its_own_settings(capsys):
    before = list(read_rows(Path("sampled/samples.jsonl")))
    (result,), samples = run("plain", "sampled", *NEEDLE, "--temperature=1", "--top-k=3")
    assert (samples[:2], result["samples"], result["top_k"]) == (before, 3, 3)
    assert "sampled temperature 1.0 top-k 3" in capsys.readouterr().out
    run("plain", "sampled", *NEEDLE, "--temperature=1", status=2)
    assert "with another top_k" in capsys.readouterr().err

    settings = Path("sampled/evaluation.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format_version": 4}))
    run("plain", "sampled", *NEEDLE, "--temperature=1", "--top-k=3", status=2)
    assert "of a later release" in capsys.readouterr().err
