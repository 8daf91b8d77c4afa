"""A run of which release 0.1 tokenized only some sources gives the others the same ids."""

import pytest

from data_prep.dataset import Dataset
from pretrain.cluster.site import SiteProfile
from pretrain.cluster.stages import plan_stages
from pretrain.runs.loading import load_config
from tests.data_prep.corpora import digit_triples, save_tokenizer, stream
from tests.data_prep.test_tokenizer_sources import REBUILT, begin_as_released


@pytest.mark.parametrize("progress", ["do_tasks", "finish"])
def test_the_other_sources_follow(tmp_path, monkeypatch, progress):
    name = save_tokenizer(digit_triples(), tmp_path, tokenizer_class="GPT2Tokenizer")
    keys = [f"data.tokenizer={name}", f"run_dir={tmp_path}/run"]
    for source in "ab":
        (tmp_path / f"{source}.txt").write_text("1987")
        keys += [f"data.sources.{source}.{x}" for x in (f"path={tmp_path / source}", "weight=1")]
        keys += [f"data.sources.{source}.inputs={tmp_path / source}.txt"]
    getattr(begin_as_released(monkeypatch, [tmp_path / "b.txt"], tmp_path / "b", name), progress)()
    for stage in plan_stages(load_config("tiny", keys), SiteProfile()):
        if stage.label.startswith("prepare"):
            stage.work.preparation().finish()
    assert [stream(Dataset(tmp_path / source)) for source in "ab"] == [REBUILT] * 2
