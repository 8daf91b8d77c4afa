"""A submitted evaluation scores held-out text, and is not done while a score may be wrong."""

import json
import shutil

import pytest

from data_prep.sources.inputs import find_files
from pretrain.data.downloads import fetch
from pretrain.data.staging import downloads, resolve
from pretrain.evaluation.evaluate import _local
from pretrain.evaluation.request import Evaluation
from pretrain.evaluation.tasks.corpus import documents, held_out
from pretrain.pipeline.stages import Machines, plan_stages
from pretrain.runs.loading import load_config
from pretrain.runs.rows import replace_rows
from tests.pretrain.attempts import KEYS
from tests.pretrain.small_runs import small_config


@pytest.mark.parametrize("layout", ["{}/0.jsonl", "{}.jsonl", "{}-00000-of-00001.jsonl"])
@pytest.mark.parametrize("is_scored_first", [False, True])
def test_one_url_gives_training_and_evaluation_each_its_own_split(
    tmp_path, monkeypatch, layout, is_scored_first
):
    monkeypatch.setenv("HOME", str(tmp_path))
    for split in ("train", "validation", "test"):
        (path := tmp_path / "corpus" / layout.format(split)).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(json.dumps({"text": split}))
    url = f"file://{tmp_path}/corpus"
    keys = [f"data.path={tmp_path}/data", f"data.inputs={url}", f"evaluation.corpus={url}"]
    config = load_config("tiny", [*keys, "evaluation.tasks=perplexity", f"run_dir={tmp_path}/run"])
    assert config.staging_dir.is_relative_to(tmp_path)
    if is_scored_first:
        _local("corpus", url)
    for download in downloads(config):
        fetch(download)
    staged = Evaluation.of_run(config, 1).settings.corpus
    assert staged == _local("corpus", url)
    assert list(documents([held_out(staged)])) == ["validation"]
    trained_on = find_files([resolve(config, "corpus", url)], for_training=True)
    assert list(documents([trained_on])) == ["train"]


def test_a_url_of_one_file_is_staged_once(tmp_path):
    (tmp_path / "a-b.txt").write_text("text")
    url = f"file://{tmp_path}/a-b.txt"
    keys = [f"data.path={tmp_path}/data", f"data.inputs={url}", f"evaluation.corpus={url}"]
    keys += ["evaluation.tasks=perplexity", f"staging_dir={tmp_path}/staged"]
    for download in downloads(load_config("tiny", keys)):
        fetch(download)
    assert len(list(tmp_path.glob("staged/*"))) == 1


def test_an_older_evaluation_is_done_unless_a_score_may_be_wrong(unbroken, data, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    config = small_config(data, run, *KEYS, "evaluation.tasks=perplexity", "evaluation.lengths=32")

    def stage():
        return next(x for x in plan_stages(config, Machines()) if x.label == "evaluate")

    (results := stage().output).parent.mkdir()
    for task, first_right in {"perplexity": 3, "lm-eval:arc_easy/acc": 3, "needle": 2}.items():
        for version in (first_right - 1, first_right):
            replace_rows(results, [{"task": task, "format_version": version}])
            assert stage().done == (version == first_right)
