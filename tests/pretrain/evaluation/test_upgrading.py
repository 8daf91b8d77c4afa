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
from pretrain.report.history import Key, history_of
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


@pytest.mark.parametrize("killed_at", [None, "samples.jsonl", "results.jsonl"])
def test_an_older_folder_is_set_aside_and_redone_whole(monkeypatch, capsys, killed_at):
    before, rename = contents("of-penalised"), Path.rename

    def dying(path, target):
        rename(path, target)
        if path.name == killed_at:
            raise KeyboardInterrupt

    if killed_at:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying)
            run("penalised", "of-penalised", *NEEDLE, status=130)
    results, samples = run("penalised", "of-penalised", *NEEDLE)
    assert "The old files are in of-penalised/version-1" in capsys.readouterr().err
    assert contents("of-penalised/version-1") == before
    assert [(row["task"], row["format_version"]) for row in results] == [("needle", 3)]
    old, right = (
        read_rows(Path(x, "samples.jsonl")) for x in ("of-penalised/version-1", "of-plain")
    )
    assert outputs(old) != outputs(samples) == outputs(right)
    assert run("penalised", "of-penalised", *NEEDLE) == [results, samples]
    assert "old files" not in capsys.readouterr().err


def test_a_refused_command_changes_nothing():
    before = contents("of-penalised")
    run("penalised", "of-penalised", *NEEDLE, "--repetition-penalty=5", status=2)
    assert contents("of-penalised") == before


def test_a_report_never_mixes_doubtful_scores_with_new_ones():
    new, key = run("plain", "of-plain", *NEEDLE)[0], Key("needle", 160)
    old = list(read_rows(Path("of-plain/version-1/results.jsonl")))
    for version, steps, seeds in ((1, [2], 1), (2, [1, 2], 2)):  # version 2 erred in other tasks
        stored = [x | {"format_version": version} for x in old]
        rows = [*(x | {"step": 1} for x in stored), *(x | {"step": 2} for x in new)]
        assert list(Group("", [RunResults("", {}, {}, history_of(rows))]).by_step(key)) == steps
        group = Group("", [RunResults("", {}, {}, history_of(x)) for x in (stored, new)])
        assert group.estimate(key)["seeds"] == seeds

    assert main(["report", "of-plain", "of-penalised"]) == 0
    page = Path("report.html").read_text()
    assert "the scores of penalised (of-penalised) are in an older format" in page
    assert "the scores of plain" not in page


def test_an_older_folder_is_reported_as_it_is():
    assert main(["report", "of-plain"]) == 0
    assert "lm-eval:choice/acc" in Path("report.html").read_text()
    assert ">Costs<" not in Path("report.html").read_text()
    assert contents("of-plain/version-1") == {}


def test_version_3_goes_on_and_is_reported():
    before = list(read_rows(Path("third/results.jsonl")))
    (needle, perplexity), _ = run("plain", "third", *NEEDLE)
    assert (needle["samples"], perplexity["samples"], perplexity["documents"]) == (3, 5, 2)
    (group,), key = load_groups([Path("third")]), Key("perplexity", 32)
    estimate = group.estimate(key)
    assert group.cost(key) == {"seconds": None, "memory_gb": None, "pairs": None}
    for name in ("score", "low", "high"):
        assert estimate[name] == pytest.approx(before[1][name])


def test_an_old_perplexity_loses_its_interval_and_is_made_again():
    for name in ("evaluation.json", "samples.jsonl", "results.jsonl"):
        rows = [{k: x[k] for k in x if "document" not in k} for x in read_rows(Path("third", name))]
        replace_rows(Path("third", name), [x | {"format_version": 2} for x in rows])
    before = contents("third")
    estimate = load_groups([Path("third")])[0].estimate(Key("perplexity", 32))
    assert (estimate["score"], estimate["low"]) == (rows[1]["score"], None)

    line = ["--task=perplexity", "--lengths=32", "--samples=5", "--corpus=books"]
    (perplexity,), _ = run("plain", "third", *line)
    assert contents("third/version-2") == before
    assert perplexity["documents"] == 2
    assert perplexity["score"] == pytest.approx(rows[1]["score"], rel=1e-4)


def test_version_2_is_redone_only_with_its_own_settings(capsys):
    before = list(read_rows(Path("sampled/samples.jsonl")))
    run("plain", "sampled", *NEEDLE, "--temperature=1", status=2)
    assert "with another top_k" in capsys.readouterr().err
    (result,), samples = run("plain", "sampled", *NEEDLE, "--temperature=1", "--top-k=3")
    assert (outputs(samples)[:2], result["samples"], result["top_k"]) == (outputs(before), 3, 3)
    assert "sampled temperature 1.0 top-k 3" in capsys.readouterr().out

    settings = Path("sampled/evaluation.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format_version": 4}))
    run("plain", "sampled", *NEEDLE, "--temperature=1", "--top-k=3", status=2)
    assert "of a later release" in capsys.readouterr().err
